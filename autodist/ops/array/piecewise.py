"""Elementwise ops with steps or corners: rounding, remainders, signs and `clip`."""

from typing import Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array.elementwise import astype, flat, greater, less, sign, where
from autodist.ops.rules import (
    INTEGERS,
    ORDERED,
    PAIRS,
    REAL,
    Domain,
    boolean,
    elementwise,
    floating,
)

_QUOTIENTS = (Sample(Draw((5, 3)), Draw((3,), 0.3, 1)), Sample(Draw((5,)), -0.7), INTEGERS)


def _rounding(name: str, function: str, takes: Domain | None = ORDERED) -> Op:
    def kernel(xp: Any, x: Array, frame: Frame) -> Array:
        return getattr(xp, function)(x) if dtypes.is_inexact(frame.dtype) else x

    return elementwise(name, kernel=kernel, vjp=flat, takes=takes, samples=REAL)


floor = _rounding("floor", "floor")
ceil = _rounding("ceil", "ceil")
trunc = _rounding("trunc", "trunc")
round = _rounding("round", "rint", None)

floor_divide = elementwise(
    "floor_divide", "x y", vjp={"x": flat, "y": flat}, takes=ORDERED, samples=_QUOTIENTS
)
remainder = elementwise(
    "remainder",
    "x y",
    vjp={"x": lambda g: g, "y": lambda g, x, y: -g * floor_divide(x, y)},
    takes=ORDERED,
    samples=_QUOTIENTS,
)
signbit = elementwise(
    "signbit", takes=ORDERED, dtypes=lambda dtype: boolean(floating(dtype)[0]), samples=REAL
)
copysign = elementwise(
    "copysign",
    "x y",
    vjp={"x": lambda g, x, out: g * sign(x) * sign(out), "y": flat},
    takes=ORDERED,
    dtypes=floating,
    samples=PAIRS,
)
nextafter = elementwise(
    "nextafter",
    "x y",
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
    g = g if low is None else where(x >= low, g, 0)
    return g if high is None else where(x <= high, g, 0)


def _below(g: Tensor, x: Tensor, low: Tensor, high: Any) -> Tensor:
    return where(less(x, low) if high is None else less(x, low) & (low <= high), g, 0)


def _above(g: Tensor, x: Tensor, low: Any, high: Tensor) -> Tensor:
    return where(greater(x, high) if low is None else greater(x, high) | (high < low), g, 0)


_clip = elementwise(
    "clip",
    "x low high",
    kernel=_clip_kernel,
    vjp={"x": _inside, "low": _below, "high": _above},
    takes=ORDERED,
    samples=(
        Sample(Draw((5, 3)), Draw((3,), -2, 0.5), Draw((5, 1), -0.5, 2)),
        Sample(Draw((5, 3)), -0.5, None),
        Sample(Draw((5, 3)), None, Draw(())),
    ),
)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between `min` and `max`, which broadcast. At a bound, `x` gets the gradient."""
    x = as_tensor(x)
    if dtypes.is_integer(x.dtype):
        limits = np.iinfo(x.dtype)
        min = None if isinstance(min, int) and min < limits.min else min
        max = None if isinstance(max, int) and max > limits.max else max
    result = _clip(x, min, max)
    same_kind = dtypes.kind(result.dtype) == dtypes.kind(x.dtype)
    return astype(result, x.dtype, copy=False) if same_kind else result
