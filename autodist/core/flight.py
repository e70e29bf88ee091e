"""Runs several moves as one collective, in the background."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

from autodist.backend.base import Array
from autodist.comm import collectives
from autodist.comm.channel import Channel, Steps
from autodist.comm.header import UNKNOWN, Call
from autodist.core.context import Context
from autodist.core.move import Move, announce, collective_steps, pretend
from autodist.layout.split import Index, Shape
from autodist.plan.stages import AllReduce, Exchange, index_shape


class _Message(NamedTuple):
    """What one peer sends: its length, and for each piece the tensor, the block in that tensor,
    the span in the message, and the block's shape."""

    size: int
    pieces: Sequence[tuple[int, Index, slice, Shape]]


class Convoy:
    """Moves whose routes share a bucket, as this rank runs them in one collective."""

    def __init__(self, moves: Sequence[Move]) -> None:
        # A move has none outside its mesh, or where its whole group has empty parts.
        self.moves, self.sends = moves, [_ends_in_a_collective(move) for move in moves]
        self.sending = sending = tuple(compress(moves, self.sends))
        self.stages = _last_stages(sending)
        self.is_simple = all(
            sends and len(move.stages) == 1 and move.source.storage == move.target.storage
            for move, sends in zip(moves, self.sends)
        )
        """Whether that collective is all that there is to do."""
        self.digest = hash(tuple(move.route.digest for move in sending))
        more = f" and {len(sending) - 1} more".encode() if len(sending) > 1 else b""
        self.what = sending[0].what + more if sending else b""

    def start(self, context: Context, parts: list[Array], fingerprint: int) -> "Flight":
        if self.is_simple:
            return Flight(self._send(context, parts[:], fingerprint))
        ready: list[Array] = []
        kept: list[Array] = []
        for move, sends, part in zip(self.moves, self.sends, parts):
            local, _ = move.run(context, part, UNKNOWN, -1 if sends else None)
            (ready if sends else kept).append(local)
        wait = self._send(context, ready, fingerprint) if ready else list

        def merged() -> list[Array]:
            arrived = map(Move.stored, self.sending, wait())
            return [next(arrived) if sends else kept.pop(0) for sends in self.sends]

        return Flight(merged)

    def _send(self, context: Context, parts: list[Array], mark: int) -> Callable[[], list[Array]]:
        moves, stages, channel = self.sending, self.stages, context.channel
        if context.comm_observers:
            announce(context, moves, stages)
        if channel is None or moves[0].source.device == "meta":
            return pretend(context, moves, stages, parts)
        call = Call(self.digest, mark, self.what)
        if len(moves) == 1:
            task = channel.start(collective_steps(channel, call, moves[0], stages[0], parts[0]))
            return lambda: [channel.finish(task)]
        return partial(channel.finish, channel.start(_packed(channel, call, moves, parts)))


class Flight(NamedTuple):
    """A convoy under way, which lies where its op's result would. `land()` gives the new parts."""

    land: Callable[[], list[Array]]


def _ends_in_a_collective(move: Move) -> bool:
    return bool(move.stages) and isinstance(move.stages[-1], AllReduce | Exchange)


def _last_stages(moves: Sequence[Move]) -> list[Any]:
    return [move.stages[-1] for move in moves]


@lru_cache(maxsize=256)
def _arrivals(moves: tuple[Move, ...]) -> list[_Message]:
    messages = []
    for indices in zip(*(stage.receives for stage in _last_stages(moves))):
        size, pieces = 0, []
        for tensor, index in enumerate(indices):
            if index is not None:
                shape = index_shape(index)
                pieces.append((tensor, index, slice(size, size := size + math.prod(shape)), shape))
        messages.append(_Message(size, pieces))
    return messages


def _packed(
    channel: Channel, call: Call, moves: tuple[Move, ...], parts: list[Array]
) -> Steps[list[Array]]:
    """What goes to a peer is packed into one message. `parts` is emptied, to free them early."""
    backend, dtype, stages = moves[0].backend, moves[0].source.storage, _last_stages(moves)
    head, shapes = stages[0], [stage.shape for stage in stages]
    group, nbytes = head.group, sum([move.source.nbytes for move in moves])
    if isinstance(head, AllReduce):
        flat = collectives.pack(backend, parts)
        parts.clear()
        flat = yield from collectives.all_reduce(channel, call, backend, group, flat, head.reduce)
        return collectives.carve(flat, shapes)

    def message(peer: int) -> Array:
        indices = [stage.sends[peer] for stage in stages]
        pieces = [part[index] for part, index in zip(parts, indices) if index is not None]
        return collectives.pack(backend, pieces) if pieces else backend.empty((0,), dtype)

    peers = range(len(group))
    sent = [message(0)] * len(group) if head.name == "all_gather" else list(map(message, peers))
    parts.clear()
    if head.reduce is not None:
        flat = yield from collectives.reduce_scatter(
            channel, call, backend, group, sent, head.reduce, nbytes
        )
        return collectives.carve(flat, shapes)
    arrivals = _arrivals(moves)
    slots = [backend.empty((each.size,), dtype) for each in arrivals]
    yield from collectives.exchange(channel, call, backend, head.name, group, sent, slots, nbytes)
    slots[head.own] = sent[head.own]
    outs = [backend.empty(shape, dtype) for shape in shapes]
    for flat, arrival in zip(slots, arrivals):
        for tensor, index, span, shape in arrival.pieces:
            outs[tensor][index] = flat[span].reshape(shape)
    return outs
