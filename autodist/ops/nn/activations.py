"""Elementwise ops that layers need, each of which saves one tensor."""

from collections.abc import Callable
from typing import Any

from autodist.backend.base import Array
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.ops.array.elementwise import exp, flat, tanh, where
from autodist.ops.array.transcendental import logaddexp
from autodist.ops.rules import ORDERED, PAIRS, REAL, elementwise, floating, fused_on_gpu, fused_vjp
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
    vjp=lambda g, out: _sigmoid_grad(g, out),
    complex_vjp="holomorphic",
    dtypes=floating,
    samples=REAL,
)
_sigmoid_grad = fused_vjp("sigmoid_grad", "upstream y", lambda g, y: g * y * (1 - y))
silu = elementwise(
    "silu",
    kernel=lambda xp, x: x * _logistic(xp, x),
    vjp=lambda g, x: _silu_grad(g, x),
    dtypes=floating,
    samples=REAL,
)
_silu_grad = fused_vjp(
    "silu_grad",
    "upstream x",
    lambda g, x: g * sigmoid(x) * (1 + x * sigmoid(-x)),
    lambda xp, g, x: g * _logistic(xp, x) * (1 + x * _logistic(xp, -x)),
    PAIRS[:1],
)

_WIDE = Draw((5, 3), -5, 5)


def _activation(
    name: str, operands: str, kernel: Callable[..., Array], *settings: float, **vjp: Any
) -> Op:
    """A function of `x` and of some numbers, for which `settings` are a sample."""
    samples = (Sample(_WIDE, *settings),)
    return elementwise(
        name, operands, kernel=kernel, vjp=vjp, takes=ORDERED, dtypes=floating, samples=samples
    )


def _samples(*settings: Any) -> tuple[Sample]:
    """For the VJP of an activation."""
    return (Sample(Draw((5, 3)), _WIDE, *settings),)


def _leaky_kernel(xp: Any, x: Array, slope: Array) -> Array:
    return xp.where(x > 0, x, x * slope)


leaky_relu = elementwise(
    "leaky_relu",
    "x slope",
    kernel=_leaky_kernel,
    vjp={
        "x": lambda g, x, slope: _leaky_relu_grad(g, x, slope),
        "slope": lambda g, x: _slope_grad(g, x, x),
    },
    takes=ORDERED,
    dtypes=floating,
    samples=PAIRS[:3],
)
_slope_grad = fused_on_gpu(
    "slope_grad",
    "upstream x scaled",
    lambda g, x, scaled: where(x > 0, 0, g * scaled),
    lambda xp, g, x, scaled: xp.where(x > 0, 0, g * scaled),
    (-2, 2),
)
# With a fixed slope that is not negative, the result has the sign of `x`. So the tape keeps only
# the result, as the next layer does anyway.
rising_leaky_relu = elementwise(
    "rising_leaky_relu",
    "x slope",
    kernel=_leaky_kernel,
    vjp={"x": lambda g, out, slope: _leaky_relu_grad(g, out, slope)},
    takes=ORDERED,
    dtypes=floating,
    samples=(Sample(_WIDE, 0.2),),
)
_leaky_relu_grad = elementwise(
    "leaky_relu_grad",
    "upstream x slope",
    kernel=lambda xp, upstream, x, slope: xp.where(x > 0, upstream, upstream * slope),
    vjp={
        "upstream": lambda g, x, slope: _leaky_relu_grad(g, x, slope),
        "x": flat,
        "slope": lambda g, upstream, x: _slope_grad(g, x, upstream),
    },
    samples=_samples(Draw((3,))),
)


def _elu_kernel(xp: Any, x: Array, alpha: float, rate: float, scale: float) -> Array:
    return xp.where(x > 0, x, xp.expm1(x * rate) * alpha) * scale


def _elu_slope(g: Tensor, x: Tensor, alpha: float, rate: float, scale: float) -> Tensor:
    """The exponential never sees a large `x`, whose overflow times 0 would be NaN."""
    positive = x > 0
    return g * scale * where(positive, 1, exp(where(positive, 0, x) * rate) * (alpha * rate))


elu = _activation(
    "elu",
    "x alpha rate scale",
    _elu_kernel,
    *(1.5, 0.7, 1.1),
    x=lambda g, x, alpha, rate, scale: _elu_grad(g, x, alpha, rate, scale),
)
_elu_grad = fused_vjp(
    "elu_grad",
    "upstream x alpha rate scale",
    _elu_slope,
    lambda xp, g, x, alpha, rate, scale: (
        g * scale * xp.where(x > 0, 1, xp.exp(x * rate) * (alpha * rate))
    ),
    _samples(1.5, 0.7, 1.1),
)


def _softplus_kernel(xp: Any, x: Array, beta: float, threshold: float) -> Array:
    return xp.where(x * beta > threshold, x, xp.logaddexp(x * beta, 0) / beta)


