"""Runs several moves as one collective, in the background."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from autodist.backend.base import Array
from autodist.comm import collectives
from autodist.comm.channel import Channel, Steps, Task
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


class Flight:
    """Moves whose routes share a bucket, under way. It lies where their op's result would."""

    def __init__(
        self, context: Context, moves: Sequence[Move], parts: Sequence[Array], fingerprint: int
    ) -> None:
        self._moves, self._parts = moves, [None] * len(moves)
        self._sent: list[int] = []
        ready = []
        for position, (move, part) in enumerate(zip(moves, parts)):
            if move.stages and isinstance(move.stages[-1], AllReduce | Exchange):
                self._sent.append(position)
                ready.append(move.run(context, part, UNKNOWN, -1)[0] if move.stages[1:] else part)
            else:  # this rank is outside the mesh, or its whole group has empty parts
                self._parts[position], _ = move.run(context, part, UNKNOWN)
        sending = tuple(moves[position] for position in self._sent)
        self._wait = _start(context, sending, ready, fingerprint) if sending else list

    def land(self) -> list[Array]:
        """Waits for the new parts. They are handed over, so it is called once."""
        parts, wait = self._parts, self._wait
        del self._parts, self._wait
        for position, part in zip(self._sent, wait()):
            move = self._moves[position]
            same = move.source.storage == move.target.storage
            parts[position] = part if same else move.backend.cast(part, move.target.storage)
        return parts


def _start(
    context: Context, moves: tuple[Move, ...], parts: list[Array], fingerprint: int
) -> Callable[[], list[Array]]:
    first, stages, channel = moves[0], _last_stages(moves), context.channel
    if context.comm_observers:
        announce(context, moves, stages)
    if channel is None or first.source.device == "meta":
        return pretend(context, moves, stages, parts)
    what = first.what + (f" and {len(moves) - 1} more".encode() if len(moves) > 1 else b"")
    call = Call(hash(tuple(move.route.digest for move in moves)), fingerprint, what)
    if len(moves) == 1:
        task: Task = channel.start(collective_steps(channel, call, first, stages[0], parts[0]))
        return lambda: [channel.finish(task)]
    task = channel.start(_packed(channel, call, moves, parts))
    return lambda: channel.finish(task)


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
