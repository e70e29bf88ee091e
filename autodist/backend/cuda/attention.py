"""Attention on a GPU: cuBLAS products around a fused masked softmax, a band of queries at a time.

Bands bound the memory of the scores, and let causal attention skip the keys that none of a band's
queries can see. Scores stay in float32 when the operands are half precision.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autodist.backend import threefry
from autodist.backend.base import Array, Frame, Kernel
from autodist.backend.cuda.gpu import Gpu
from autodist.layout.dtypes import accumulator
from autodist.layout.split import Box, Shape

_CAUSAL_BAND = 256
_SCORES_AT_ONCE = 2**28


def _head_words(scores: Shape, box: Box, mask: Shape | None) -> np.ndarray:
    """For each local head: where its mask starts, and the global index of its first score."""
    batch = tuple(map(len, box[:-2]))
    words = np.zeros((*batch, 2), np.uint64)
    if mask is not None:
        words[..., 0] = np.arange(math.prod(mask[:-2])).reshape(mask[:-2]) * mask[-2] * mask[-1]
    firsts = (*box[:-2], box[-2][:1], range(1))
    words[..., 1] = threefry.element_indices(np, scores, firsts).reshape(batch)
    return words


def _heads(gpu: Gpu, x: Array) -> Array:
    return gpu.packed(x).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _bands(
    gpu: Gpu, operands: Sequence[Any], causal: bool, frame: Frame
) -> Iterator[tuple[slice, slice, int, tuple[Any, ...]]]:
    """Each band's queries, keys and number of rows, and the arguments that end both kernels'."""
    q, k, _, mask, scale, p, key, skip = operands
    heads, queries, keys = math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2]
    if not heads * queries:
        return
    box, scores = frame.input_boxes[0], (*frame.input_shapes[0][:-1], keys)
    words = gpu.constant(_head_words, scores, box, None if mask is None else mask.shape)
    mask_rows, mask_keys = (1, 1) if mask is None else mask.shape[-2:]
    masking = mask_keys if mask_rows > 1 else 0, mask_keys > 1
    diagonal = box[-2].start if causal else keys
    common = gpu.packed(mask), words, queries, keys, *masking, scale, diagonal, key, skip
    common += threefry.dropout_terms(p)  # type: ignore[assignment]
    # Whole multiples of 8 keep half-precision rows aligned for the tensor cores.
    band = max(8, _SCORES_AT_ONCE // max(1, heads * keys) // 8 * 8)
    band = min(band, _CAUSAL_BAND) if causal else band
    for begin in range(0, queries, band):
        end = min(queries, begin + band)
        width = min(keys, diagonal + end)
        arguments = *common, begin, end - begin, width
        yield slice(begin, end), slice(width), heads * (end - begin), arguments


def _attention(gpu: Gpu, *operands: Any, causal: bool, frame: Frame) -> Sequence[Array]:
    q, k, v = (_heads(gpu, x) for x in operands[:3])
    dtype, wide = q.dtype, accumulator(q.dtype)
    out = gpu.empty((*q.shape[:2], v.shape[2]), dtype)
    top, total = (gpu.empty(frame.shape[:-1], wide) for _ in range(2))
    for band, seen, rows, arguments in _bands(gpu, operands, causal, frame):
        products = gpu.blas.product(q[:, band], k[:, seen].swapaxes(1, 2), wide)
        weights = gpu.empty(products.shape, dtype)
        arrays = weights, top, total, products
        gpu.launch.rows("attention_softmax", dtype, rows, seen.stop, *arrays, *arguments)
        gpu.blas.multiply(weights, v[:, seen], out[:, band])
    return out.reshape(frame.shape), top, total


def _attention_grad(gpu: Gpu, *operands: Any, causal: bool, frame: Frame) -> Sequence[Array]:
    q, k, v, g, out = (_heads(gpu, x) for x in (*operands[:3], *operands[8:10]))
    dtype, wide, blas, scale = q.dtype, accumulator(q.dtype), gpu.blas, operands[4]
    saved = g, out, v.shape[2], *(gpu.packed(x, wide) for x in operands[10:])
    grads = gpu.empty(q.shape, dtype), gpu.xp.zeros(k.shape, wide), gpu.xp.zeros(v.shape, wide)
    for band, seen, rows, arguments in _bands(gpu, operands[:8], causal, frame):
        products = blas.product(q[:, band], k[:, seen].swapaxes(1, 2), wide)
        pulls = blas.product(g[:, band], v[:, seen].swapaxes(1, 2), wide)
        weights, slopes = (gpu.empty(products.shape, dtype) for _ in range(2))
        arrays = weights, slopes, pulls, *saved, products
        gpu.launch.rows("attention_softmax_grad", dtype, rows, seen.stop, *arrays, *arguments)
        blas.multiply(slopes, k[:, seen], grads[0][:, band], scale=scale)
        blas.multiply(slopes.swapaxes(1, 2), q[:, band], grads[1][:, seen], add=True, scale=scale)
        blas.multiply(weights.swapaxes(1, 2), g[:, band], grads[2][:, seen], add=True)
    return [grad.reshape(x.shape) for grad, x in zip(grads, operands)]


KERNELS: dict[str, Kernel] = {"attention": _attention, "attention_grad": _attention_grad}
