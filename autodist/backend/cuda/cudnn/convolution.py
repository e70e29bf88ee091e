"""Convolution, its transpose and its weight's gradient on cuDNN.

Operands are always handed over in C order. The engine, and so the bits, would else depend on how
an array happens to lie, which may differ between replicas.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodist.backend.base import Array, Call, Frame, Kernel
from autodist.backend.cuda.cudnn.library import ALIGNMENT, Cudnn
from autodist.layout.dtypes import DType, bfloat16, float16, float32
from autodist.layout.split import Box, Shape, box_shape

_METHODS = {
    "convolution": "conv_fprop",
    "transposed_convolution": "conv_dgrad",
    "convolution_weight_grad": "conv_wgrad",
}
_TRIAL_SWEEPS = (4, 2, 1, 1, 0, 3), (9, 3, 2, 1, 1, 5), (10, 3, 1, 2, 2, 10)


class _Dim(NamedTuple):
    """One spatial dim of this rank's part. `rows` are those of the image that cuDNN is given."""

    rows: range
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    stops: int = 1


def _dim(sweep: Sequence[int], rows: range, stops: range) -> _Dim:
    _, size, stride, dilation, padding, _ = sweep
    before = padding + rows.start - stops.start * stride
    span = (len(stops) - 1) * stride + dilation * (size - 1) + 1
    first, before = max(-before, 0), max(before, 0)
    end = len(rows)
    after = span - before - (end - first)
    if after <= -stride:  # cuDNN would fit another window
        end, after = end + after, 0
    # Equal padding has more engines, and what makes no further window is harmless.
    after = before if after <= before < after + stride else max(after, 0)
    return _Dim(range(first, end), size, stride, dilation, before, after, len(stops))


def _node(graph: Any, tensors: Sequence[Any], method: str, dims: Sequence[_Dim]) -> list[Any]:
    _, _, stride, dilation, before, after, _ = map(list, zip(*dims))
    add = getattr(graph, method)
    return [add(*tensors, pre_padding=before, post_padding=after, stride=stride, dilation=dilation)]


def _boxes(name: str, frame: Frame) -> tuple[Box, Box]:
    """Those of the image and of its windows."""
    first, second, result = *frame.input_boxes[:2], frame.output_boxes[0]
    if name == "convolution_weight_grad":
        return second, first
    return (first, result) if name == "convolution" else (result, first)


def _kernel(cudnn: Cudnn, name: str, sweeps: Sequence[Shape], frame: Frame) -> Kernel | None:
    gpu, (image, windows) = cudnn.gpu, _boxes(name, frame)
    dims = [_dim(*each) for each in zip(sweeps, image[3:], windows[3:])]
    if not all(dim.rows for dim in dims):
        return None
    crop = (..., *(slice(dim.rows.start, dim.rows.stop) for dim in dims))
    cropped = (*box_shape(image[:3]), *(len(dim.rows) for dim in dims))
    is_cropped = cropped != box_shape(image)
    dims = [_Dim(range(1))] * (2 - len(dims)) + dims  # cuDNN takes two or three
    (batch, groups, ins), outs = cropped[:3], len(windows[2])
    image_shape = batch, groups * ins, *(len(dim.rows) for dim in dims)
    windows_shape = batch, groups * outs, *(dim.stops for dim in dims)
    weight_shape = groups * outs, ins, *(dim.size for dim in dims)
    options = _METHODS[name], tuple(dims)

    def operand(x: Array, shape: Shape) -> Array:
        x = gpu.packed(x).reshape(shape)
        return x.copy() if x.data.ptr % ALIGNMENT else x

    def image_operand(x: Array) -> Array:
        return operand(x[crop] if is_cropped else x, image_shape)

    def result(shape: Shape, *inputs: Array) -> Array:
        out = gpu.empty(shape, frame.dtype)
        cudnn.run(_node, inputs, [out], options)
        return out

    def kernel(x: Array, y: Array, bias: Array | None = None) -> Array:
        if name == "convolution":
            out = result(windows_shape, image_operand(x), operand(y, weight_shape))
        elif name == "convolution_weight_grad":
            out = result(weight_shape, image_operand(y), operand(x, windows_shape))
        else:
            out = result(image_shape, operand(x, windows_shape), operand(y, weight_shape))
            if is_cropped:
                out, reached = gpu.xp.zeros(frame.shape, frame.dtype), out
                out[crop] = reached.reshape(cropped)
        out = out.reshape(frame.shape)
        if bias is not None:
            out += bias
        return out

    return kernel


def _trial(
    cudnn: Cudnn, name: str, dtype: DType, dims: int, channels: Shape, reference: Kernel
) -> tuple[Any, list[np.ndarray]]:
    sweeps, (groups, outs, ins) = _TRIAL_SWEEPS[-dims:], channels
    lengths, sizes, *_, stops = zip(*sweeps)
    image, windows = (2, groups, ins, *lengths), (2, groups, outs, *stops)
    weight = groups, outs, ins, math.prod(sizes)
    *shapes, shape = {
        "convolution": (image, weight, windows),
        "transposed_convolution": (windows, weight, image),
        "convolution_weight_grad": (windows, image, weight),
    }[name]
    *boxes, box = (tuple(map(range, each)) for each in (*shapes, shape))
    frame = Frame(tuple(shapes), tuple(boxes), (shape,), (box,), dtype, shape)
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(each).astype(dtype) for each in shapes]
    bias = [] if name == "convolution_weight_grad" else [None]
    exact = [x.astype(np.float64) for x in operands]
    kernel = _kernel(cudnn, name, sweeps, frame)
    assert kernel is not None
    arrays = [cudnn.gpu.from_host(x) for x in operands]
    wanted = reference(np, *exact, *bias, sweeps=sweeps, frame=frame)
    return lambda: [kernel(*arrays).get()], [wanted]


def convolution(cudnn: Cudnn, name: str, call: Call, own: Kernel, reference: Kernel) -> Kernel:
    """A kernel that uses cuDNN where it can, and else `own`."""
    frame, dtype = call.frame, call.compute
    if name not in _METHODS or dtype not in (float32, float16, bfloat16):
        return own
    alike = all(each is None or each is dtype for each in (*call.operands, frame.dtype))
    filled = all(map(all, (*frame.input_boxes, *frame.output_boxes)))
    sweeps = call.attrs["sweeps"]
    kernel = _kernel(cudnn, name, sweeps, frame) if alike and filled else None
    if kernel is None:
        return own
    _, groups, ins = box_shape(_boxes(name, frame)[0][:3])
    if groups == 1:
        grouping, channels = "", (1, 16, 8)
    else:
        grouping, channels = ("depthwise ", (8, 1, 1)) if ins == 1 else ("grouped ", (2, 16, 8))
    kind = f"{grouping}{len(sweeps)}-D {name} in {dtype}"
    trial = partial(_trial, cudnn, name, dtype, len(sweeps), channels, reference)

    def either(*operands: Array) -> Array:
        out = cudnn.attempt(kind, trial, partial(kernel, *operands))
        return own(*operands) if out is None else out

    return either
