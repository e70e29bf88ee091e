"""Pooling over the last two dims. Every dim may be cut."""

from typing import Any

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.nn.functional.precision import rounded_once
from autodist.ops.nn.windows import Sweep, Sweeps, per_dim, sweeps_over, unfold


def _plane(name: str, x: Tensor) -> tuple[int, ...]:
    if x.ndim not in (3, 4) or 0 in x.shape[-2:]:
        raise ValueError(f"{name}: got shape {x.shape}; expected (batch, channels, height, width).")
    return x.shape[-2:]


def _sweeps(
    name: str, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Sweeps:
    sizes, widths = per_dim(name, "kernel_size", size, 2), per_dim(name, "padding", padding, 2, 0)
    if any(2 * width > each for width, each in zip(widths, sizes)):
        raise ValueError(f"{name}: padding {widths} exceeds half of the window {sizes}; pad less.")
    strides = sizes if stride is None else per_dim(name, "stride", stride, 2)
    dilations, pads = per_dim(name, "dilation", dilation, 2), list(zip(widths, widths))
    return sweeps_over(name, _plane(name, x), sizes, strides, dilations, pads, bool(ceil))


def _first_max(x: Tensor, axis: int, start: np.ndarray | int = 0) -> Tensor:
    """The maximum along a negative `axis`. Of equal elements, the first gets the gradient.

    What lies before `start` is padding of -inf, which gets none.
    """
    if not x.requires_grad:
        return ops.max(x, axis)
    positions = ops.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (-1 - axis))
    first = ops.maximum(ops.argmax(x, axis, keepdims=True), start)
    return ops.sum(ops.where(positions == first, x, 0), axis)


def _starts(sweep: Sweep) -> np.ndarray:
    """The row at which each window starts; a negative one is in the padding."""
    return np.arange(sweep.stops) * sweep.stride - sweep.before


@rounded_once
def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. `stride` defaults to `kernel_size`."""
    sweeps = _sweeps("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
    down, across = (Sweep(*fields) for fields in sweeps)
    top, left = (np.maximum(-(_starts(each) // each.dilation), 0) for each in (down, across))
    taps = unfold(input, sweeps=sweeps, lowest=True)
    return _first_max(taps, -3, top[:, None] * across.size + left)


@rounded_once
def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. `stride` defaults to `kernel_size`."""
    sweeps = _sweeps("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode)
    counts = []
    for sweep in (Sweep(*fields) for fields in sweeps):
        starts = _starts(sweep)
        margin = sweep.before if count_include_pad else 0
        ends = np.minimum(starts + sweep.size, sweep.length + margin)
        counts.append(ends - np.maximum(starts, -margin))
    return ops.sum(unfold(input, sweeps=sweeps, lowest=False), -3) / np.outer(*counts)


def _adaptive(name: str, x: Tensor, output_size: Any, largest: bool) -> Tensor:
    lengths = _plane(name, x)
    if isinstance(output_size, tuple | list) and len(output_size) == 2:
        output_size = [length if n is None else n for n, length in zip(output_size, lengths)]
    sizes = per_dim(name, "output_size", output_size, 2)
    if sizes == (1, 1) and not largest:
        return ops.mean(x, (-2, -1), keepdims=True)
    if not any(length % size for length, size in zip(lengths, sizes)):
        window = [length // size for length, size in zip(lengths, sizes)]
        return max_pool2d(x, window) if largest else avg_pool2d(x, window)
    # The bins differ in length, so the shorter ones repeat their last row.
    for axis in (-1, -2):
        edges, trailing = np.arange(sizes[axis] + 1) * lengths[axis], (1,) * (-1 - axis)
        starts, ends = edges[:-1] // sizes[axis], -(-edges[1:] // sizes[axis])
        rows = starts[:, None] + np.arange((ends - starts).max())
        bins = ops.take(x, np.minimum(rows, ends[:, None] - 1), axis=axis)
        if largest:
            x = _first_max(bins, axis)
        else:
            inside = (rows < ends[:, None]).reshape(rows.shape + trailing)
            x = ops.sum(ops.where(inside, bins, 0), axis) / (ends - starts).reshape(-1, *trailing)
    return x


@rounded_once
def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """The means of `output_size` bins that cover the plane. None keeps a length."""
    return _adaptive("adaptive_avg_pool2d", input, output_size, False)


@rounded_once
def adaptive_max_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """The maxima of `output_size` bins that cover the plane. None keeps a length."""
    return _adaptive("adaptive_max_pool2d", input, output_size, True)
