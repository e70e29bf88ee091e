"""The random stream: a seed, and the number of random ops that have run since."""

import math
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from autodist.comm.site import user_depth
from autodist.core.context import Stream, current
from autodist.core.interpreters import primitive
from autodist.layout.split import Shape

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


@primitive
def seed(n: int) -> None:
    """Restarts the random stream. Every rank must use the same `n`; without a call it is 0."""
    rewind_stream((operator.index(n), 0))


@contextmanager
def fork_rng() -> Iterator[None]:
    """Restores the random stream on exit. Draws that only some ranks make belong inside it."""
    position = stream_position()
    try:
        yield
    finally:
        rewind_stream(position)


@primitive
def stream_position() -> Any:
    """The seed and the number of draws, for `rewind_stream`."""
    return current().stream[:2]


@primitive
def rewind_stream(position: Any) -> None:
    context = current()
    context.stream = Stream(position[0], position[1], context.stream.assembled)


@primitive
def next_key() -> int:
    """The Threefry key of one random op. Every rank takes it, even with no part of the result."""
    context = current()
    seed, draws, assembled = context.stream
    context.stream = Stream(seed, draws + 1, assembled)
    return _mix(_mix(seed) + (draws + 1) * _GOLDEN)


class Excerpt(NamedTuple):
    """A microbatch's part of the whole batch's draw: along `dim`, from `start`, of `length`."""

    dim: int
    start: int
    length: int


def strided_excerpt(shape: Shape) -> Excerpt | None:
    """After `next_key`, this draw's excerpt if its elements do not follow each other."""
    locate = current().modes.excerpt
    excerpt = locate and locate(shape)
    return excerpt if excerpt and math.prod(shape[: excerpt.dim]) > 1 else None


@primitive
def elements_before(shape: Shape) -> int:
    """After `next_key`, how far into the whole batch's draw that of this microbatch begins."""
    locate = current().modes.excerpt
    if locate is None or (excerpt := locate(shape)) is None or not shape[excerpt.dim]:
        return 0
    if strided_excerpt(shape):
        warnings.warn(
            f"Pipeline: the batch is dim {excerpt.dim} of a draw of shape {shape}, in a captured "
            "function or in attention, so it is not the unpipelined one; put the batch first.",
            stacklevel=user_depth(),
        )
    return excerpt.start * math.prod(shape) // shape[excerpt.dim]


def _mix(value: int) -> int:
    """SplitMix64's finaliser, so that nearby seeds and call numbers share no key."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
