"""Softmax and log-softmax, with their fused backward ops. The axis is needed whole."""

import math
from typing import Any

from autodist.backend.base import Array
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.ops.array.elementwise import exp
from autodist.ops.hints import TensorLike
from autodist.ops.rules import along_axis, checked_axis, floating

_ONE = (Sample(Draw((5, 3, 2)), axis=0), Sample(Draw((3, 7)), axis=1))
_TWO = (Sample(Draw((5, 3)), Draw((5, 3)), axis=0), Sample(Draw((3, 7)), Draw((3, 7)), axis=1))


def row_max(xp: Any, x: Array, axis: int) -> Array:
    """The maximum along `axis`, kept at length 1, and -inf where there is nothing."""
    if x.shape[axis]:
        return x.max(axis, keepdims=True)
    return x.sum(axis, keepdims=True) - math.inf


def _softmax_kernel(xp: Any, x: Array, axis: int) -> Array:
    weights = xp.exp(x - row_max(xp, x, axis))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax_kernel(xp: Any, x: Array, axis: int) -> Array:
    shifted = x - row_max(xp, x, axis)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


_softmax = Op(
    "softmax",
    "x",
    rule=along_axis,
    kernel=_softmax_kernel,
    vjp={"x": lambda g, out, axis: _softmax_grad(out, g, axis=axis)},
    dtypes=floating,
    samples=_ONE,
)
_softmax_grad = Op(
    "softmax_grad",
    "y upstream",
    rule=along_axis,
    kernel=lambda xp, y, upstream, axis: y * (upstream - (upstream * y).sum(axis, keepdims=True)),
    vjp={
        "y": lambda g, y, upstream, axis: (
            g * (upstream - (upstream * y).sum(axis, keepdims=True))
            - upstream * (g * y).sum(axis, keepdims=True)
        ),
        "upstream": lambda g, y, axis: _softmax_grad(y, g, axis=axis),
    },
    dtypes=floating,
    samples=_TWO,
)
_log_softmax = Op(
    "log_softmax",
    "x",
    rule=along_axis,
    kernel=_log_softmax_kernel,
    vjp={"x": lambda g, out, axis: _log_softmax_grad(out, g, axis=axis)},
    dtypes=floating,
    samples=_ONE,
)
_log_softmax_grad = Op(
    "log_softmax_grad",
    "y upstream",
    rule=along_axis,
    kernel=lambda xp, y, upstream, axis: upstream - xp.exp(y) * upstream.sum(axis, keepdims=True),
    expansion=lambda y, upstream, axis: upstream - exp(y) * upstream.sum(axis, keepdims=True),
    dtypes=floating,
    samples=_TWO,
)


def softmax(x: TensorLike, /, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = as_tensor(x)
    return _softmax(x, axis=checked_axis("softmax", axis, x.shape))


def log_softmax(x: TensorLike, /, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, computed without overflow."""
    x = as_tensor(x)
    return _log_softmax(x, axis=checked_axis("log_softmax", axis, x.shape))


def softmax_grad(out: TensorLike, out_grad: TensorLike, axis: int = -1) -> Tensor:
    """The gradient of softmax's input, from its output and that output's gradient."""
    out, out_grad = as_tensor(out), as_tensor(out_grad)
    if out.shape != out_grad.shape:
        raise ValueError(f"softmax_grad: shapes {out.shape} and {out_grad.shape} must be equal.")
    return _softmax_grad(out, out_grad, axis=checked_axis("softmax_grad", axis, out.shape))
