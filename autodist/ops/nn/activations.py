"""Elementwise ops that layers need, each of which saves one tensor."""

from typing import Any

from autodist.backend.base import Array
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.ops.array.elementwise import flat
from autodist.ops.rules import PAIRS, REAL, elementwise, floating
from autodist.plan.signature import Placed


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
    vjp=lambda g, out: _relu_grad(g, out),
    samples=REAL,
)
_relu_grad = elementwise(
    "relu_grad",
    "upstream y",
    kernel=lambda xp, upstream, y: xp.where(y <= 0, 0, upstream),
    vjp={"upstream": lambda g, y: _relu_grad(g, y), "y": flat},
    samples=PAIRS[:1],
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

_piecewise_linear = Op(
    "piecewise_linear",
    "y",
    rule=lambda y: Placed([y], [y]),
    kernel=lambda xp, y: y,
    vjp={"y": lambda g, y: _constant_slope(g, y)},
    exact=True,
    samples=REAL[:1],
)
_constant_slope = Op(
    "constant_slope",
    "upstream y",
    rule=lambda upstream, y: Placed([upstream, y], [upstream]),
    kernel=lambda xp, upstream, y: upstream,
    vjp={"upstream": lambda g: g, "y": flat},
    aside="y",
    exact=True,
)


def piecewise_linear(y: Tensor) -> Tensor:
    """`y`, the result of a function made of linear pieces. Nothing is copied or sent.

    The slope of such a function is a constant, which the tape would not join to its input. This
    joins it, so that the second derivative is zeros and not an error.
    """
    return _piecewise_linear(y) if y.requires_grad else y
