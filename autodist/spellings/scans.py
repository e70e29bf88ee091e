"""Functions that run along one dim: running totals, differences, integrals and softmax."""

import math
from collections.abc import Callable

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.array.slicing import slice_along
from autodist.ops.hints import DTypeLike
from autodist.spellings.arguments import ValuesAndIndices, checked_dim
from autodist.spellings.deriving import in_place, method
from autodist.spellings.promotion import as_floating, cast
from autodist.spellings.reductions import accumulating

__all__ = [
    "cummax", "cummin", "cumprod", "cumsum", "cumulative_trapezoid", "diff", "log_softmax",
    "logcumsumexp", "softmax", "trapezoid", "trapz",
]  # fmt: skip


def _along(name: str, function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    """`function` of `x` and an axis. A 0-d tensor counts as a vector."""
    axis = checked_dim(name, dim, x.shape)
    return function(x, axis) if x.ndim else ops.reshape(function(x[None], 0), (), copy=True)


def _part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return slice_along(x, axis, range(x.shape[axis])[start:stop])


@method
def softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return _along("softmax", ops.softmax, cast(input, dtype), dim)


@method
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return _along("log_softmax", ops.log_softmax, cast(input, dtype), dim)


@in_place
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along `dim`."""
    x, dtype = accumulating(input, dtype)
    return cast(_along("cumsum", ops.cumulative_sum, x, dim), dtype)


@in_place
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along `dim`."""
    x, dtype = accumulating(input, dtype)
    return cast(_along("cumprod", ops.cumulative_prod, x, dim), dtype)


def _doubling(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """A running total in strides of 1, 2, 4 and so on, so that a cut dim stays cut."""
    x, stride = x.clone(), 1
    while stride < x.shape[axis]:
        later = combine(_part(x, axis, None, -stride), _part(x, axis, stride, None))
        x, stride = ops.concat([_part(x, axis, None, stride), later], axis=axis), 2 * stride
    return x


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    """With a slope where both are minus infinity, as they are under a mask."""
    masked = (x == -math.inf) & (y == -math.inf)
    return ops.where(masked, y, ops.logaddexp(ops.where(masked, 0, x), y))


@method
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, without overflow."""
    x = as_floating(input)
    wide = cast(x, "float32") if x.dtype.itemsize < 4 else x
    result = _along("logcumsumexp", lambda x, axis: _doubling(_logaddexp, x, axis), wide, dim)
    return cast(result, x.dtype)


def _running(
    name: str, better: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int
) -> ValuesAndIndices:
    axis = checked_dim(name, dim, x.shape)
    if not x.ndim:
        return ValuesAndIndices(x.clone(), ops.zeros_like(x, "int64"))
    values = x.detach()
    record = (values == _doubling(better, values, axis)) | ops.isnan(values)
    places = ops.arange(x.shape[axis], device=x.device)[(..., *[None] * (x.ndim - 1 - axis))]
    indices = _doubling(ops.maximum, ops.where(record, places, 0), axis)
    return ValuesAndIndices(ops.take_along_axis(x, indices, axis), indices)


@method
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running maximum along `dim`, and where it was last met."""
    return _running("cummax", ops.maximum, input, dim)


@method
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running minimum along `dim`, and where it was last met."""
    return _running("cummin", ops.minimum, input, dim)


@method
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The `n`-th differences of neighbours along `dim`, once the two ends are joined on."""
    axis = checked_dim("diff", dim, input.shape)
    if n == 0:
        return input.clone()
    return ops.diff(input, axis=axis, n=n, prepend=prepend, append=append)


def _areas(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int]:
    """The trapezoids between neighbours, and their axis counted from the back."""
    if x is not None and dx is not None:
        raise TypeError("trapezoid: got both x and dx; give one.")
    axis = checked_dim("trapezoid", dim, y.shape) - y.ndim
    heights = _part(y, axis % y.ndim, None, -1) + _part(y, axis % y.ndim, 1, None)
    if x is None:
        return heights * ((1 if dx is None else dx) / 2), axis
    x = ops.reshape(x, (len(x), *[1] * (-1 - axis))) if x.ndim == 1 else x
    x = ops.reshape(x, (1,) * (y.ndim - x.ndim) + x.shape)
    return heights * ops.diff(x, axis=axis) / 2, axis


def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The integral along `dim`, of samples at `x` or `dx` apart."""
    return ops.sum(*_areas(y, x, dx, dim))


def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The running `trapezoid`."""
    return ops.cumulative_sum(*_areas(y, x, dx, dim))


trapz = trapezoid
