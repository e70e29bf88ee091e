"""Moves between pixels, patches and channels."""

import math

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout.split import Shape
from autodist.ops.hints import TensorLike
from autodist.ops.nn import windows
from autodist.ops.nn.windows import Size, Sweep, Sweeps, per_dim, sweeps_over
from autodist.ops.rules import checked_int


def _sweeps(
    name: str, lengths: Shape, size: Size, dilation: Size, padding: Size, stride: Size
) -> Sweeps:
    sizes, strides = per_dim(name, "kernel_size", size, 2), per_dim(name, "stride", stride, 2)
    pads = [(width, width) for width in per_dim(name, "padding", padding, 2, 0)]
    return sweeps_over(name, lengths, sizes, strides, per_dim(name, "dilation", dilation, 2), pads)


def unfold(
    input: TensorLike, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """The patches of (batch, channels, height, width), as (batch, channels * taps, patches)."""
    x = as_tensor(input)
    if x.ndim not in (3, 4):
        raise ValueError(f"unfold: got shape {x.shape}; expected (batch, channels, height, width).")
    sweeps = _sweeps("unfold", x.shape[-2:], kernel_size, dilation, padding, stride)
    patches = windows.unfold(x, sweeps=sweeps, lowest=False)
    *batch, channels, taps, down, across = patches.shape
    return ops.reshape(patches, (*batch, channels * taps, down * across), copy=True)


def fold(
    input: TensorLike,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """Patches laid out as `unfold` gives them, added up into images of `output_size`."""
    x, lengths = as_tensor(input), per_dim("fold", "output_size", output_size, 2)
    sweeps = _sweeps("fold", lengths, kernel_size, dilation, padding, stride)
    taps = math.prod(Sweep(*each).size for each in sweeps)
    stops = [Sweep(*each).stops for each in sweeps]
    if x.ndim not in (2, 3) or x.shape[-2] % taps or x.shape[-1] != math.prod(stops):
        raise ValueError(
            f"fold: got shape {x.shape}; these settings need (batch, channels * {taps}, "
            f"{math.prod(stops)})."
        )
    patches = ops.reshape(x, (*x.shape[:-2], x.shape[-2] // taps, taps, *stops))
    return windows.fold(patches, sweeps=sweeps)


def _regrouped(x: Tensor, lead: int, split: Shape, order: Shape, merged: Shape) -> Tensor:
    """The dims after the first `lead`, split, put in `order` and merged."""
    axes = (*range(lead), *(lead + axis for axis in order))
    parts = ops.permute_dims(ops.reshape(x, x.shape[:lead] + split), axes)
    return ops.reshape(parts, x.shape[:lead] + merged, copy=True)


def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """(..., channels * r * r, height, width) as (..., channels, height * r, width * r).

    >>> import autodist as ad
    >>> ad.nn.functional.pixel_shuffle(ad.arange(4).reshape(4, 1, 1), 2).tolist()
    [[[0, 1], [2, 3]]]
    """
    x, r = as_tensor(input), checked_int("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ValueError(
            f"pixel_shuffle: got shape {x.shape}; expected (..., channels, height, width) with "
            f"channels a multiple of {r * r}."
        )
    channels, (height, width) = x.shape[-3] // (r * r), x.shape[-2:]
    split, merged = (channels, r, r, height, width), (channels, height * r, width * r)
    return _regrouped(x, x.ndim - 3, split, (0, 3, 1, 4, 2), merged)


def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, r = as_tensor(input), checked_int("pixel_unshuffle", "downscale_factor", downscale_factor, 1)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ValueError(
            f"pixel_unshuffle: got shape {x.shape}; expected (..., channels, height, width) with "
            f"height and width multiples of {r}."
        )
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    split, merged = (channels, height, r, width, r), (channels * r * r, height, width)
    return _regrouped(x, x.ndim - 3, split, (0, 2, 4, 1, 3), merged)


def channel_shuffle(input: TensorLike, groups: int) -> Tensor:
    """Interleaves the channels of `groups` groups, along dim 1."""
    x, groups = as_tensor(input), checked_int("channel_shuffle", "groups", groups, 1)
    if x.ndim < 3 or x.shape[1] % groups:
        raise ValueError(
            f"channel_shuffle: got shape {x.shape}; expected (batch, channels, *rows) with "
            f"channels a multiple of {groups}."
        )
    split = (groups, x.shape[1] // groups, *x.shape[2:])
    return _regrouped(x, 1, split, (1, 0, *range(2, x.ndim)), x.shape[1:])
