"""GELU, exact and in its tanh form, with a fused backward op."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodist.backend.base import Array
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.ops.array import elementwise as functions
from autodist.ops.hints import TensorLike
from autodist.ops.rules import REAL, elementwise, floating, fused_on_gpu

_DENSITY = 1 / math.sqrt(2 * math.pi)
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
array_erfc = np.vectorize(math.erfc, otypes=[float])  # NumPy has none; each back end fuses it


def _normal_cdf_kernel(xp: Any, x: Array) -> Array:
    return (array_erfc(x * -math.sqrt(0.5)) / 2).astype(x.dtype)


normal_cdf = elementwise(
    "normal_cdf",
    kernel=_normal_cdf_kernel,
    vjp=lambda g, x: _normal_cdf_grad(g, x),
    dtypes=floating,
    samples=REAL,
)
_normal_cdf_grad = fused_on_gpu(
    "normal_cdf_grad",
    "upstream x",
    lambda g, x: g * (_DENSITY * functions.exp(x * x * -0.5)),
    lambda xp, g, x: g * (_DENSITY * xp.exp(x * x * -0.5)),
)


def _gelu_kernel(xp: Any, x: Array, tanh: bool) -> Array:
    if tanh:
        return x * (0.5 + 0.5 * xp.tanh(_SLOPE * (x + _CUBIC * x * x * x)))
    return x * _normal_cdf_kernel(xp, x)


def _slope(xp: Any, cdf: Callable[[Any], Any], x: Any, tanh: bool) -> Any:
    """GELU's derivative, for arrays and tensors alike."""
    if tanh:
        t = xp.tanh(_SLOPE * (x + _CUBIC * x * x * x))
        return 0.5 + 0.5 * t + 0.5 * x * (1 - t * t) * _SLOPE * (1 + 3 * _CUBIC * x * x)
    return cdf(x) + x * _DENSITY * xp.exp(x * x * -0.5)


_gelu = elementwise(
    "gelu",
    kernel=_gelu_kernel,
    vjp=lambda g, x, tanh: _gelu_grad(g, x, tanh=tanh),
    dtypes=floating,
    samples=[Sample(Draw((5, 3), -5, 5), tanh=tanh) for tanh in (False, True)],
)
_gelu_grad = elementwise(
    "gelu_grad",
    "upstream x",
    kernel=lambda xp, upstream, x, tanh: (
        upstream * _slope(xp, lambda x: _normal_cdf_kernel(xp, x), x, tanh)
    ),
    expansion=lambda upstream, x, tanh: upstream * _slope(functions, normal_cdf, x, tanh),
    dtypes=floating,
    samples=[Sample(Draw((5, 3)), Draw((5, 3), -5, 5), tanh=tanh) for tanh in (False, True)],
)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`; "tanh" picks GPT-2's approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: approximate is {approximate!r}; use "none" or "tanh".')
    return _gelu(input, tanh=approximate == "tanh")
