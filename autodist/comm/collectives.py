"""The named collectives, on two paths under one interface.

Small groups send packed bytes point to point and reduce with our own kernels, which works for any
dtype. Large groups agree on the header in log(n) rounds and then use the library's collectives.
On both paths every member ends with the same bits.
"""

import math
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from autodist.backend import backend_for
from autodist.backend.base import Array, Backend
from autodist.comm.channel import Channel, Steps, Wait
from autodist.comm.header import Call
from autodist.comm.transport import Buffer, GroupCollectives, Request
from autodist.layout.dtypes import accumulator, is_inexact
from autodist.layout.placement import ReduceType
from autodist.layout.split import Shape, part_range
from autodist.plan.stages import reduces_directly

SMALL_GROUP = 8
"""The largest group that always sends point to point. A constant, so that all ranks agree."""
_LIBRARY_BYTES = 2**31 - 1

Group = tuple[int, ...]
_Start = Callable[[Buffer], Request]
"""Begins one of the library's collectives, whose result goes to the given buffer."""


def agree(channel: Channel, call: Call, group: Group) -> None:
    """Returns once every member is known to have arrived with the same header."""
    cpu, size = backend_for("cpu"), len(group)
    rounds: list[Sequence[int]] = [group]
    if size > SMALL_GROUP:
        own = group.index(channel.rank)
        distances = [2**power for power in range((size - 1).bit_length())]
        rounds = [sorted({group[(own + d) % size], group[own - d]}) for d in distances]
    for peers in rounds:
        nothing = [None] * len(peers)
        channel.run(channel.swap(call, cpu, peers, nothing, nothing))


def all_reduce(
    channel: Channel, call: Call, backend: Backend, group: Group, part: Array, kind: ReduceType
) -> Steps[Array]:
    """Every member gets the reduction of everyone's `part`.

    Small parts go whole to every peer. Of large ones each member reduces a share, and sends it on.
    """
    size, own = len(group), group.index(channel.rank)
    library = _library(channel, call, backend, group, part.nbytes * 2)
    if library and _sums(kind, part):
        return (yield from _sum(call, backend, part, part.shape, library.sum))
    if not library and reduces_directly(part.nbytes, size):
        parts = [part if i == own else backend.empty(part.shape, part.dtype) for i in range(size)]
        yield from channel.swap(call, backend, group, [part] * size, parts)
        return backend.combine(kind, parts, parts[1 if own == 0 else 0])

    flat, total = part.reshape(-1), backend.empty((part.size,), part.dtype)
    spans = [part_range(part.size, size, i) for i in range(size)]
    pieces, shares = ([each[s.start : s.stop] for s in spans] for each in (flat, total))
    parts = _inboxes(backend, pieces[own], size, own, shares[own])
    if library:
        # Both rounds finish here, since the library needs its calls in one order on all members.
        channel.run(_transpose(library, call, backend, pieces, parts, own))
        backend.combine(kind, parts, shares[own])
        channel.run(_gather(library, call, backend, shares[own], shares))
    else:
        tags = yield from channel.swap(call, backend, group, pieces, parts)
        backend.combine(kind, parts, shares[own])
        yield from channel.follow_up(call, backend, group, tags, shares[own], shares)
    return total.reshape(part.shape)


def reduce_scatter(
    channel: Channel,
    call: Call,
    backend: Backend,
    group: Group,
    pieces: Sequence[Array],
    kind: ReduceType,
    nbytes: int,
) -> Steps[Array]:
    """Member `i` gets the reduction of everyone's `pieces[i]`.

    `nbytes` bounds any member's buffer, and is the same on all of them.
    """
    own = group.index(channel.rank)
    mine = pieces[own]
    library = _library(channel, call, backend, group, nbytes * 2)
    if library and _sums(kind, mine):
        start = partial(library.sum_scatter, counts=[piece.size for piece in pieces])
        return (yield from _sum(call, backend, pack(backend, pieces), mine.shape, start))
    total = backend.empty(mine.shape, mine.dtype)
    parts = _inboxes(backend, mine, len(group), own, total)
    if library:
        yield from _transpose(library, call, backend, pieces, parts, own)
    else:
        yield from channel.swap(call, backend, group, pieces, parts)
    return backend.combine(kind, parts, total)


def exchange(
    channel: Channel,
    call: Call,
    backend: Backend,
    name: str,
    group: Group,
    pieces: Sequence[Array | None],
    slots: Sequence[Array | None],
    nbytes: int,
) -> Steps[Any]:
    """Sends `pieces[i]` to member `i` and fills `slots[i]` from it; the own entry is the caller's.

    `name` is "all_gather" (every piece is the same), "all_to_all" or "exchange".
    """
    library = None if name == "exchange" else _library(channel, call, backend, group, nbytes)
    if library is None:
        return channel.swap(call, backend, group, pieces, slots)
    own = group.index(channel.rank)
    if name == "all_gather":
        return _gather(library, call, backend, pieces[own], slots)
    return _transpose(library, call, backend, pieces, slots, own)


