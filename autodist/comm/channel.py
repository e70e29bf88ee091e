"""One rank's guarded line to its peers: point-to-point exchanges, and the one place that waits.

A collective is a generator that yields what it waits for. `run` drives one to its end; `start`
lets one go on in the background, advanced by `poll` and by every other wait.

MPI knows nothing of a device's queue. So there a header leaves at once, and payloads once a fence
behind their kernels is passed, which in the background the host does not wait for.
"""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from autodist.backend.base import Array, Backend, Fence
from autodist.comm.guard import Guard
from autodist.comm.header import AGREED_BYTES, HEADER_BYTES, Call, read_header
from autodist.comm.transport import Buffer, Request, Transport

INLINE_BYTES = 4096
"""A payload in host memory up to this size travels inside its header's message."""
CHUNK_BYTES = 2**30
"""A longer message is cut up, since MPI counts in 32 bits."""
_TAGS_PER_EXCHANGE = 4
_NUMBERS = 8192  # MPI promises tags up to 32767
_EAGER_TESTS = 20

T = TypeVar("T")


class Wait(NamedTuple):
    """What a collective waits for. The first requests are the headers of `peers`, in order.

    With a `fence` there are no requests.
    """

    requests: list[Request]
    call: Call
    peers: Sequence[tuple[int, int]] = ()
    fence: Fence | None = None


Steps: TypeAlias = Generator[Wait, None, T]


class Task:
    """A collective in flight."""

    __slots__ = ("result", "steps", "waiting")

    def __init__(self, steps: Steps[Any]) -> None:
        self.steps = steps
        self.waiting: Wait | None = None
        self.result: Any = None
        self.advance()

    def advance(self) -> None:
        try:
            self.waiting = next(self.steps)
        except StopIteration as stop:
            self.waiting, self.result = None, stop.value


