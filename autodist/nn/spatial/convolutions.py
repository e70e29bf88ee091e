"""Convolutions and their transposes, with PyTorch's parameter shapes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from autodist.core.tensor import Tensor, as_tensor
from autodist.layout.split import Shape
from autodist.nn import functional as F
from autodist.nn.functional.convolution import (
    convolve,
    convolve_transposed,
    padding_pairs,
    transposed_length,
)
from autodist.nn.layers import blank_parameter, redraw
from autodist.nn.module import Module
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.nn.windows import Size, per_dim

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Convolution(Module):
    """The weight and bias of a convolution or of its transpose."""

    _dims: ClassVar[int]
    transposed: ClassVar[bool]
    stride: Shape
    padding: Shape | str
    dilation: Shape
    padding_mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        groups: int,
        bias: bool,
        device: str | None,
        dtype: DTypeLike | None,
    ) -> None:
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: {in_channels} and {out_channels} channels must both divide into {groups} "
                "groups."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dim(name, "kernel_size", kernel_size, self._dims)
        self.stride = per_dim(name, "stride", stride, self._dims)
        self.dilation = per_dim(name, "dilation", dilation, self._dims)
        outer, inner = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        blank = partial(blank_parameter, dtype=dtype, device=device)
        self.weight = blank(outer, inner // groups, *self.kernel_size)
        self.bias = blank(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and bias from PyTorch's default distribution."""
        redraw(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode!r}"
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}, dilation={self.dilation}, groups={self.groups}{mode}"
        )


class _Conv(_Convolution):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        if padding_mode not in _PADDING_MODES:
            modes = ", ".join(map(repr, _PADDING_MODES))
            raise ValueError(f"{name}: padding_mode is {padding_mode!r}; use one of {modes}.")
        self.padding_mode, self.output_padding = padding_mode, (0,) * self._dims
        named = isinstance(padding, str)
        self.padding = str(padding) if named else per_dim(name, "padding", padding, self._dims, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, groups, bias, device, dtype
        )
        self._widths()  # refuses a padding that the stride does not allow

    def _widths(self) -> list[int]:
        """The padding, as `functional.pad` takes it."""
        settings = self.padding, self.kernel_size, self.stride, self.dilation
        pairs = padding_pairs(type(self).__name__, *settings)
        return [width for pair in reversed(pairs) for width in pair]

    def _conv_forward(self, input: TensorLike, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`forward` with other parameters. Subclasses written for PyTorch call it by this name."""
        padding: Size | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._widths(), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return convolve(self._dims, input, weight, bias, *settings)

    def forward(self, input: TensorLike) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    """See `functional.conv1d`."""

    _dims = 1


class Conv2d(_Conv):
    """See `functional.conv2d`."""

    _dims = 2


class Conv3d(_Conv):
    """See `functional.conv3d`."""

    _dims = 3


class _ConvTranspose(_Convolution):
    transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        if padding_mode != "zeros":
            raise ValueError(f'{name}: padding_mode is {padding_mode!r}; it takes only "zeros".')
        self.padding = per_dim(name, "padding", padding, self._dims, 0)
        self.output_padding = per_dim(name, "output_padding", output_padding, self._dims, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, groups, bias, device, dtype
        )

    def _output_padding_for(self, x: Tensor, output_size: Sequence[int]) -> Shape:
        settings = self.kernel_size, self.stride, self.dilation, self.padding
        least = tuple(map(transposed_length, x.shape[-self._dims :], *settings))
        extras = tuple(size - low for size, low in zip(output_size[-self._dims :], least))
        fits = all(0 <= extra < step for extra, step in zip(extras, self.stride))
        if len(output_size) not in (self._dims, x.ndim) or not fits:
            raise ValueError(
                f"{type(self).__name__}: output_size is {tuple(output_size)}; for shape {x.shape} "
                f"its lengths run from {least} to less than a stride more."
            )
        return extras

    def forward(self, input: TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` stands in for `output_padding`, among the sizes that the stride allows."""
        x, extras = as_tensor(input), self.output_padding
        if output_size is not None:
            extras = self._output_padding_for(x, output_size)
        settings = self.stride, self.padding, extras, self.groups, self.dilation
        return convolve_transposed(self._dims, x, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """See `functional.conv_transpose1d`."""

    _dims = 1


class ConvTranspose2d(_ConvTranspose):
    """See `functional.conv_transpose2d`."""

    _dims = 2


class ConvTranspose3d(_ConvTranspose):
    """See `functional.conv_transpose3d`."""

    _dims = 3
