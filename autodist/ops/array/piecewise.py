"""Elementwise ops with steps or corners: rounding, remainders, signs and `clip`."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array.elementwise import (
    astype,
    flat,
    isfinite,
    rounded_for,
    sign,
    where,
)
from autodist.ops.hints import TensorLike
from autodist.ops.rules import (
    INTEGERS,
    ORDERED,
    PAIRS,
    REAL,
    Domain,
    binary,
    boolean,
    checked_int,
    elementwise,
    floating,
    fused_on_gpu,
    fused_vjp,
    unary,
)

if TYPE_CHECKING:
    from autodist.ops.rules import UnaryOp

_QUOTIENTS = (Sample(Draw((5, 3)), Draw((3,), 0.3, 1)), Sample(Draw((5,)), -0.7), INTEGERS)


def _rounding(name: str, function: str, takes: Domain | None = ORDERED) -> "UnaryOp":
    def kernel(xp: Any, x: Array, frame: Frame) -> Array:
        return getattr(xp, function)(x) if dtypes.is_inexact(frame.dtype) else x

    return unary(name, kernel=kernel, vjp=flat, takes=takes, samples=REAL)


floor = _rounding("floor", "floor")
ceil = _rounding("ceil", "ceil")
trunc = _rounding("trunc", "trunc")
_round = _rounding("round", "rint", None)


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """`x` rounded to so many decimals, which may be negative. Ties go to the even neighbour."""
    x, decimals = as_tensor(x), checked_int("round", "decimals", decimals)
    if not dtypes.is_inexact(x.dtype):
        return _round(x) if decimals >= 0 else _nearest_multiple(x, 10**-decimals)
    if decimals == 0:
        return _round(x)
    wide, scale = astype(x, dtypes.accumulator(x.dtype), copy=False), 10.0 ** abs(decimals)
    if decimals < 0:
        return astype(_round(wide / scale) * scale, x.dtype, copy=False)
    rounded = _round(wide * scale) / scale
    # A number that overflows when scaled has no digits so far to the right.
    return astype(where(isfinite(rounded), rounded, _round(wide)), x.dtype, copy=False)


def _nearest_multiple(x: Tensor, step: int) -> Tensor:
    wide = astype(x, x.dtype if x.dtype.itemsize == 8 else dtypes.int64, copy=False)
    steps, rest = wide // step, wide % step
    up = (rest > step // 2) | ((rest == step // 2) & (steps % 2 == 1))
    return astype((steps + up) * step, x.dtype, copy=False)


def _floor_quotient(xp: Any, x: Any, y: Any, frame: Frame) -> Array:
    quotient = xp.floor_divide(x, y)
    if not dtypes.is_float(frame.dtype):
        return quotient
    return xp.where(xp.isinf(x) | xp.isinf(y), xp.divide(x, y), quotient)


_STEPS: dict[str, Any] = {"vjp": {"x": flat, "y": flat}, "takes": ORDERED, "samples": _QUOTIENTS}
# The two differ at infinities: in Python inf // 2 is NaN and -1 // inf is -1, where the array API
# has inf and -0.
pythons_floor_divide = binary("floor_divide", **_STEPS)
floor_divide = binary("floor_quotient", kernel=_floor_quotient, **_STEPS)
floor_divide.__doc__ = "`x / y` rounded down, element by element, with broadcasting."
remainder = binary(
    "remainder",
    vjp={"x": lambda g: g, "y": lambda g, x, y: _remainder_grad(g, x, y)},
    takes=ORDERED,
    samples=_QUOTIENTS,
)
_remainder_grad = fused_on_gpu(
    "remainder_grad",
    "upstream x y",
    lambda g, x, y: -g * pythons_floor_divide(x, y),
    lambda xp, g, x, y: -g * xp.floor_divide(x, y),
)
signbit = unary(
    "signbit", takes=ORDERED, dtypes=lambda dtype: boolean(floating(dtype)[0]), samples=REAL
)
copysign = binary(
    "copysign",
    vjp={"x": lambda g, x, out: _copysign_grad(g, x, out), "y": flat},
    takes=ORDERED,
    dtypes=floating,
    samples=PAIRS,
)
_copysign_grad = fused_on_gpu(
    "copysign_grad",
    "upstream x y",
    lambda g, x, y: g * sign(x) * sign(y),
    lambda xp, g, x, y: g * xp.sign(x) * xp.sign(y),
)
nextafter = binary(
    "nextafter",
    kernel=lambda xp, x, y, frame: xp.nextafter(
        xp.asarray(x, frame.dtype), xp.asarray(y, frame.dtype)
    ),
    vjp={"x": lambda g: g, "y": flat},
    takes=ORDERED,
    dtypes=floating,
    exact=True,
    samples=PAIRS,
)


def _clip_kernel(xp: Any, x: Array, low: Any, high: Any) -> Array:
    x = x if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


def _inside(g: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    if low is None and high is None:
        return g
    return _clip_grad(g, x, *_bounds(x, low, high))


def _bounds(x: Tensor, low: Any, high: Any) -> tuple[Any, Any]:
    return (
        -math.inf if low is None else rounded_for(low, x),
        math.inf if high is None else rounded_for(high, x),
    )


_clip_grad = fused_vjp(
    "clip_grad",
    "upstream x low high",
    lambda g, x, low, high: where((x >= low) & (x <= high), g, 0),
    lambda xp, g, x, low, high: xp.where((x >= low) & (x <= high), g, 0),
    (Sample(Draw((5, 3)), Draw((5, 3)), Draw((3,), -2, 0), 1.0),),
)


def _below(where: Callable[..., Any], g: Any, x: Any, low: Any, high: Any) -> Any:
    return where((x < low) & (low <= high), g, 0)


def _above(where: Callable[..., Any], g: Any, x: Any, low: Any, high: Any) -> Any:
    return where((x > high) | (high < low), g, 0)


def _bound_vjp(name: str, formula: Callable[..., Any]) -> Callable[..., Tensor]:
    fused = fused_on_gpu(
        name,
        "upstream x low high",
        partial(formula, where),
        lambda xp, *arrays: formula(xp.where, *arrays),
    )
    return lambda g, x, low, high: fused(g, x, *_bounds(x, low, high))


_clip = elementwise(
    "clip",
    "x low high",
    kernel=_clip_kernel,
    vjp={
        "x": _inside,
        "low": _bound_vjp("low_bound_grad", _below),
        "high": _bound_vjp("high_bound_grad", _above),
    },
    takes=ORDERED,
    samples=(
        Sample(Draw((5, 3)), Draw((3,), -2, 0.5), Draw((5, 1), -0.5, 2)),
        Sample(Draw((5, 3)), -0.5, None),
        Sample(Draw((5, 3)), None, Draw(())),
    ),
)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between `min` and `max`, which broadcast. At a bound, `x` gets the gradient."""
    x = as_tensor(x)
    if dtypes.is_integer(x.dtype):
        limits = np.iinfo(x.dtype)
        min = None if isinstance(min, int) and min < limits.min else min
        max = None if isinstance(max, int) and max > limits.max else max
    result = _clip(x, min, max)
    if result.dtype == x.dtype:
        return result
    same_kind = dtypes.kind(result.dtype) == dtypes.kind(x.dtype)
    return astype(result, x.dtype, copy=False) if same_kind else result
