"""The fused CUDA kernels, by op name: they allocate outputs and launch the code in `kernels/`.

Each takes the back end and then the operands of its op. None waits for the device.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from autodist.backend import threefry
from autodist.backend.base import Array, Call, Frame, Kernel, adam_coefficients
from autodist.backend.cuda import casts
from autodist.backend.cuda.gpu import TICKETS, Gpu
from autodist.backend.cuda.launch import BLOCK, QUAD, TABLE_WORDS, WARP
from autodist.layout.dtypes import (
    DType,
    accumulator,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int64,
    is_float,
)

_RUN = 16
"""The fewest rows that are worth a thread in a sum of columns."""
_IDS_AT_ONCE = 4096
"""The work of finding equal ids grows with the square of this."""
_POWERS_PER_BLOCK = 8192


def _rows(x: Array) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def as_rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(_rows(x))


def _widened(x: Array) -> Array:
    return x.astype(accumulator(x.dtype), copy=False)


def result_of_sum(gpu: Gpu, x: Array, frame: Frame) -> Array:
    """For a sum of terms like `x`: in its dtype, or in the op's if that is wider."""
    return gpu.empty(frame.shape, frame.dtype if frame.dtype.itemsize > x.itemsize else x.dtype)


def _along(name: str, logarithm: bool, gpu: Gpu, *arrays: Array, axis: int) -> Array:
    rows = [gpu.packed(x.swapaxes(axis, -1)) for x in arrays]
    out = gpu.empty(rows[0].shape, rows[0].dtype)
    gpu.launch.rows(name, out.dtype, *_rows(out), out, *rows, out.shape[-1], logarithm)
    return out.swapaxes(axis, -1)


