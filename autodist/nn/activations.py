"""The activations as layers. `inplace` is accepted and leaves the input alone."""

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional as F
from autodist.nn import init
from autodist.nn.configured import Configured
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.spellings.options import device_name

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class _Pointwise(Configured):
    """An activation with no setting but `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_Pointwise):
    """See `functional.relu`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.relu(input)


class ReLU6(_Pointwise):
    """See `functional.relu6`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.relu6(input)


class SELU(_Pointwise):
    """See `functional.selu`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.selu(input)


class SiLU(_Pointwise):
    """See `functional.silu`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.silu(input)


class Mish(_Pointwise):
    """See `functional.mish`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.mish(input)


class Hardsigmoid(_Pointwise):
    """See `functional.hardsigmoid`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardsigmoid(input)


class Hardswish(_Pointwise):
    """See `functional.hardswish`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardswish(input)


class Sigmoid(Module):
    """See `functional.sigmoid`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.sigmoid(input)


class LogSigmoid(Module):
    """See `functional.logsigmoid`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.logsigmoid(input)


class Tanh(Module):
    """See `functional.tanh`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.tanh(input)


class Softsign(Module):
    """See `functional.softsign`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.softsign(input)


class Tanhshrink(Module):
    """See `functional.tanhshrink`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.tanhshrink(input)


class LeakyReLU(Configured):
    """See `functional.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.leaky_relu(input, self.negative_slope)


class RReLU(Configured):
    """See `functional.rrelu`."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training)


class ELU(Configured):
    """See `functional.elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.elu(input, self.alpha)


class CELU(Configured):
    """See `functional.celu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.celu(input, self.alpha)


class Hardtanh(Configured):
    """See `functional.hardtanh`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val)


class Threshold(Configured):
    """See `functional.threshold`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return F.threshold(input, self.threshold, self.value)


class Softplus(Configured):
    """See `functional.softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: TensorLike) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Hardshrink(Configured):
    """See `functional.hardshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(Configured):
    """See `functional.softshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: TensorLike) -> Tensor:
        return F.softshrink(input, self.lambd)


class PReLU(Configured):
    """`functional.prelu`, with `num_parameters` slopes that start at `init`."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(
            ops.full(num_parameters, float(init), dtype, device=device_name(device))
        )

    def reset_parameters(self) -> None:
        """Sets every slope to `init`."""
        init.constant_(self.weight, self.init)

    def forward(self, input: TensorLike) -> Tensor:
        return F.prelu(input, self.weight)


class _AlongDim(Configured):
    """An activation along `dim`, by default the last. `axis` is another name for it."""

    def __init__(self, axis: int | None = None, *, dim: int | None = None) -> None:
        self.axis = dim_or_axis(type(self).__name__, dim, axis, -1)

    @property
    def dim(self) -> int:
        return self.axis

    @dim.setter
    def dim(self, value: int) -> None:
        self.axis = value


class GELU(Configured):
    """See `functional.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: TensorLike) -> Tensor:
        return F.gelu(input, self.approximate)


class GLU(_AlongDim):
    """See `functional.glu`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.glu(input, self.axis)


class Softmax(_AlongDim):
    """See `functional.softmax`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.softmax(input, self.axis)


class LogSoftmax(_AlongDim):
    """See `functional.log_softmax`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.log_softmax(input, self.axis)


class Softmin(_AlongDim):
    """See `functional.softmin`."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.softmin(input, self.axis)


class Softmax2d(Module):
    """The softmax over the channels of (batch, channels, height, width), batch optional."""

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        if x.ndim not in (3, 4):
            raise ValueError(
                f"Softmax2d: got shape {x.shape}; expected (batch, channels, height, width)."
            )
        return F.softmax(x, -3)
