"""Window functions for signals."""

import math
from collections.abc import Callable
from typing import Unpack

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.hints import DTypeLike
from autodist.ops.rules import checked_int
from autodist.spellings.factories import arange
from autodist.spellings.options import Options
from autodist.spellings.promotion import cast, dtype_of
from autodist.spellings.special import i0

__all__ = ["bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"]


def _window(
    shape: Callable[[Tensor], Tensor],
    length: int,
    periodic: bool,
    dtype: DTypeLike | None,
    options: Options,
) -> Tensor:
    """`shape` at even steps from -1 to 1. A periodic window stops one step short."""
    length = checked_int("window", "window_length", length, 0)
    steps = arange(length, dtype="float64", **options).detach()
    places = steps * (2 / (length - 1 + periodic)) - 1 if length > 1 else steps
    return cast(shape(places), dtype_of(dtype)).requires_grad_(options.get("requires_grad", False))


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A cosine of height `beta` about `alpha`."""
    alpha, beta = (1, 0) if window_length == 1 else (alpha, beta)
    return _window(
        lambda x: alpha + beta * ops.cos(math.pi * x), window_length, periodic, dtype, options
    )


def hann_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """One period of a cosine, from 0 up to 1 and back."""
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype, **options)


def blackman_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Blackman's sum of two cosines."""

    def shape(x: Tensor) -> Tensor:
        return 0.42 + 0.5 * ops.cos(math.pi * x) + 0.08 * ops.cos(2 * math.pi * x)

    return _window(shape, window_length, periodic, dtype, options)


def bartlett_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A triangle."""
    return _window(lambda x: 1 - ops.abs(x), window_length, periodic, dtype, options)


def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Kaiser's window, which narrows as `beta` grows."""

    def shape(x: Tensor) -> Tensor:
        return i0(beta * ops.sqrt(ops.clip(1 - x * x, 0))) / i0(ops.full_like(x, beta))

    return _window(shape, window_length, periodic, dtype, options)
