"""The error function, and its kin, which are worked out in float64 from the fused `normal_cdf`.

Their formulas take `f`, the functions to use, and so serve tensors and NumPy's arrays alike.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import float64
from autodist.ops.array.elementwise import abs, astype, exp, log, minimum, sqrt, where
from autodist.ops.array.gamma import horner, in_double
from autodist.ops.array.piecewise import copysign
from autodist.ops.array.transcendental import log1p
from autodist.ops.nn.gelu import array_erfc, normal_cdf
from autodist.ops.rules import (
    ORDERED,
    elementwise,
    floating,
    fused_on_gpu,
    fused_vjp,
    is_real_on_gpu,
)

_ROOT_TWO, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
_ERFCX_SERIES = [(-0.5) ** k * math.prod(range(1, 2 * k, 2)) / _ROOT_PI for k in range(9)]
_ANY = Draw((5, 3), -3, 3)
_COMMON = abs, copysign, exp, log, log1p, minimum, sqrt, where

Function = Callable[[Tensor], Tensor]
Formula = Callable[..., Any]


def _erfcx(f: Any, x: Any) -> Any:
    return f.where(x > 20, horner(_ERFCX_SERIES, 1 / (x * x)) / x, f.exp(x * x) * f.erfc(x))


def _log_ndtr(f: Any, x: Any) -> Any:
    low = f.log(_erfcx(f, x / -_ROOT_TWO) / 2) - x * x / 2
    return f.where(x < -1, low, f.log1p(f.erfc(x / _ROOT_TWO) / -2))


def _lower_quantile(f: Any, p: Any) -> Any:
    """For `p` up to a half: Newton's method on the logarithm, which converges from the left."""
    target = f.log(p)
    z = -f.sqrt(-2 * target)
    for _ in range(7):
        ratio = _erfcx(f, z / -_ROOT_TWO) / 2
        z = z - (f.log(ratio) - z * z / 2 - target) * ratio * (_ROOT_TWO * _ROOT_PI)
    return f.where(p == 0, -math.inf, f.where(p == 0.5, 0, z))


def _ndtri(f: Any, p: Any) -> Any:
    return f.copysign(_lower_quantile(f, f.minimum(p, 1 - p)), p - 0.5)


def _erfinv(f: Any, y: Any) -> Any:
    x = f.copysign(_lower_quantile(f, (1 - f.abs(y)) / 2) / _ROOT_TWO, y)
    # Near 0, subtracting from 1 has lost digits, which one more step restores.
    return f.where(f.abs(y) < 0.5, x - (f.erf(x) - y) * f.exp(x * x) * (_ROOT_PI / 2), x)


def _bell(f: Any, x: Any) -> Any:
    return f.exp(-(x * x)) * (2 / _ROOT_PI)


erf = elementwise(
    "error_function",
    kernel=lambda xp, x: _ARRAYS.erf(x).astype(x.dtype),
    vjp=lambda g, x: _erf_grad(g, x),
    dtypes=ORDERED.guarding("erf", floating),
    samples=(Sample(_ANY),),
)
_erf_grad = fused_vjp(
    "error_function_grad",
    "upstream x",
    lambda g, x: g * _bell(_TENSORS, x),
    lambda xp, g, x: g * _bell(xp, x),
)
_TENSORS = SimpleNamespace(
    **{op.name: op for op in _COMMON},
    erf=erf,
    erfc=lambda x: 2 * normal_cdf(x * -_ROOT_TWO),
    erfcx=lambda x: erfcx(x),
)
_ARRAYS = SimpleNamespace(
    **{op.name: getattr(np, op.name) for op in _COMMON},
    erf=np.vectorize(math.erf, otypes=[float]),  # NumPy has none
    erfc=array_erfc,
    erfcx=lambda x: _erfcx(_ARRAYS, x),
)


def _with_slope(name: str, value: Formula, vjp: Callable[..., Tensor], draw: Draw) -> Function:
    """A function whose value is worked out off the tape, so that only `vjp` needs anything kept."""

    def function(x: Tensor) -> Tensor:
        return op(x, value(_TENSORS, astype(x.detach(), float64)))

    op = elementwise(
        name,
        "x value",
        kernel=lambda xp, x, value: value,
        vjp={"x": vjp},
        aside="value",
        dtypes=floating,
        samples=(Sample(draw, through=function),),
    )
    return function


def _special(name: str, value: Formula, vjp: Callable[..., Tensor], draw: Draw = _ANY) -> Function:
    """One op on a GPU. Elsewhere the formula's own ops are quicker than that one's reference."""
    in_ops = _with_slope(name, value, vjp, draw)
    fused = elementwise(
        f"fused_{name}",
        kernel=lambda xp, x: value(_ARRAYS, x),
        vjp=vjp,
        dtypes=in_double,
        samples=(Sample(draw),),
    )

    def function(x: Tensor) -> Tensor:
        ORDERED.require(name, x.dtype)
        return (fused if is_real_on_gpu(x) else in_ops)(x)

    return function


def _grad(name: str, operands: str, formula: Formula) -> Callable[..., Tensor]:
    return fused_on_gpu(
        f"{name}_grad",
        f"upstream {operands}",
        partial(formula, _TENSORS),
        lambda xp, *arrays: formula(_ARRAYS, *arrays),
    )


_erfc_grad = _grad("erfc", "x", lambda f, g, x: -g * _bell(f, x))
_erfcx_grad = _grad("erfcx", "x y", lambda f, g, x, y: g * (2 * x * y - 2 / _ROOT_PI))
_log_ndtr_grad = _grad(
    "log_ndtr", "x", lambda f, g, x: g * (_ROOT_TWO / _ROOT_PI) / f.erfcx(x / -_ROOT_TWO)
)
_erfinv_grad = _grad("erfinv", "y", lambda f, g, y: g / _bell(f, y))
_ndtri_grad = _grad("ndtri", "y", lambda f, g, y: g * f.exp(y * y / 2) * (_ROOT_TWO * _ROOT_PI))

_with_slope("erf", lambda f, x: f.erf(x), lambda g, x: _erf_grad(g, x), _ANY)  # in saved programs
erfc = _special("erfc", lambda f, x: f.erfc(x), lambda g, x: _erfc_grad(g, x))
erfcx = _special("erfcx", _erfcx, lambda g, x, out: _erfcx_grad(g, x, out), Draw((5, 3), -1, 3))
log_ndtr = _special("log_ndtr", _log_ndtr, lambda g, x: _log_ndtr_grad(g, x))
erfinv = _special("erfinv", _erfinv, lambda g, out: _erfinv_grad(g, out), Draw((5, 3), -0.9, 0.9))
ndtri = _special("ndtri", _ndtri, lambda g, out: _ndtri_grad(g, out), Draw((5, 3), 0.05, 0.95))
