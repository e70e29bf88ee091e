"""Linear layers and the norms over a row. Shapes and initial values follow PyTorch."""

from functools import partial
from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.nn import functional, init
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.ops.hints import DTypeLike, ShapeLike, TensorLike
from autodist.ops.rules import checked_shape
from autodist.spellings.options import device_name


def blank_parameter(*shape: int, dtype: DTypeLike | None, device: str | None) -> Parameter:
    """A parameter of zeros."""
    return Parameter(ops.zeros(shape, dtype, device=device_name(device)))


def drawn_parameter(*shape: int, fan_in: int, dtype: Any, device: str | None) -> Parameter:
    """A weight or bias with PyTorch's default values."""
    parameter = blank_parameter(*shape, dtype=dtype, device=device)
    redraw(fan_in, parameter)
    return parameter


def redraw(fan_in: int, *parameters: Tensor | None) -> None:
    """Gives weights and biases PyTorch's default values."""
    bound = fan_in**-0.5 if fan_in else 0.0
    for each in parameters:
        if each is not None:
            init.uniform_(each, -bound, bound)


class Linear(Module):
    """`input @ weight.T + bias`, with `weight` of shape (out_features, in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        drawn = partial(drawn_parameter, fan_in=in_features, dtype=dtype, device=device)
        self.weight = drawn(out_features, in_features)
        self.bias = drawn(out_features) if bias else None

    def reset_parameters(self) -> None:
        """Draws the parameters again."""
        redraw(self.in_features, self.weight, self.bias)

    def forward(self, input: TensorLike) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Bilinear(Module):
    """See `functional.bilinear`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        drawn = partial(drawn_parameter, fan_in=in1_features, dtype=dtype, device=device)
        self.weight = drawn(out_features, in1_features, in2_features)
        self.bias = drawn(out_features) if bias else None

    def reset_parameters(self) -> None:
        """Draws the parameters again."""
        redraw(self.in1_features, self.weight, self.bias)

    def forward(self, input1: TensorLike, input2: TensorLike) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in1_features}, {self.in2_features}, {self.out_features}"


class Affine(Module):
    """A norm that may scale by a `weight`, and then shift by a `bias`."""

    def _make_affine(
        self,
        shape: ShapeLike,
        affine: bool,
        bias: bool,
        device: str | None,
        dtype: DTypeLike | None,
    ) -> None:
        device, shifts = device_name(device), affine and bias
        self.weight = Parameter(ops.ones(shape, dtype, device=device)) if affine else None
        self.bias = Parameter(ops.zeros(shape, dtype, device=device)) if shifts else None

    def reset_parameters(self) -> None:
        """Sets the weight to 1 and the bias to 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(Affine):
    """See `functional.layer_norm`."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = self.normalized_shape = checked_shape("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._make_affine(shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """See `functional.rms_norm`."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = self.normalized_shape = checked_shape("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine, device = eps, elementwise_affine, device_name(device)
        self.weight = (
            Parameter(ops.ones(shape, dtype, device=device)) if elementwise_affine else None
        )

    def reset_parameters(self) -> None:
        """Sets the weight to 1."""
        if self.weight is not None:
            init.ones_(self.weight)

    def forward(self, input: TensorLike) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input