class Channel:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank = transport.rank
        self.guard = Guard(transport)
        self.on_wait: Callable[[Call, float, float], None] | None = None
        """Told the start and end of each wait that did not finish at once."""
        self._tasks: list[Task] = []
        self._last: Call | None = None

    def run(self, steps: Steps[T]) -> T:
        """Drives a collective to its end."""
        try:
            while True:
                self._block(next(steps))
        except StopIteration as stop:
            return stop.value

    def start(self, steps: Steps[Any]) -> Task:
        """Begins a collective now, so that it takes its place in the order of exchanges."""
        task = Task(steps)
        self._tasks.append(task)
        return task

    def finish(self, task: Task) -> Any:
        """Waits for a started collective and returns its result."""
        if task in self._tasks:
            self._tasks.remove(task)
        while task.waiting is not None:
            self._block(task.waiting)
            task.advance()
        return task.result

    def poll(self) -> None:
        """Advances the background collectives. MPI moves nothing unless it is called."""
        for task in self._tasks:
            while task.waiting is not None and self._is_over(task.waiting):
                task.advance()
        if self._tasks and self._tasks[0].waiting is None:  # nobody may ever ask for its result
            self._tasks = [task for task in self._tasks if task.waiting is not None]

    def leave(self, how: str = "reached the end of its program", site: str | None = None) -> None:
        """Stays until every rank has ended, to tell those that wait for this one in vain."""
        if site is None and self._last is not None:
            how, site = f"{how}; its last exchange was", read_header(self._last.header).site
        requests, rounds, began = [self.transport.leave()], 0, time.perf_counter()
        while not self.transport.done(requests):
            self.poll()
            self.guard.refuse_waiters(how, site)
            self.transport.idle(rounds := rounds + 1, time.perf_counter() - began)
        self.guard.read_notes()

    def swap(
        self,
        call: Call,
        backend: Backend,
        group: Sequence[int],
        pieces: Sequence[Array | None],
        slots: Sequence[Array | None],
    ) -> Steps[list[int]]:
        """Sends `pieces[i]` to `group[i]` and fills `slots[i]` from it, once the headers agree.

        This rank's own entry is passed over. Returns the tags for a `follow_up`.
        """
        transport, begun, header = self.transport, self.guard.begun, call.header
        self._last = call
        greetings: list[Request] = []
        transfers: list[Request] = []
        peers, inboxes, tags = [], [], []
        packed: dict[int, Buffer] = {}
        inline, held_back = -1 if backend.has_queue else INLINE_BYTES, []
        for peer, piece, slot in zip(group, pieces, slots):
            if peer == self.rank:
                tags.append(0)
                continue
            number = begun[peer]
            begun[peer] = number + 1
            tag = number % _NUMBERS * _TAGS_PER_EXCHANGE
            if tag == 0 and number:
                self.guard.read_notes()  # so that stale probes never pile up
                while self._tasks:  # whose messages would be taken for those with their tags again
                    self.finish(self._tasks[0])
            inbox = bytearray(HEADER_BYTES + INLINE_BYTES)
            greetings.append(transport.receive(inbox, peer, tag))
            peers.append((peer, number))
            inboxes.append((inbox, peer, tag, slot))
            tags.append(tag + 2)
            if piece is not None and piece.nbytes <= inline:
                message = header + backend.to_host(piece).tobytes()
                transfers.append(transport.send(message, peer, tag))
                continue
            transfers.append(transport.send(header, peer, tag))
            if piece is not None:
                if id(piece) not in packed:
                    packed[id(piece)] = backend.outgoing(piece)
                if backend.has_queue:
                    held_back.append((packed[id(piece)], peer, tag + 1))
                else:
                    transfers += _chunked(transport.send, packed[id(piece)], peer, tag + 1)
        landings = {}
        if backend.has_queue:
            landings = {p: backend.incoming(slot) for _, p, _, slot in inboxes if slot is not None}
            if held_back or landings:
                yield Wait([], call, fence=backend.fence())
            for send in held_back:
                transfers += _chunked(transport.send, *send)
        yield Wait(greetings, call, peers)

        unpackers = []
        for inbox, peer, tag, slot in inboxes:
            if inbox[:AGREED_BYTES] != header[:AGREED_BYTES]:
                self.guard.check(call, peer, inbox)
            if slot is None:
                continue
            if slot.nbytes <= inline:
                values = np.ndarray(slot.shape, slot.dtype, inbox, HEADER_BYTES)
                slot[...] = backend.from_host(values)
            else:
                buffer, unpack = landings.get(peer) or backend.incoming(slot)
                transfers += _chunked(transport.receive, buffer, peer, tag + 1)
                unpackers.append(unpack)
        if not transport.done(transfers):
            yield Wait(transfers, call)
        for unpack in unpackers:
            if unpack is not None:
                unpack()
        return tags

    def follow_up(
        self,
        call: Call,
        backend: Backend,
        group: Sequence[int],
        tags: Sequence[int],
        piece: Array,
        slots: Sequence[Array],
    ) -> Steps[None]:
        """A second round among the peers of a `swap`: sends `piece` to all, and fills `slots`."""
        packed = backend.outgoing(piece)
        others = [each for each in zip(group, tags, slots) if each[0] != self.rank]
        landings = [backend.incoming(slot) for _, _, slot in others]
        if backend.has_queue:
            yield Wait([], call, fence=backend.fence())
        transfers = []
        for (peer, tag, _), (buffer, _) in zip(others, landings):
            transfers += _chunked(self.transport.receive, buffer, peer, tag)
            transfers += _chunked(self.transport.send, packed, peer, tag)
        yield Wait(transfers, call)
        for _, unpack in landings:
            if unpack is not None:
                unpack()

    def _is_over(self, wait: Wait) -> bool:
        return self.transport.done(wait.requests) if wait.fence is None else wait.fence.is_passed()

    def _block(self, wait: Wait) -> None:
        if wait.fence is not None:
            # A device needs no peer to go on, so to the guard this rank is busy.
            while self._tasks and not wait.fence.is_passed():
                self.poll()
            wait.fence.wait()
            return
        transport, guard = self.transport, self.guard
        for _ in range(_EAGER_TESTS):
            if transport.done(wait.requests):
                return
        guard.begin_wait()
        rounds, began = 0, time.perf_counter()
        while not transport.done(wait.requests):
            self.poll()
            waited = time.perf_counter() - began
            if transport.idle(rounds := rounds + 1, waited) or waited > guard.timeout:
                missing = [p for p, r in zip(wait.peers, wait.requests) if not transport.done([r])]
                guard.ask(wait.call, missing)
                if guard.is_overdue(waited) and not transport.done(wait.requests):
                    guard.expire(wait.call, missing)
        if self.on_wait is not None:
            self.on_wait(wait.call, began, time.perf_counter())


class ClosedChannel:
    """Stands for a rank's channel where nothing may be sent. Any use raises with the `reason`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(self._reason)


def _chunked(
    start: Callable[[Buffer, int, int], Request], buffer: Buffer, peer: int, tag: int
) -> list[Request]:
    starts = range(0, len(buffer), CHUNK_BYTES)
    return [start(buffer[at : at + CHUNK_BYTES], peer, tag) for at in starts]
