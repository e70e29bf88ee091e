"""Activations. `inplace` is accepted and changes nothing: tensors have value semantics."""

from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.precision import rounded_once
from autodist.ops.nn import activations as fused
from autodist.ops.rules import checked_axis


def relu(input: Any, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return fused.relu(as_tensor(input))


def sigmoid(input: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return fused.sigmoid(as_tensor(input))


def tanh(input: Any) -> Tensor:
    """The hyperbolic tangent."""
    return ops.tanh(as_tensor(input))


def silu(input: Any, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return fused.silu(as_tensor(input))


@rounded_once
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return ops.where(input > 0, input, input * negative_slope)


@rounded_once
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    positive = input > 0
    return ops.where(positive, input, ops.expm1(ops.where(positive, 0, input)) * alpha)


@rounded_once
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The scaled `elu` that keeps mean 0 and variance 1."""
    return elu(input, 1.6732632423543772) * 1.0507009873554805


@rounded_once
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    scaled = input * beta
    return ops.where(scaled > threshold, input, ops.logaddexp(scaled, 0) / beta)


@rounded_once
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return -ops.logaddexp(-input, 0)


@rounded_once
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return input * ops.tanh(ops.logaddexp(input, 0))


@rounded_once
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` held between the bounds. At a bound its gradient is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}; swap them.")
    return ops.where(input <= min_val, min_val, ops.where(input >= max_val, max_val, input))


def relu6(input: Any, inplace: bool = False) -> Tensor:
    """`x` held between 0 and 6."""
    return hardtanh(input, 0.0, 6.0)


@rounded_once
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(input + 3) / 6


@rounded_once
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return input * hardsigmoid(input)


@rounded_once
def glu(input: Tensor, axis: int = -1) -> Tensor:
    """The first half along `axis`, times the sigmoid of the second."""
    if input.shape[checked_axis("glu", axis, input.shape)] % 2:
        raise ValueError(f"glu: axis {axis} of shape {input.shape} is odd; it must be even.")
    values, gates = ops.split(input, 2, axis=axis)
    return values * sigmoid(gates)