@lru_cache(maxsize=1024)
def _strips(rows: int, width: int) -> tuple[int, int, int]:
    """The number of strips, and `across` and `parts`, for `Columns` in device.cuh."""
    quads = -(-width // QUAD)
    across = min(WARP, 1 << max(quads - 1, 0).bit_length())
    strips = -(-quads // across)
    return strips, across, max(1, min(TICKETS // max(strips, 1), rows * across // (BLOCK * _RUN)))


def _column_sums(gpu: Gpu, name: str, dtype: DType, rows: int, width: int, *arrays: Any) -> None:
    """Launches a kernel whose `arrays` are followed by the arguments of `Columns`."""
    strips, across, parts = _strips(rows, width)
    sums = gpu.empty((parts, width), accumulator(dtype)) if parts > 1 else None
    columns = sums, gpu.tickets, rows, width, across, parts
    gpu.launch.grid(name, dtype, strips * parts, BLOCK, *arrays, *columns)


def _sum(gpu: Gpu, x: Array, axes: tuple[int, ...], keepdims: bool, frame: Frame) -> Array:
    width, dtype = math.prod(frame.shape), x.dtype
    wide = np.promote_types(accumulator(dtype), frame.dtype)
    if width < 8 or not axes or axes[-1] != len(axes) - 1 or wide != accumulator(dtype):
        return _widened(x).sum(axes, dtype=wide, keepdims=keepdims)
    out = result_of_sum(gpu, x, frame)
    outs = (out, None) if out.dtype == dtype else (None, out)
    _column_sums(gpu, "column_sums", dtype, x.size // width, width, *outs, gpu.packed(x))
    return out


def _max(gpu: Gpu, x: Array, axes: tuple[int, ...], keepdims: bool, frame: Frame) -> Array:
    if not x.size:
        return gpu.full(frame.shape, -math.inf, accumulator(x.dtype))
    if axes != (x.ndim - 1,) or x.ndim == 1:
        return _widened(x).max(axes, keepdims=keepdims)
    out = gpu.empty(frame.shape, x.dtype)
    gpu.launch.rows("row_max", x.dtype, *_rows(x), out, gpu.packed(x), x.shape[-1])
    return out


def _norm(gpu: Gpu, x: Array, weight: Any, bias: Any, eps: float, centred: bool) -> Array:
    out, inputs = gpu.empty(x.shape, x.dtype), map(gpu.packed, (x, weight, bias))
    gpu.launch.rows("normalise", x.dtype, *_rows(x), out, *inputs, x.shape[-1], eps, centred)
    return out


def _norm_grad(
    gpu: Gpu, g: Array, x: Array, weight: Any, eps: float, centred: bool
) -> tuple[Array, Array]:
    (rows, width), (g, x, weight) = _rows(x), map(gpu.packed, (g, x, weight))
    out, statistics = gpu.empty(x.shape, x.dtype), gpu.empty((rows, 2), accumulator(x.dtype))
    arguments = out, statistics, g, x, weight, width, eps, centred
    gpu.launch.rows("norm_input_grad", x.dtype, rows, width, *arguments)
    weight_grad = gpu.empty((width,), statistics.dtype)
    _column_sums(gpu, "norm_weight_grad", x.dtype, rows, width, weight_grad, g, x, statistics)
    return out, weight_grad


def _per_row(gpu: Gpu, logits: Array, *numbers: Array) -> list[Array]:
    return [gpu.packed(each, accumulator(logits.dtype)) for each in numbers]


def _exp_sum(gpu: Gpu, logits: Array, top: Array) -> Array:
    out = gpu.empty(top.shape, accumulator(logits.dtype))
    inputs = gpu.packed(logits), *_per_row(gpu, logits, top)
    gpu.launch.rows("exp_sum", logits.dtype, *_rows(logits), out, *inputs, logits.shape[-1])
    return out


def _cross_entropy(gpu: Gpu, logits: Array, target: Array, *rest: Any, frame: Frame) -> Array:
    *numbers, ignore_index = rest
    out = gpu.empty(frame.shape, frame.dtype)
    inputs = gpu.packed(logits), gpu.packed(target, int64), *_per_row(gpu, logits, *numbers)
    classes = ignore_index, frame.input_boxes[0][-1].start, frame.input_shapes[0][-1]
    arguments = out, gpu.fault(), *inputs, *_rows(logits), *classes
    gpu.launch.threads("cross_entropy", logits.dtype, out.size, *arguments)
    return out


def _cross_entropy_grad(gpu: Gpu, logits: Array, target: Array, *rest: Any, frame: Frame) -> Array:
    top, total, upstream, ignore_index = rest
    out, step = gpu.empty(logits.shape, logits.dtype), any(upstream.strides) or not upstream.size
    upstream = upstream if step else upstream[(slice(1),) * upstream.ndim]  # as a mean's is
    numbers = _per_row(gpu, logits, top, total, upstream)
    inputs = gpu.packed(logits), gpu.packed(target, int64), *numbers, step
    classes = logits.shape[-1], ignore_index, frame.input_boxes[0][-1].start
    gpu.launch.rows("cross_entropy_grad", out.dtype, *_rows(out), out, *inputs, *classes)
    return out


def _embedding(gpu: Gpu, ids: Array, weight: Array, frame: Frame) -> Array:
    out = gpu.empty(frame.shape, weight.dtype)
    inputs = gpu.fault(), gpu.packed(ids, int64), gpu.packed(weight), weight.shape[1]
    vocabulary = frame.input_boxes[1][0].start, len(weight), frame.input_shapes[1][0]
    gpu.launch.rows("embedding", out.dtype, *_rows(out), out, *inputs, *vocabulary)
    return out


def add_rows(gpu: Gpu, ids: Array, rows: Array, owned: range) -> Array:
    """For each id in `owned`, the sum of its rows in their order."""
    out = gpu.xp.zeros((len(owned), rows.shape[-1]), accumulator(rows.dtype))
    ids, rows = gpu.packed(ids, int64).reshape(-1), as_rows(gpu.packed(rows))
    for at in range(0, len(ids), _IDS_AT_ONCE):
        some, terms = ids[at : at + _IDS_AT_ONCE], rows[at : at + _IDS_AT_ONCE]
        arguments = out, some, terms, *terms.shape, owned.start, len(owned)
        gpu.launch.rows("embedding_grad", rows.dtype, *terms.shape, *arguments)
    return out


def _embedding_grad(gpu: Gpu, ids: Array, rows: Array, frame: Frame) -> Array:
    return add_rows(gpu, ids, rows, frame.output_boxes[0][0])


def _draw(gpu: Gpu, name: str, frame: Frame, dtype: Any, *arguments: Any) -> Array:
    out = gpu.empty(frame.shape, dtype)
    if out.size:
        starts = gpu.constant(threefry.run_starts, frame.output_shapes[0], frame.output_boxes[0])
        storage = float32 if out.dtype.kind == "u" else out.dtype
        runs = starts, out.size // starts.size, out.size
        gpu.launch.quads(name, storage, out.size, out, *runs, *arguments)
    return out


def _rand(gpu: Gpu, key: int, skip: int, frame: Frame) -> Array:
    bits = threefry.PRECISION[frame.dtype]
    return _draw(gpu, "draw_uniform", frame, frame.dtype, key, skip, bits)


def _randint(gpu: Gpu, key: int, skip: int, low: int, high: int, frame: Frame) -> Array:
    return _draw(gpu, "draw_integers", frame, np.uint64, key, skip, low % 2**64, high - low)


def _dropout(gpu: Gpu, x: Array, p: float, key: int, skip: int, frame: Frame) -> Array:
    terms = threefry.dropout_terms(p)
    return _draw(gpu, "dropout", frame, x.dtype, key, skip, gpu.packed(x), *terms)


def _lower(gpu: Gpu, call: Call) -> Kernel | None:
    half, source = call.frame.dtype, call.operands[0]
    fits = source is float32 and half in (float16, bfloat16) and half == call.attrs["dtype"]
    is_small = math.prod(call.frame.shape) <= casts.LARGEST
    return partial(gpu.lowered, half=half) if fits and is_small else None


def _triangle(gpu: Gpu, call: Call) -> Kernel | None:
    """Compares each element's row and column, as far as float32 can count them."""
    frame, k, dtype = call.frame, call.attrs["k"], call.frame.dtype
    rows, columns = frame.output_boxes[0][-2:]
    if not (is_float(dtype) or dtype == bool_) or max(rows.stop, columns.stop) + abs(k) > 2**24:
        return None
    compute = float64 if dtype == float64 else float32

    def kernel(x: Array) -> Array:
        diagonal = gpu.constant(np.arange, rows.start + k, rows.stop + k)[:, None]
        column = gpu.constant(np.arange, columns.start, columns.stop)
        pair = (column, diagonal) if call.attrs["upper"] else (diagonal, column)
        return gpu.pointwise.run("unless_less", compute, dtype, frame.shape, x, *pair)

    return kernel


def _adam(gpu: Gpu, *operands: Any) -> list[Array]:
    coefficients, arrays = adam_coefficients(*operands[:7]), map(gpu.packed, operands[7:])
    ahead, dtype = gpu.casts_ahead, operands[7].dtype
    results: list[Array] = []
    words: list[int] = []
    grads: list[Array] = []
    blocks = 0

    def launch() -> None:
        gpu.launch.grid("adam", dtype, blocks, BLOCK, words, len(grads), *coefficients)

    for weight, grad, mean, square in zip(arrays, arrays, arrays, arrays):
        results += weight, mean, square
        if not (size := weight.size):
            continue
        if len(words) == TABLE_WORDS:
            launch()
            words, grads, blocks = [], [], 0
        grads.append(grad)  # a packed copy must live until the launch
        words += blocks, size, weight.data.ptr, grad.data.ptr, mean.data.ptr, square.data.ptr
        cast = ahead.make(weight, mean)
        words += (0, 0) if cast is None else (cast.data.ptr, cast.dtype == bfloat16)
        blocks += -(-size // (BLOCK * QUAD))
    launch()
    return results


def _block_powers(gpu: Gpu, arrays: Sequence[Array], span: int, power: float) -> list[Array]:
    """For each array, the power sum of every `span` elements."""
    dtype, words, ends = arrays[0].dtype, [], [0]
    for x in arrays:
        words += [ends[-1], x.size, x.data.ptr]
        ends.append(ends[-1] + max(1, -(-x.size // span)))
    out = gpu.empty((ends[-1],), accumulator(dtype))
    gpu.launch.grid("power_sums", dtype, len(out), BLOCK, out, words, len(arrays), span, power)
    out = gpu.packed(out, float64)
    return [out[begin:end] for begin, end in pairwise(ends)]


def _power_sum(gpu: Gpu, *grads: Array, power: float, copies: tuple[int, ...]) -> Array:
    """Gradient clipping's norms in a few launches, however many tensors there are."""
    grads = tuple(abs(x) if x.dtype.kind == "c" else x for x in grads)
    dtype, largest, sums = grads[0].dtype, power == math.inf, []
    if power not in (2, math.inf) or not is_float(dtype) or any(x.dtype != dtype for x in grads):
        dtype = float64
    for at in range(0, len(grads), TABLE_WORDS // 3):
        batch = [gpu.packed(x, dtype) for x in grads[at : at + TABLE_WORDS // 3]]
        blocks = _block_powers(gpu, batch, _POWERS_PER_BLOCK, power)
        sums += _block_powers(gpu, blocks, 2**62, power if largest else 1)
    return gpu.xp.concatenate(sums) / (1 if largest else gpu.constant(np.array, copies))


def _in_one_dtype(name: str, gpu: Gpu, call: Call) -> Kernel | None:
    """A kernel that gives its op's dtypes needs nothing around it if no operand is to be cast."""
    dtype, frame, kernel = call.compute, call.frame, KERNELS[name]
    alike = all(each is dtype for each in call.operands if isinstance(each, np.dtype))
    if not (alike and dtype in (float32, float64) and frame.dtype is dtype):
        return None
    return partial(kernel, gpu, **call.attrs)


KERNELS: dict[str, Kernel] = {
    "adam": _adam,
    "cross_entropy": _cross_entropy,
    "cross_entropy_grad": _cross_entropy_grad,
    "dropout": _dropout,
    "embedding": _embedding,
    "embedding_grad": _embedding_grad,
    "exp_sum": _exp_sum,
    "log_softmax": partial(_along, "softmax", True),
    "log_softmax_grad": partial(_along, "softmax_grad", True),
    "max": _max,
    "norm": _norm,
    "norm_grad": _norm_grad,
    "power_sum": _power_sum,
    "rand": _rand,
    "randint": _randint,
    "randn": lambda gpu, key, skip, frame: _draw(gpu, "draw_normal", frame, frame.dtype, key, skip),
    "softmax": partial(_along, "softmax", False),
    "softmax_grad": partial(_along, "softmax_grad", False),
    "sum": _sum,
    "wide_sum": _sum,
}
"""For real floating-point dtypes. The others run an op's reference kernel on CuPy."""
MAKERS: dict[str, Callable[[Gpu, Call], Kernel | None]] = {
    **{name: partial(_in_one_dtype, name) for name in ("adam", "norm", "norm_grad")},
    "lower": _lower,
    "triangle": _triangle,
}
"""What makes a kernel for one kind of call. They come before all others."""