softplus = _activation(
    "softplus",
    "x beta threshold",
    _softplus_kernel,
    *(1.5, 4.0),
    x=lambda g, x, beta, threshold: _softplus_grad(g, x, beta, threshold),
)
_softplus_grad = fused_vjp(
    "softplus_grad",
    "upstream x beta threshold",
    lambda g, x, beta, threshold: where(x * beta > threshold, g, g * sigmoid(x * beta)),
    lambda xp, g, x, beta, threshold: xp.where(
        x * beta > threshold, g, g * _logistic(xp, x * beta)
    ),
    _samples(1.5, 4.0),
)


def _mish_slope(x: Any, gate: Any, logistic: Any) -> Any:
    return gate + x * logistic * (1 - gate * gate)


mish = _activation(
    "mish",
    "x",
    lambda xp, x: x * xp.tanh(xp.logaddexp(x, 0)),
    x=lambda g, x: _mish_grad(g, x),
)
_mish_grad = fused_vjp(
    "mish_grad",
    "upstream x",
    lambda g, x: g * _mish_slope(x, tanh(logaddexp(x, 0)), sigmoid(x)),
    lambda xp, g, x: g * _mish_slope(x, xp.tanh(xp.logaddexp(x, 0)), _logistic(xp, x)),
    _samples(),
)


def _held(xp: Any, x: Array, low: float, high: float) -> Array:
    return xp.where(x <= low, low, xp.where(x >= high, high, x))


def _between(xp: Any, upstream: Array, x: Array, low: float, high: float) -> Array:
    """Unlike in `clip`, at a bound the gradient is 0."""
    return xp.where((x <= low) | (x >= high), 0, upstream)


hardtanh = _activation(
    "hardtanh",
    "x low high",
    _held,
    *(-1.0, 2.0),
    x=lambda g, x, low, high: _hardtanh_grad(g, x, low, high),
)
_hardtanh_grad = elementwise(
    "hardtanh_grad",
    "upstream x low high",
    kernel=_between,
    vjp={"upstream": lambda g, x, low, high: _hardtanh_grad(g, x, low, high), "x": flat},
    samples=_samples(-1.0, 2.0),
)
threshold = elementwise(
    "threshold",
    "values x limit other",
    kernel=lambda xp, values, x, limit, other: xp.where(x <= limit, other, values),
    vjp={"values": lambda g, x, limit: threshold(g, x, limit, 0), "x": flat},
    aside="x limit",
    takes=ORDERED,
    samples=_samples(0.5, -3.0),
)
outside = elementwise(
    "outside",
    "values x width",
    kernel=lambda xp, values, x, width: xp.where(xp.abs(x) <= width, 0, values),
    vjp={"values": lambda g, x, width: outside(g, x, width), "x": flat},
    complex_vjp="same",
    aside="x width",
    samples=_samples(2.0),
)
softshrink = _activation(
    "softshrink",
    "x width",
    lambda xp, x, width: xp.where(xp.abs(x) <= width, 0, x - xp.copysign(width, x)),
    2.0,
    x=lambda g, x, width: outside(g, x, width),
)
hardsigmoid = _activation(
    "hardsigmoid",
    "x",
    lambda xp, x: _held(xp, x + 3, 0.0, 6.0) / 6,
    x=lambda g, x: _hardsigmoid_grad(g, x),
)
_hardsigmoid_grad = elementwise(
    "hardsigmoid_grad",
    "upstream x",
    kernel=lambda xp, upstream, x: _between(xp, upstream / 6, x, -3.0, 3.0),
    vjp={"upstream": lambda g, x: _hardsigmoid_grad(g, x), "x": flat},
    samples=_samples(),
)
hardswish = _activation(
    "hardswish",
    "x",
    lambda xp, x: x * (_held(xp, x + 3, 0.0, 6.0) / 6),
    x=lambda g, x: _hardswish_grad(g, x),
)
_hardswish_grad = fused_vjp(
    "hardswish_grad",
    "upstream x",
    lambda g, x: g * where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5)),
    lambda xp, g, x: g * xp.where(x <= -3, 0, xp.where(x >= 3, 1, x / 3 + 0.5)),
    _samples(),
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
    complex_vjp="same",
    exact=True,
    samples=REAL[:1],
)
_constant_slope = Op(
    "constant_slope",
    "upstream y",
    rule=lambda upstream, y: Placed([upstream, y], [upstream]),
    kernel=lambda xp, upstream, y: upstream,
    vjp={"upstream": lambda g: g, "y": flat},
    complex_vjp="same",
    aside="y",
    exact=True,
)


def piecewise_linear(y: Tensor) -> Tensor:
    """`y`, the result of a function made of linear pieces. Nothing is copied or sent.

    The slope of such a function is a constant, which the tape would not join to its input. This
    joins it, so that the second derivative is zeros and not an error.
    """
    return _piecewise_linear(y) if y.requires_grad else y
