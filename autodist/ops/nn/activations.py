"""Elementwise ops that layers need, each of which saves one tensor."""

from typing import Any

from autodist.backend.base import Array
from autodist.core.op import Draw, Sample
from autodist.ops.array.elementwise import where
from autodist.ops.rules import REAL, elementwise, floating


def _logistic(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _quantile_kernel(xp: Any, p: Array) -> Array:
    """Hastings's approximation, within 0.00045."""
    t = xp.sqrt(-2 * xp.log(xp.minimum(p, 1 - p)))
    top = 2.515517 + t * (0.802853 + t * 0.010328)
    z = t - top / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return xp.where(p < 0.5, -z, z)


relu = elementwise(
    "relu",
    kernel=lambda xp, x: xp.maximum(x, 0),
    vjp=lambda g, out: where(out <= 0, 0, g),
    samples=REAL,
)
sigmoid = elementwise(
    "sigmoid",
    kernel=_logistic,
    vjp=lambda g, out: g * out * (1 - out),
    dtypes=floating,
    samples=REAL,
)
silu = elementwise(
    "silu",
    kernel=lambda xp, x: x * _logistic(xp, x),
    vjp=lambda g, x: g * sigmoid(x) * (1 + x * sigmoid(-x)),
    dtypes=floating,
    samples=REAL,
)
rough_normal_quantile = elementwise(
    "rough_normal_quantile",
    "p",
    kernel=_quantile_kernel,
    dtypes=floating,
    samples=(Sample(Draw((5, 3), 0.01, 0.99)),),
)
