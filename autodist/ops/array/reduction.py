"""Reductions. Over a cut dim they give a Partial, and an empty part gives the identity."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.placement import ReduceType
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.array.elementwise import (
    abs,
    astype,
    exp,
    isfinite,
    isinf,
    isnan,
    log,
    sign,
    sqrt,
    where,
)
from autodist.ops.array.shape import broadcast_like, reshape
from autodist.ops.distributed.placing import laid_as
from autodist.ops.rules import ORDERED, checked_axes, checked_axis, real_dtype
from autodist.plan.signature import Signature

Axis = int | Sequence[int] | None
_SMALLEST_NORMAL = 2.0**-1022


def _reducing(kind: ReduceType) -> Callable[..., Signature]:
    """The rule of a reduction over `axes`."""

    def rule(x: Spec, axes: tuple[int, ...], keepdims: bool) -> Signature:
        if kind in (ReduceType.kRedMax, ReduceType.kRedMin) and 0 in [x.shape[a] for a in axes]:
            raise ValueError(f"{kind.value}: shape {x.shape} has no elements along axes {axes}.")
        kept = [None if d in axes else d for d in range(x.ndim) if keepdims or d not in axes]
        return Signature([range(x.ndim)], [kept], reduce=kind)

    return rule


def _samples(**draw: Any) -> Sequence[Sample]:
    return (
        Sample(Draw((5, 3), **draw), axes=(0,), keepdims=False),
        Sample(Draw((2, 3, 4), **draw), axes=(0, 2), keepdims=True),
        Sample(Draw((5, 2), **draw), axes=(0, 1), keepdims=False),
    )


def _reducible(xp: Any, x: Array) -> Array:
    """CuPy has no reductions of bfloat16."""
    return x.astype(dtypes.float32) if xp is not np and x.dtype == dtypes.bfloat16 else x


def accumulated(
    xp: Any, name: str, x: Array, axes: Axis, dtype: DType, keepdims: bool = False
) -> Array:
    """A local "sum" or "prod" for a result of `dtype`. Elements are widened as they are read."""
    wide = dtypes.accumulator(dtype)
    if xp is np and wide == dtypes.float32 != x.dtype:
        wide = dtypes.float64  # NumPy adds rows one by one, which rounds badly
    return getattr(_reducible(xp, x), name)(axes, dtype=wide, keepdims=keepdims)


def _reduction(kind: ReduceType, **declaration: Any) -> Op:
    def kernel(xp: Any, x: Array, axes: tuple[int, ...], keepdims: bool, frame: Frame) -> Array:
        if kind in (ReduceType.kRedSum, ReduceType.kRedProd):
            return accumulated(xp, kind.value, x, axes, frame.dtype, keepdims)
        return getattr(x, kind.value)(axes, keepdims=keepdims)

    # With `exact`, half precision reaches the kernel as it is, and not as a float32 copy.
    defaults = {"kernel": kernel, "linear": {kind}, "exact": True, "samples": _samples()}
    return Op(kind.value, "x", rule=_reducing(kind), **defaults | declaration)


def _extremum(kind: ReduceType) -> Op:
    def kernel(xp: Any, x: Array, axes: tuple[int, ...], keepdims: bool, frame: Frame) -> Array:
        if x.size:
            return getattr(_reducible(xp, x), kind.value)(axes, keepdims=keepdims)
        limits: tuple[Any, Any] = (-math.inf, math.inf)
        if not dtypes.is_inexact(x.dtype):
            limits = (0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return xp.full(frame.shape, limits[kind is ReduceType.kRedMin], x.dtype)

    return _reduction(
        kind, kernel=kernel, vjp={"x": _extremum_vjp}, dtypes=ORDERED.guarding(kind.value)
    )


def _with_dims(x: Tensor, shape: Shape, axes: tuple[int, ...]) -> Tensor:
    """A reduction's result or gradient, with the reduced dims back at length 1."""
    kept = tuple(1 if dim in axes else length for dim, length in enumerate(shape))
    return x if x.shape == kept or not x.shape else reshape(x, kept)


def _attains(x: Tensor, extremum: Tensor, axes: tuple[int, ...]) -> Tensor:
    return (x == _with_dims(extremum, x.shape, axes)) | isnan(x)


