"""Losses of a prediction and its target, element by element. Each saves only those two."""

from typing import Any

from autodist.backend.base import Array
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.ops.array.elementwise import abs, log, sign, squared_error_grad, where
from autodist.ops.array.piecewise import clip
from autodist.ops.nn.activations import sigmoid
from autodist.ops.rules import PAIRS, elementwise, fused_on_gpu, fused_vjp

_ANY, _SHARES = Draw((5, 3)), Draw((5, 3), 0.05, 0.95)
_LEAST_LOG, _TINY = -100, 1e-12

squared_error = elementwise(
    "squared_error",
    "x y",
    kernel=lambda xp, x, y: xp.square(x - y),
    vjp={
        "x": lambda g, x, y: squared_error_grad(g, x, y),
        "y": lambda g, x, y: squared_error_grad(g, y, x),
    },
    samples=PAIRS[:1],
)


def _huber_kernel(xp: Any, x: Array, y: Array, delta: float) -> Array:
    size = xp.abs(x - y)
    return xp.where(size < delta, 0.5 * (size * size), delta * (size - delta / 2))


def _huber_slope(g: Tensor, x: Tensor, y: Tensor, delta: float) -> Tensor:
    error = x - y
    return g * where(abs(error) < delta, error, sign(error) * delta)


huber = elementwise(
    "huber",
    "x y delta",
    kernel=_huber_kernel,
    vjp={
        "x": lambda g, x, y, delta: _huber_grad(g, x, y, delta),
        "y": lambda g, x, y, delta: _huber_grad(g, y, x, delta),
    },
    samples=(Sample(_ANY, _ANY, 1.3),),
)
_huber_grad = fused_vjp(
    "huber_grad",
    "upstream x y delta",
    _huber_slope,
    lambda xp, g, x, y, delta: g * xp.minimum(xp.maximum(x - y, -delta), delta),
    (Sample(_ANY, _ANY, _ANY, 1.3),),
)

logit_loss = elementwise(
    "logit_loss",
    "x y",
    kernel=lambda xp, x, y: y * xp.logaddexp(-x, 0) + (1 - y) * xp.logaddexp(x, 0),
    vjp={
        "x": lambda g, x, y: _logit_loss_grad(g, x, y),
        "y": lambda g, x: _logit_target_grad(g, x),
    },
    samples=(Sample(_ANY, _SHARES),),
)
"""The cross-entropy of `sigmoid(x)` and `y`."""
_logit_target_grad = fused_on_gpu("logit_target_grad", "upstream x", lambda g, x: -g * x)
_logit_loss_grad = fused_vjp(
    "logit_loss_grad",
    "upstream x y",
    lambda g, x, y: g * ((1 - y) * sigmoid(x) - y * sigmoid(-x)),
    lambda xp, g, x, y: g * ((1 - y) / (1 + xp.exp(-x)) - y / (1 + xp.exp(x))),
    (Sample(_ANY, _ANY, _SHARES),),
)


def _probability_kernel(xp: Any, p: Array, y: Array) -> Array:
    return (y - 1) * xp.maximum(xp.log(1 - p), _LEAST_LOG) - y * xp.maximum(xp.log(p), _LEAST_LOG)


def _floored_log(x: Tensor) -> Tensor:
    """As in PyTorch its slope stops at 1e12, and so is neither infinite nor 0."""
    tiny, fixed = x < _TINY, x.detach()
    floored = clip(log(fixed), _LEAST_LOG) + (x - fixed) / _TINY
    return where(tiny, floored, log(where(tiny, 1, x)))


probability_loss = elementwise(
    "probability_loss",
    "p y",
    kernel=_probability_kernel,
    vjp={
        "p": lambda g, p, y: _probability_loss_grad(g, p, y),
        "y": lambda g, p: _probability_target_grad(g, p),
    },
    samples=(Sample(_SHARES, _SHARES),),
)
"""The cross-entropy of `p` and `y`, with logarithms that stop at -100."""
_probability_target_grad = fused_on_gpu(
    "probability_target_grad",
    "upstream p",
    lambda g, p: g * (_floored_log(1 - p) - _floored_log(p)),
    lambda xp, g, p: g * (_probability_kernel(xp, p, 1) - _probability_kernel(xp, p, 0)),
    (0.05, 0.95),
)
_probability_loss_grad = fused_vjp(
    "probability_loss_grad",
    "upstream p y",
    lambda g, p, y: g * ((1 - y) / clip(1 - p, _TINY) - y / clip(p, _TINY)),
    lambda xp, g, p, y: g * ((1 - y) / xp.maximum(1 - p, _TINY) - y / xp.maximum(p, _TINY)),
    (Sample(_ANY, _SHARES, _SHARES),),
)
