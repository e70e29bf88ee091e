"""Activations. `inplace=True` leaves the input alone; `relu_` and its kin write to it."""

import math

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.nn.functional.precision import rounded_once, widened
from autodist.ops.array.creation import place_of
from autodist.ops.array.elementwise import rounded_for
from autodist.ops.array.views import write
from autodist.ops.distributed.placing import reduced
from autodist.ops.hints import TensorLike
from autodist.ops.nn import activations as fused
from autodist.ops.nn.activations import piecewise_linear
from autodist.ops.rules import floating


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return fused.relu(as_tensor(input))


def sigmoid(input: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return fused.sigmoid(as_tensor(input))


def tanh(input: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return ops.tanh(as_tensor(input))


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return fused.silu(as_tensor(input))


def _leaky(x: Tensor, slope: Tensor | float) -> Tensor:
    if isinstance(slope, Tensor):  # which may be wider
        return ops.astype(fused.leaky_relu(x, slope), floating(x.dtype)[0], copy=False)
    return (fused.rising_leaky_relu if slope >= 0 else fused.leaky_relu)(x, slope)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _leaky(as_tensor(input), negative_slope)


def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with a learnt slope: one for all, or one for each channel along dim 1."""
    x, slopes = as_tensor(input), widened(weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.size not in (1, channels):
        raise ValueError(
            f"prelu: the input has shape {x.shape} and the weight {slopes.shape}; give one slope, "
            f"or a vector with one for each of the {channels} channels."
        )
    shape = () if slopes.size == 1 else (channels, *[1] * (x.ndim - 2))
    return _leaky(x, ops.reshape(slopes, shape))


def rrelu(
    input: TensorLike,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with slopes drawn between the bounds, or with their mean if not `training`."""
    if lower > upper:
        raise ValueError(f"rrelu: lower {lower} exceeds upper {upper}; swap them.")
    if not training:
        return leaky_relu(input, (lower + upper) / 2)
    x = as_tensor(input)
    draws = ops.rand(x.shape, dtypes.accumulator(floating(x.dtype)[0]), **place_of(x, {}))
    return _leaky(x, draws * (upper - lower) + lower)


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return fused.elu(as_tensor(input), alpha, 1.0, 1.0)


def celu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise ValueError("celu: alpha is 0, and the input is divided by it; give another.")
    return fused.elu(as_tensor(input), alpha, 1 / alpha, 1.0)


SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def selu(input: TensorLike, inplace: bool = False) -> Tensor:
    """The scaled `elu` that keeps mean 0 and variance 1."""
    return fused.elu(as_tensor(input), SELU_ALPHA, 1.0, SELU_SCALE)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    return fused.softplus(as_tensor(input), beta, threshold)


@rounded_once
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return input / (ops.abs(input) + 1)


def logsigmoid(input: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return fused.softplus(as_tensor(input), -1.0, math.inf)


def mish(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return fused.mish(as_tensor(input))


def _for_dtype(x: Tensor, *numbers: float) -> list[float]:
    """The numbers truncated if `x` holds integers, so that it keeps its dtype."""
    if not dtypes.is_integer(x.dtype):
        return [float(each) for each in numbers]
    limits = np.iinfo(x.dtype)
    return [int(min(max(each, limits.min), limits.max)) for each in numbers]


def hardtanh(
    input: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` held between the bounds. At a bound its gradient is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}; swap them.")
    x = reduced(as_tensor(input))
    low, high = _for_dtype(x, min_val, max_val)
    if not dtypes.is_inexact(x.dtype):
        return ops.clip(x, low, high)
    return fused.hardtanh(x, low, high)


def relu6(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x` held between 0 and 6."""
    return hardtanh(input, 0.0, 6.0)


def hardsigmoid(input: TensorLike, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return fused.hardsigmoid(as_tensor(input))


def hardswish(input: TensorLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return fused.hardswish(as_tensor(input))


def threshold(input: TensorLike, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` where it exceeds `threshold`, and `value` elsewhere."""
    x = reduced(as_tensor(input))
    (value,) = _for_dtype(x, value)
    return piecewise_linear(fused.threshold(x, x.detach(), threshold, value))


def hardshrink(input: TensorLike, lambd: float = 0.5) -> Tensor:
    """0 where `abs(x)` is at most `lambd`, and `x` elsewhere."""
    x = reduced(as_tensor(input))
    width = rounded_for(lambd if isinstance(lambd, Tensor) else float(lambd), x)  # as PyTorch does
    return piecewise_linear(fused.outside(x, x.detach(), width))


def softshrink(input: TensorLike, lambd: float = 0.5) -> Tensor:
    """`x` moved towards 0 by `lambd`, and 0 where it is no farther than that."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd is {lambd}; give 0 or more.")
    return fused.softshrink(as_tensor(input), float(lambd))


@rounded_once
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return input - ops.tanh(input)


def relu_(input: Tensor) -> Tensor:
    """`relu`, written into the input."""
    return write(input, relu)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu`, written into the input."""
    return write(input, lambda x: leaky_relu(x, negative_slope))


def rrelu_(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    """`rrelu`, written into the input."""
    return write(input, lambda x: rrelu(x, lower, upper, training))


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu`, written into the input."""
    return write(input, lambda x: elu(x, alpha))


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`celu`, written into the input."""
    return write(input, lambda x: celu(x, alpha))


def selu_(input: Tensor) -> Tensor:
    """`selu`, written into the input."""
    return write(input, selu)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh`, written into the input."""
    return write(input, lambda x: hardtanh(x, min_val, max_val))


_threshold = threshold


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """`threshold`, written into the input."""
    return write(input, lambda x: _threshold(x, threshold, value))
