"""Methods that fill a tensor with random values as it lies."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops.array.creation import place_of
from autodist.ops.array.views import write
from autodist.spellings.deriving import method
from autodist.spellings.sampling import coin_flips, integers, uniform_like
from autodist.spellings.sampling_streams import Generator, drawing_from

__all__: list[str] = []


def _filled(x: Tensor, generator: Generator | None, draw: Callable[[Tensor], Tensor]) -> Tensor:
    with drawing_from(generator):
        return write(x, lambda old: ops.astype(draw(old), x.dtype, copy=False))


def _require(name: str, x: Tensor, holds: bool, condition: str) -> None:
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"{name}: the tensor is {x.dtype}; it fills floats only.")
    if not holds:
        raise ValueError(f"{name}: it needs {condition}.")


def _normal_like(x: Tensor, mean: float, std: float) -> Tensor:
    return ops.randn(x.shape, dtypes.accumulator(x.dtype), **place_of(x, {})) * std + mean


def _waits_like(x: Tensor) -> Tensor:
    """Exponential values of mean 1. None is 0, so that they can be divided by."""
    return -ops.log(ops.maximum(uniform_like(x), 2.0**-54))


@method
def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with uniform values between `a` and `b`."""
    _require("uniform_", input, a <= b, f"a lower bound, {a}, that does not exceed the upper, {b}")
    return _filled(input, generator, lambda x: uniform_like(x, x.dtype) * (b - a) + a)


@method
def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with normal values."""
    _require("normal_", input, std >= 0, f"std >= 0, and got {std}")
    return _filled(input, generator, lambda x: _normal_like(x, mean, std))


@method
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with values whose logarithms are normal, with this `mean` and `std`."""
    _require("log_normal_", input, std > 0, f"std > 0, and got {std}")
    return _filled(input, generator, lambda x: ops.exp(_normal_like(x, mean, std)))


@method
def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with exponential values of rate `lambd`."""
    _require("exponential_", input, lambd > 0, f"lambd > 0, and got {lambd}")
    least = ops.finfo(input).smallest_normal
    return _filled(input, generator, lambda x: ops.maximum(_waits_like(x) / lambd, least))


@method
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with Cauchy values of half-width `sigma`."""
    _require("cauchy_", input, sigma > 0, f"sigma > 0, and got {sigma}")
    return _filled(
        input, generator, lambda x: ops.tan((uniform_like(x) - 0.5) * math.pi) * sigma + median
    )


@method
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with the number of trials up to a first success of probability `p`."""
    if not 0 < p < 1:
        raise ValueError(f"geometric_: it needs 0 < p < 1, and got {p}.")
    return _filled(input, generator, lambda x: ops.ceil(_waits_like(x) / -math.log1p(-p)))


@method
def bernoulli_(
    input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with 1 with probability `p`, and otherwise 0."""
    return write(input, lambda x: coin_flips("bernoulli_", x, p, generator))


@method
def random_(
    input: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fills the tensor with integers in [low, to). One bound alone is the upper one; with none,
    they run from 0 as far as the dtype holds every integer."""
    if to is None and low is not None:
        low, to = 0, low
    if to is None and dtypes.is_float(input.dtype):
        to = 2 ** (ml_dtypes.finfo(input.dtype).nmant + 1) + 1
    elif to is None:
        to = 2 if input.dtype == dtypes.bool_ else min(np.iinfo(input.dtype).max + 1, 2**63)
    bounds = low or 0, to
    return _filled(input, generator, lambda x: integers(*bounds, x.shape, x.dtype, place_of(x, {})))
