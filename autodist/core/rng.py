"""The random stream: a seed, and the number of random ops that have run since.

While a function is captured the stream stands still, and each use of it is recorded instead.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autodist.core.context import current
from autodist.layout.split import Shape

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def seed(n: int) -> None:
    """Restarts the random stream. Every rank must use the same `n`; without a call it is 0."""
    context = current()
    if context.tracer is not None:
        context.tracer.stream("seed", operator.index(n), gives=False)
    else:
        context.seed, context.draws = operator.index(n), 0


@contextmanager
def fork_rng() -> Iterator[None]:
    """Restores the random stream on exit. Draws that only some ranks make belong inside it."""
    position = stream_position()
    try:
        yield
    finally:
        rewind_stream(position)


def stream_position() -> Any:
    """Where the stream stands, for `rewind_stream`."""
    context = current()
    if context.tracer is not None:
        return context.tracer.stream("stream_position")
    return context.seed, context.draws


def rewind_stream(position: Any) -> None:
    context = current()
    if context.tracer is not None:
        context.tracer.stream("rewind_stream", position, gives=False)
    else:
        context.seed, context.draws = position


def next_key() -> int:
    """The Threefry key of one random op. Every rank takes it, even with no part of the result."""
    context = current()
    if context.tracer is not None:
        return context.tracer.stream("next_key")
    context.draws += 1
    return _mix(_mix(context.seed) + context.draws * _GOLDEN)


def elements_before(shape: Shape) -> int:
    """How far into the whole batch's draw a microbatch of this shape begins."""
    context = current()
    if context.tracer is not None:
        return context.tracer.stream("elements_before", *shape)
    if not (context.rows and shape) or shape[0] % context.rows:
        return 0  # dim 0 is neither the batch nor a multiple of it
    return context.rows_before * math.prod(shape) // context.rows


def _mix(value: int) -> int:
    """SplitMix64's finaliser, so that nearby seeds and call numbers share no key."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
