"""The layers of a convolutional network that hold state. They follow PyTorch."""

import math
from functools import partial
from typing import Any, ClassVar

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional
from autodist.nn.layers import drawn_parameter
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.ops.distributed.placing import overwrite
from autodist.ops.nn.windows import per_dim
from autodist.transforms.recompute import replaying


class _Convolution(Module):
    _dims: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: {in_channels} and {out_channels} channels must both divide into {groups} "
                "groups."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dim(name, "kernel_size", kernel_size, self._dims)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        inner = (in_channels // groups, *self.kernel_size)
        drawn = partial(drawn_parameter, fan_in=math.prod(inner), dtype=dtype, device=device)
        self.weight = drawn(out_channels, *inner)
        self.bias = drawn(out_channels) if bias else None

    def forward(self, input: Any) -> Tensor:
        convolve = functional.conv1d if self._dims == 1 else functional.conv2d
        settings = self.stride, self.padding, self.dilation, self.groups
        return convolve(input, self.weight, self.bias, *settings)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}, dilation={self.dilation}, groups={self.groups}"
        )


class Conv1d(_Convolution):
    """See `functional.conv1d`."""

    _dims = 1


class Conv2d(_Convolution):
    """See `functional.conv2d`."""

    _dims = 2


class _BatchNorm(Module):
    _ndims: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = Parameter(ops.ones(num_features, dtype, device=device)) if affine else None
        self.bias = Parameter(ops.zeros(num_features, dtype, device=device)) if affine else None
        for name, value in (
            ("running_mean", ops.zeros(num_features, dtype, device=device)),
            ("running_var", ops.ones(num_features, dtype, device=device)),
            ("num_batches_tracked", ops.zeros((), int, device=device)),
        ):
            self.register_buffer(name, value if track_running_stats else None)

    def forward(self, input: Any) -> Tensor:
        x, seen = as_tensor(input), self.num_batches_tracked
        if x.ndim not in self._ndims:
            raise ValueError(
                f"{type(self).__name__}: the input has shape {x.shape}; expected "
                f"{' or '.join(map(str, self._ndims))} dims, the channels second."
            )
        momentum: Any = self.momentum
        if momentum is None and seen is not None:
            momentum = 1 / ops.astype(seen + 1, "float64")
        state = self.running_mean, self.running_var, self.weight, self.bias
        y = functional.batch_norm(x, *state, self.training or seen is None, momentum, self.eps)
        if self.training and seen is not None and not replaying():
            overwrite(seen, seen + 1)
        return y

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """`functional.batch_norm` on (batch, channels) or (batch, channels, length).

    With `momentum=None` the running statistics are plain averages over the batches.
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`functional.batch_norm` on (batch, channels, height, width)."""

    _ndims = (4,)


class GroupNorm(Module):
    """See `functional.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups."
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Parameter(ops.ones(num_channels, dtype, device=device)) if affine else None
        self.bias = Parameter(ops.zeros(num_channels, dtype, device=device)) if affine else None

    def forward(self, input: Any) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"
