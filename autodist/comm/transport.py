"""The interface under the collectives: messages between ranks, and waiting for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from autodist.layout.dtypes import DType

Request: TypeAlias = Any
Buffer: TypeAlias = Any
"""Flat, contiguous bytes. Its owner keeps it alive until the request is done."""
before_abort: list[Callable[[], None]] = []
"""What a rank's process finishes before it ends the job."""


class GroupCollectives(ABC):
    """A library's own collectives over one group. Counts are per member, in group order."""

    @abstractmethod
    def sum(self, source: Buffer, target: Buffer, dtype: DType) -> Request:
        """Starts an all-reduce."""

    @abstractmethod
    def sum_scatter(
        self, source: Buffer, target: Buffer, counts: Sequence[int], dtype: DType
    ) -> Request:
        """Starts a reduce-scatter; counts are in elements."""

    @abstractmethod
    def gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> Request:
        """Starts an all-gather; counts are in bytes."""

    @abstractmethod
    def transpose(
        self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]
    ) -> Request:
        """Starts an all-to-all; counts are in bytes."""


class Transport(ABC):
    """Messages with one peer and tag arrive in the order in which they were sent."""

    rank: int
    size: int
    hosts: Sequence[str] = ()
    """The name of each rank's machine, if ranks are processes."""

    @abstractmethod
    def send(self, buffer: Buffer, peer: int, tag: int) -> Request: ...

    @abstractmethod
    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request:
        """Starts a receive. The message may be shorter than the buffer."""

    @abstractmethod
    def done(self, requests: list[Request]) -> bool:
        """Whether all the requests are complete. Never blocks."""

    @abstractmethod
    def idle(self, rounds: int, waited: float) -> bool:
        """Lets other ranks run. Returns whether the wait is long enough to ask the peers why."""

    @abstractmethod
    def post(self, peer: int, note: object) -> None:
        """Sends one of the guard's notes, apart from all other messages."""

    @abstractmethod
    def notes(self) -> list[Any]:
        """The notes that have arrived since the last call."""

    @abstractmethod
    def leave(self) -> Request:
        """Says that this rank's program has ended. Complete once every rank has said so."""

    @abstractmethod
    def fail(self, report: str) -> NoReturn:
        """Ends every rank with a report."""

    def collectives(self, group: tuple[int, ...]) -> GroupCollectives | None:
        """The library's collectives over `group`, if it has them.

        This may block, so the members must be known to have arrived.
        """
        return None