def _extremum_vjp(g: Tensor, x: Tensor, out: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Ties share the gradient evenly, which no layout can change."""
    attains = _attains(x, out, axes)
    return where(attains, _with_dims(g, x.shape, axes) / sum(attains, axes, keepdims=True), 0)


def _quotients(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`prod(x) / x` for finite factors other than 0, by logarithms where `prod(x)` does not fit."""
    size = abs(prod(x.detach(), axes, keepdims=True))
    fits = (size >= _SMALLEST_NORMAL) & isfinite(size)
    direct, logs = where(fits, x, sign(x)), log(abs(where(fits, 1, x)))
    return prod(direct, axes, keepdims=True) / direct * exp(sum(logs, axes, keepdims=True) - logs)


def _prod_vjp(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The product of the other elements. Zeros, infinities and NaNs cannot be divided out of a
    product, so they are set apart and counted."""

    def elsewhere(terms: Tensor) -> Tensor:
        return sum(terms, axes, keepdims=True) - terms

    x = astype(x, dtypes.float64, copy=False)
    zero, infinite, nan = x == 0, isinf(x), isnan(x)
    zeros, infinities, nans = (elsewhere(astype(each, int)) for each in (zero, infinite, nan))
    signs = astype(where(x < 0, -1, 1), x.dtype)
    others = _quotients(where(zero | infinite | nan, signs, x), axes)
    # With one zero elsewhere the product is 0, but its slope in that element is not.
    apart = where(zeros == 0, 1, where(zeros == 1, elsewhere(where(zero, x, 0)), 0))
    apart = apart * where(nans > 0, math.nan, where(infinities > 0, math.inf, 1))
    # A true zero or infinity outweighs finite factors that overflow or underflow.
    outweighed = (apart != 1) & (isinf(others) | (others == 0))
    others = where(outweighed, prod(signs, axes, keepdims=True) * signs, others)
    return _with_dims(g, x.shape, axes) * (others * apart)


def summed(dtype: DType) -> Sequence[DType]:
    """Bools and integers add up in 64 bits."""
    if not dtypes.is_inexact(dtype):
        dtype = np.dtype("uint64") if dtype.kind == "u" else dtypes.int64
    return dtype, dtype


def totalled(dtype: DType) -> Sequence[DType]:
    """As `summed`, for a kernel that widens its operand by itself."""
    return dtype, summed(dtype)[0]


def _sum_vjp(g: Tensor, x_meta: Tensor, axes: tuple[int, ...]) -> Tensor:
    return broadcast_like(_with_dims(g, x_meta.shape, axes), x_meta)


sum_over = _reduction(
    ReduceType.kRedSum,
    vjp={"x": _sum_vjp},
    dtypes=totalled,
    linear=ADDITIVE,
    samples=(*_samples(), Sample(Draw((0, 3)), axes=(0,), keepdims=False)),
)
_prod = _reduction(ReduceType.kRedProd, vjp={"x": _prod_vjp}, dtypes=totalled)


def _widening(kind: ReduceType, **declaration: Any) -> Op:
    """A sum or product in a `dtype` that is wider than the operand's."""

    def kernel(xp: Any, x: Array, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Array:
        return accumulated(xp, kind.value, x, axes, dtype, keepdims)

    return Op(
        f"wide_{kind.value}",
        "x",
        rule=_reducing(kind),
        kernel=kernel,
        dtypes=lambda source, dtype: (source, dtype),
        exact=True,
        samples=[
            Sample(draw, axes=(0,), keepdims=False, dtype=dtypes.float64)
            for draw in (Draw((5, 3)), Draw((5, 3), -9, 9, "int8"))
        ],
        **declaration,
    )


_WIDE = {
    "sum": _widening(ReduceType.kRedSum, vjp={"x": _sum_vjp}, linear=ADDITIVE),
    "prod": _widening(ReduceType.kRedProd, vjp={"x": _prod_vjp}),
}
_max = _extremum(ReduceType.kRedMax)
_min = _extremum(ReduceType.kRedMin)
_LOGICAL: dict[str, Any] = {
    "dtypes": lambda dtype: (dtypes.bool_, dtypes.bool_),
    "samples": _samples(low=0, high=2, dtype="bool"),
}
_any = _reduction(ReduceType.kRedAny, **_LOGICAL)
_all = _reduction(ReduceType.kRedAll, **_LOGICAL)


def _fits(source: DType, target: DType) -> bool:
    """Whether a kernel can add elements of `source` in `target` with no cast beforehand."""
    if dtypes.is_integer(source) and target in (dtypes.float32, dtypes.float64):
        return True
    in_kind = dtypes.kind(source) <= dtypes.kind(target) and target.kind != "c"
    return in_kind and source.itemsize < target.itemsize


def _reduce(op: Op, x: Any, axis: Axis, keepdims: bool, dtype: Any = None) -> Tensor:
    x = as_tensor(x)
    axes = tuple(sorted(checked_axes(op.name, axis, x.shape)))
    if dtype is None:
        return op(x, axes=axes, keepdims=bool(keepdims))
    dtype = dtypes.as_dtype(dtype)
    if _fits(x.dtype, dtype):
        return _WIDE[op.name](x, axes=axes, keepdims=bool(keepdims), dtype=dtype)
    result = op(astype(x, dtype, copy=False), axes=axes, keepdims=bool(keepdims))
    return astype(result, dtype, copy=False)


def sum(x: Any, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default over all."""
    return _reduce(sum_over, x, axis, keepdims, dtype)


def prod(x: Any, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, by default over all."""
    return _reduce(_prod, x, axis, keepdims, dtype)


def max(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. Ties share the gradient evenly."""
    return _reduce(_max, x, axis, keepdims)


def min(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. Ties share the gradient evenly."""
    return _reduce(_min, x, axis, keepdims)


def any(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element over `axis` is true."""
    return _reduce(_any, x, axis, keepdims)


def all(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether all elements over `axis` are true."""
    return _reduce(_all, x, axis, keepdims)


def count_nonzero(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """How many elements over `axis` are not zero."""
    return sum(astype(x, bool, copy=False), axis, keepdims=keepdims)


def reduced(x: Tensor) -> Tensor:
    """`x` with no Partial axis. Each op reduces anew, so this goes before several uses."""
    return laid_as(x, x._spec.reduced)


def _averaging(name: str, x: Tensor, axis: Axis) -> tuple[int, DType]:
    """The global count, and the dtype of the result."""
    count = math.prod(x.shape[dim] for dim in checked_axes(name, axis, x.shape))
    return count, x.dtype if dtypes.is_inexact(x.dtype) else dtypes.float32


def widened(name: str, x: Any, axis: Axis) -> tuple[Tensor, int, DType]:
    """`x` in the dtype that it averages in, the global count, and the dtype of the result."""
    x = as_tensor(x)
    count, dtype = _averaging(name, x, axis)
    return astype(x, dtypes.accumulator(dtype), copy=False), count, dtype


def mean(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, divided by the global count."""
    x = as_tensor(x)
    count, dtype = _averaging("mean", x, axis)
    wide = dtypes.accumulator(dtype)
    total = _reduce(sum_over, x, axis, keepdims, None if wide == x.dtype else wide)
    return astype(total / count, dtype, copy=False)


def _variance(
    name: str, x: Any, axis: Axis, correction: float, keepdims: bool
) -> tuple[Tensor, DType]:
    x, count, dtype = widened(name, x, axis)
    x = reduced(x)
    centred = x - mean(x, axis, keepdims=True)
    if dtype.kind == "c":
        centred = abs(centred)
    squares = sum(centred * centred, axis, keepdims=keepdims)
    return squares / builtins.max(count - correction, 0), real_dtype(dtype)


def var(x: Any, /, axis: Axis = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`; `correction=1` gives the sample variance."""
    return astype(*_variance("var", x, axis, correction, keepdims), copy=False)


def root(x: Tensor, degree: float = 2) -> Tensor:
    """A root whose slope at 0 is 0, as that of a norm is taken to be, and not infinite."""
    x = reduced(x)
    zero = x == 0
    safe = where(zero, 1, x)
    return where(zero, 0, sqrt(safe) if degree == 2 else safe ** (1 / degree))


def std(x: Any, /, axis: Axis = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    variance, dtype = _variance("std", x, axis, correction, keepdims)
    return astype(root(variance), dtype, copy=False)


def logsumexp(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow. A cut axis is never gathered.

    >>> import autodist as ad
    >>> round(ad.logsumexp(ad.to_tensor([1000.0, 1000.0])).item(), 2)
    1000.69
    """
    x, count, dtype = widened("logsumexp", x, axis)
    ORDERED.require("logsumexp", dtype)
    x = reduced(x)
    peak = reduced((max if count else sum)(x.detach(), axis, keepdims=True))
    peak = where(isfinite(peak), peak, 0)
    total = log(reduced(sum(exp(x - peak), axis, keepdims=keepdims)))
    return astype(total + reshape(peak, total.shape), dtype, copy=False)


def _first_kernel(xp: Any, x: Array, axes: tuple[int, ...], frame: Frame) -> Array:
    """The global index of the first True along one axis, or its flat index among all of them."""
    shape, box = frame.input_shapes[0], frame.input_boxes[0]
    missing = math.prod(shape[dim] for dim in axes)
    if not x.size:
        return xp.full(frame.shape, missing, dtypes.int64)
    axis = axes[0] if len(axes) == 1 else None
    local, first, stride = x.argmax(axis), 0, 1
    for dim in axes[::-1]:
        first = first + (local % x.shape[dim] + box[dim].start) * stride
        local, stride = local // x.shape[dim], stride * shape[dim]
    return xp.where(x.any(axis), first, missing).reshape(frame.shape)


_first_true = Op(
    "first_true",
    "x",
    rule=_reducing(ReduceType.kRedMin),
    kernel=_first_kernel,
    dtypes=lambda dtype: (dtype, dtypes.int64),
    samples=[Sample(Draw((5, 3), 0, 2, "bool"), axes=a, keepdims=False) for a in [(0,), (0, 1)]],
)


def _position(name: str, op: Op, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    axes = tuple(range(x.ndim)) if axis is None else (checked_axis(name, axis, x.shape),)
    ORDERED.require(name, x.dtype)
    if 0 in [x.shape[dim] for dim in axes]:
        raise ValueError(f"{name}: shape {x.shape} has no elements along axes {axes}.")
    x = reduced(x.detach())
    attains = _attains(x, op(x, axes=axes, keepdims=True), axes)
    return _first_true(attains, axes=axes, keepdims=bool(keepdims))


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The global index of the largest element along `axis`; of several, the lowest."""
    return _position("argmax", _max, x, axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The global index of the smallest element along `axis`; of several, the lowest."""
    return _position("argmin", _min, x, axis, keepdims)
