"""Layers that resize or rearrange their input."""

import math
from collections.abc import Sequence

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional as F
from autodist.nn.configured import Configured
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.functional.interpolation import Scale
from autodist.ops.hints import TensorLike
from autodist.ops.nn.windows import Size
from autodist.ops.rules import checked_axis, checked_shape


class Upsample(Configured):
    """See `functional.interpolate`."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: Scale | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: TensorLike) -> Tensor:
        return F.interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
        )


class UpsamplingNearest2d(Upsample):
    """`Upsample` with mode "nearest"."""

    def __init__(self, size: Size | None = None, scale_factor: Scale | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` with mode "bilinear" and `align_corners`."""

    def __init__(self, size: Size | None = None, scale_factor: Scale | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class Unfold(Configured):
    """See `functional.unfold`."""

    def __init__(
        self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        self.kernel_size, self.dilation, self.padding = kernel_size, dilation, padding
        self.stride = stride

    def forward(self, input: TensorLike) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Configured):
    """See `functional.fold`."""

    def __init__(
        self,
        output_size: Size,
        kernel_size: Size,
        dilation: Size = 1,
        padding: Size = 0,
        stride: Size = 1,
    ) -> None:
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: TensorLike) -> Tensor:
        return F.fold(
            input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        )


class PixelShuffle(Configured):
    """See `functional.pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: TensorLike) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Configured):
    """See `functional.pixel_unshuffle`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: TensorLike) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Configured):
    """See `functional.channel_shuffle`."""

    def __init__(self, groups: int) -> None:
        self.groups = groups

    def forward(self, input: TensorLike) -> Tensor:
        return F.channel_shuffle(input, self.groups)


class Flatten(Configured):
    """Merges the dims from `start_dim` to `end_dim`, by default all but the first, into one.

    `start_axis` and `end_axis` are other names for them.
    """

    def __init__(
        self,
        start_axis: int | None = None,
        end_axis: int | None = None,
        *,
        start_dim: int | None = None,
        end_dim: int | None = None,
    ) -> None:
        self.start_axis = dim_or_axis("Flatten", start_dim, start_axis, 1)
        self.end_axis = dim_or_axis("Flatten", end_dim, end_axis, -1)

    @property
    def start_dim(self) -> int:
        return self.start_axis

    @start_dim.setter
    def start_dim(self, value: int) -> None:
        self.start_axis = value

    @property
    def end_dim(self) -> int:
        return self.end_axis

    @end_dim.setter
    def end_dim(self, value: int) -> None:
        self.end_axis = value

    def forward(self, input: TensorLike) -> Tensor:
        shape = as_tensor(input).shape or (1,)
        start, end = (checked_axis("Flatten", a, shape) for a in (self.start_axis, self.end_axis))
        if start > end:
            raise ValueError(f"Flatten: for shape {shape}, axis {start} comes after axis {end}.")
        merged = math.prod(shape[start : end + 1])
        return ops.reshape(input, (*shape[:start], merged, *shape[end + 1 :]))


class Unflatten(Configured):
    """Splits `dim` into dims of `unflattened_size`, one of which may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: TensorLike) -> Tensor:
        shape = as_tensor(input).shape
        dim = checked_axis("Unflatten", self.dim, shape)
        sizes = list(checked_shape("Unflatten", self.unflattened_size, unknown=True))
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = shape[dim] // -math.prod(sizes)
        if -1 in sizes or math.prod(sizes) != shape[dim]:
            raise ValueError(
                f"Unflatten: dim {dim} of shape {shape} does not split into "
                f"{tuple(self.unflattened_size)}; keep the product, with at most one -1."
            )
        return ops.reshape(input, (*shape[:dim], *sizes, *shape[dim + 1 :]))