def gather_objects(channel: Channel, call: Call, group: Group, value: object) -> list[Any]:
    """Every member's `value`, in group order. For small facts, such as sizes and file names."""
    cpu, own = backend_for("cpu"), group.index(channel.rank)

    def gather(mine: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
        slots = [np.empty(length, mine.dtype) for length in lengths]
        pieces, nbytes = [mine] * len(group), sum(lengths) * mine.itemsize
        channel.run(exchange(channel, call, cpu, "all_gather", group, pieces, slots, nbytes))
        slots[own] = mine
        return slots

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    lengths = gather(np.array([message.size]), [1] * len(group))
    return [pickle.loads(each.tobytes()) for each in gather(message, [int(n[0]) for n in lengths])]


def pack(backend: Backend, pieces: Sequence[Array | None]) -> Array:
    """The pieces, flattened, one after another."""
    present = [piece for piece in pieces if piece is not None]
    if not present:
        return backend.empty((0,), np.dtype(np.uint8))
    return backend.xp.concatenate([piece.reshape(-1) for piece in present])


def carve(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Consecutive views of `flat` with the given shapes."""
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for a, b, shape in zip(ends, ends[1:], shapes)]


def _library(
    channel: Channel, call: Call, backend: Backend, group: Group, nbytes: int
) -> GroupCollectives | None:
    """The library's collectives, once the members agree, or None to send point to point."""
    if len(group) <= SMALL_GROUP or nbytes > _LIBRARY_BYTES:
        return None
    if backend.device == "cuda" and backend.cuda_aware_mpi:
        return None  # Open MPI's non-blocking collectives crash on device buffers
    agree(channel, call, group)
    return channel.transport.collectives(group)


def _sums(kind: ReduceType, part: Array) -> bool:
    """Whether MPI's reduction will do. Its max and min, for one, may drop a NaN."""
    return kind is ReduceType.kRedSum and is_inexact(part.dtype)


def _inboxes(backend: Backend, mine: Array, size: int, own: int, total: Array) -> list[Array]:
    """Where the members' parts go. The first to arrive lands in `total`, saving a buffer."""
    first = 1 if own == 0 else 0
    return [
        mine if i == own else total if i == first else backend.empty(mine.shape, mine.dtype)
        for i in range(size)
    ]


def _sum(
    call: Call, backend: Backend, part: Array, shape: Shape, start: Callable[..., Request]
) -> Steps[Array]:
    """The result, of `shape`, of one of the library's sums. Half precision travels widened."""
    wide = accumulator(part.dtype)
    sent, total = backend.outgoing(part.astype(wide, copy=False)), backend.empty(shape, wide)
    yield from _fill(backend, total, call, lambda to: start(sent, to, dtype=wide))
    return total.astype(part.dtype, copy=False)


def _gather(
    library: GroupCollectives,
    call: Call,
    backend: Backend,
    piece: Array | None,
    slots: Sequence[Array | None],
) -> Steps[None]:
    sent, counts = backend.outgoing(pack(backend, [piece])), _counts(slots)
    yield from _scatter_into(backend, slots, call, lambda to: library.gather(sent, to, counts))


def _transpose(
    library: GroupCollectives,
    call: Call,
    backend: Backend,
    pieces: Sequence[Array | None],
    slots: Sequence[Array | None],
    own: int,
) -> Steps[None]:
    pieces, slots = ([*each[:own], None, *each[own + 1 :]] for each in (pieces, slots))
    sent = backend.outgoing(pack(backend, pieces))
    yield from _scatter_into(
        backend,
        slots,
        call,
        lambda to: library.transpose(sent, _counts(pieces), to, _counts(slots)),
    )


def _scatter_into(
    backend: Backend, slots: Sequence[Array | None], call: Call, start: _Start
) -> Steps[None]:
    """Has `start` fill one flat buffer, and copies its pieces into the slots."""
    present = [slot for slot in slots if slot is not None]
    dtype = present[0].dtype if present else np.dtype(np.uint8)
    flat = backend.empty((sum(slot.size for slot in present),), dtype)
    yield from _fill(backend, flat, call, start)
    for slot, view in zip(present, carve(flat, [slot.shape for slot in present])):
        slot[...] = view


def _fill(backend: Backend, array: Array, call: Call, start: _Start) -> Steps[None]:
    buffer, unpack = backend.incoming(array)
    # The library needs its calls in one order on all members, so this one cannot be put off.
    if (fence := backend.fence()) is not None:
        fence.wait()
    yield Wait([start(buffer)], call)
    if unpack:
        unpack()


def _counts(arrays: Sequence[Array | None]) -> list[int]:
    return [0 if array is None else array.nbytes for array in arrays]
