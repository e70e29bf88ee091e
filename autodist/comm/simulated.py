"""A world of ranks inside one process: a thread each, running one at a time in a fixed order."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autodist.comm.transport import Buffer, Request, Transport


class _Ended(BaseException):
    """Unwinds a rank after another has failed."""


class _Request:
    """A send or a receive. As in MPI, the bytes move only once both sides have asked."""

    def __init__(self, rank: int, buffer: Buffer = None) -> None:
        self.rank, self.buffer, self.complete = rank, buffer, False


class SimulatedWorld:
    def __init__(self, size: int) -> None:
        self.size = size
        self.error: BaseException | None = None
        self.sends: defaultdict[tuple[int, int, int], deque[_Request]] = defaultdict(deque)
        self.receives: defaultdict[tuple[int, int, int], deque[_Request]] = defaultdict(deque)
        self.notes: list[list[Any]] = [[] for _ in range(size)]
        self.leaving: list[_Request] = []
        self.ready = dict.fromkeys(range(size))
        """The ranks that have something new to look at, in the order in which they run."""
        self.stalled = False
        self._alive = set(range(size))
        self._turns = [threading.Lock() for _ in range(size)]
        """A rank waits on its own lock, which is released to give it a turn."""
        for turn in self._turns:
            turn.acquire()

    def run(self, main: Callable[[Transport], None]) -> None:
        """Runs `main` as every rank, and raises the first error that any of them met."""
        threads = [
            threading.Thread(target=self._rank, args=(main, rank), name=f"rank {rank}", daemon=True)
            for rank in range(self.size)
        ]
        for thread in threads:
            thread.start()
        self._hand_over()
        try:
            for thread in threads:
                thread.join()
        except BaseException as error:
            self.error = error
            raise
        if self.error is not None:
            raise self.error

    def pause(self, rank: int) -> None:
        """Lets other ranks run until this one has news."""
        if self.error is None:
            self._hand_over()
            self._turns[rank].acquire()
        if self.error is not None:
            raise _Ended

    def complete(self, *requests: _Request) -> None:
        for request in requests:
            request.complete, request.buffer = True, None
            self.ready[request.rank] = None
        self.stalled = False

    def _rank(self, main: Callable[[Transport], None], rank: int) -> None:
        self._turns[rank].acquire()
        try:
            if self.error is None:
                main(SimulatedTransport(self, rank))
        except BaseException as error:
            self.error = self.error or error
        finally:
            self._alive.remove(rank)
            self._hand_over()

    def _hand_over(self) -> None:
        self.ready = {rank: None for rank in self.ready if rank in self._alive}
        if not self.ready:
            self.ready, self.stalled = dict.fromkeys(sorted(self._alive)), True
        if self.ready:
            rank = next(iter(self.ready))
            del self.ready[rank]
            self._turns[rank].release()


class SimulatedTransport(Transport):
    def __init__(self, world: SimulatedWorld, rank: int) -> None:
        self._world, self.rank, self.size = world, rank, world.size

    def send(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self._queue(self._world.sends, (self.rank, peer, tag), buffer)

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self._queue(self._world.receives, (peer, self.rank, tag), buffer)

    def done(self, requests: list[Request]) -> bool:
        return all(request.complete for request in requests)

    def idle(self, rounds: int, waited: float) -> bool:
        self._world.pause(self.rank)
        return self._world.stalled

    def post(self, peer: int, note: object) -> None:
        self._world.notes[peer].append(note)
        self._world.ready[peer] = None

    def notes(self) -> list[Any]:
        notes, self._world.notes[self.rank] = self._world.notes[self.rank], []
        return notes

    def leave(self) -> Request:
        request = _Request(self.rank)
        self._world.leaving.append(request)
        if len(self._world.leaving) == self.size:
            self._world.complete(*self._world.leaving)
        return request

    def fail(self, report: str) -> NoReturn:
        # The error is recorded first, so that user code cannot swallow it.
        self._world.error = self._world.error or RuntimeError(report)
        raise _Ended

    def _queue(self, queues: Any, key: tuple[int, int, int], buffer: Buffer) -> Request:
        world, request = self._world, _Request(self.rank, buffer)
        queues[key].append(request)
        if key in world.sends and key in world.receives:
            send, receive = _pop(world.sends, key), _pop(world.receives, key)
            source, target = (
                np.frombuffer(each, np.uint8) if isinstance(each, bytes | bytearray) else each
                for each in (send.buffer, receive.buffer)
            )
            target[: len(source)] = source
            world.complete(send, receive)
        return request


def _pop(queues: Any, key: tuple[int, int, int]) -> _Request:
    request = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return request
