"""A block of attention on cuDNN, in half precision and without dropout or segments.

Operands are read where they lie, and results lie as their operands do. cuDNN's log-sum-exp serves
as `top`, with a `total` of 1. Blocks that it does not take go to our own kernels.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from autodist.backend import blocks
from autodist.backend.base import Array
from autodist.backend.blocks import Block
from autodist.backend.cuda import attention as own
from autodist.backend.cuda.cudnn.library import ALIGNMENT, Cudnn
from autodist.backend.cuda.launch import by_value
from autodist.layout.dtypes import DType, bfloat16, float16, float32
from autodist.plan.ring import Reach

_WIDEST = 128
_ROUND_LENGTH = 64
_WORTH_A_PLAN = 2**24
"""cuDNN compiles for each shape. Lengths that are not round tend to change from call to call, so
those take this many scores."""
_SCORES_IN_BACKWARD = 2**30
"""Repeatable backward keeps 2 bytes for each score of a call."""
_SWAMPING = 2.0**126


class _Kind(NamedTuple):
    """What a trial stands for."""

    backward: bool
    dtype: DType
    widths: tuple[int, int]
    grouped: bool
    windowed: bool
    ahead: int | None
    """How far a query sees past its own position: 0, 1 for any more, or None for no limit."""
    mask: tuple[bool, ...] | None
    """Whether a mask differs by sample, by head and by query."""


@cache
def _name(kind: _Kind) -> str:
    limit = {None: "", 0: "causal", 1: "shifted causal"}[kind.ahead]
    traits = "grouped" * kind.grouped, "windowed" * kind.windowed, limit
    name = " ".join([*filter(None, traits), "attention"]) + "'s gradient" * kind.backward
    name = f"{name} in {kind.dtype} with widths {kind.widths}"
    if kind.mask is None:
        return name
    dims = compress(("sample", "head", "query", "key"), (*kind.mask, True))
    return f"{name} and a mask by {', '.join(dims)}"


def _bounds(block: Block) -> tuple[int | None, int | None]:
    """cuDNN's: how many keys a query sees up to its own position, and how many past it."""
    (low, high), (queries, keys) = block.diagonals(), map(len, block.box[-2:])
    return 1 - low if low > 1 - queries else None, high if high < keys - 1 else None


def _piece(block: Block, queries: range, keys: range) -> tuple[Block, Any, Any]:
    """The block over some of its positions, with the indices of its queries and of its keys."""
    rows, columns = (
        slice(part.start - whole.start, part.stop - whole.start)
        for part, whole in zip((queries, keys), block.box[-2:])
    )
    mask = block.mask
    if mask is not None:
        mask = mask[..., rows if mask.shape[-2] > 1 else slice(None), columns]
    piece = block._replace(box=(*block.box[:-2], queries, keys), mask=mask)
    return piece, np.s_[:, :, rows], np.s_[:, :, columns]


def _seen(block: Block) -> tuple[Block, Any]:
    """The block less the keys that no query sees, and the index of the rest if there are such."""
    queries, keys = block.box[-2:]
    seen = block.reach.keys(queries, keys)
    return (block, None) if seen == keys else _piece(block, queries, seen)[::2]


def _readable(x: Array) -> Array:
    steps = [stride for length, stride in zip(x.shape[:3], x.strides) if length > 1]
    aligned = not any(each % ALIGNMENT for each in (x.data.ptr, *steps))
    return (
        x if aligned and all(s > 0 for s in steps) and x.strides[3] == x.itemsize else x.copy("C")
    )


def _unpadded(bias: Array | None, mask: Array) -> list[Array]:
    return [] if bias is None else [bias[..., : mask.shape[3]]]


def _rows(q: Array, mask: Array | None) -> np.ndarray:
    """`Rows` in kernels/cuda/cudnn.cu."""
    lengths = (1, 1, 1, 0) if mask is None else mask.shape
    return by_value(np.array([*q.shape[:3], *lengths], np.int64))


def _node(
    graph: Any, tensors: Sequence[Any], backward: bool, scale: float, left: Any, right: Any
) -> Sequence[Any]:
    count = 6 if backward else 3
    options = {
        "attn_scale": scale,
        "bias": tensors[count] if len(tensors) > count else None,
        "diagonal_band_left_bound": left,
        "diagonal_band_right_bound": right,
    }
    if backward:
        return graph.sdpa_backward(*tensors[:count], use_deterministic_algorithm=True, **options)
    return graph.sdpa(*tensors[:count], generate_stats=True, **options)


def _suits(q: Array, v: Array, block: Block) -> bool:
    """Whether cuDNN has this kind of attention."""
    plain = not block.p and block.segments is None and 0 < block.scale < math.inf
    widths = all(0 < x.shape[-1] <= _WIDEST and x.shape[-1] % 8 == 0 for x in (q, v))
    by_key = block.mask is None or block.mask.shape[-1] == v.shape[-2]
    return q.dtype in (float16, bfloat16) and q.ndim <= 4 and plain and widths and by_key


def _pays(block: Block) -> bool:
    """Whether a plan is worth compiling, for a block in which each query sees some key."""
    queries, keys = block.box[-2:]
    if block.reach.queries(queries, keys) != queries:
        return False
    is_round = not (len(queries) % _ROUND_LENGTH or len(keys) % _ROUND_LENGTH)
    is_large = len(queries) >= _ROUND_LENGTH and math.prod(map(len, block.box)) >= _WORTH_A_PLAN
    return is_round or is_large


def _in_four_dims(kernel: Callable[..., Sequence[Array]], *operands: Any) -> Sequence[Array]:
    q, k, v, block, *saved = operands
    if not (missing := 4 - q.ndim):
        return kernel(*operands)
    added = (None,) * missing
    block = block._replace(
        shape=(1,) * missing + block.shape,
        box=(range(1),) * missing + block.box,
        mask=None if block.mask is None else block.mask[added],
    )
    results = kernel(q[added], k[added], v[added], block, *(x[added] for x in saved))
    return [x[(0,) * missing] for x in results]


class Attention:
    def __init__(self, cudnn: Cudnn) -> None:
        self._cudnn, self._gpu = cudnn, cudnn.gpu

    def attend(self, q: Array, k: Array, v: Array, block: Block) -> Sequence[Array]:
        if not _suits(q, v, block):
            return own.attend(self._gpu, q, k, v, block)
        return _in_four_dims(partial(self._either, False), q, k, v, block)

    def attend_grad(
        self, q: Array, k: Array, v: Array, block: Block, *saved: Array
    ) -> Sequence[Array]:
        if not _suits(q, v, block):
            return own.attend_grad(self._gpu, q, k, v, block, *saved)
        is_large = math.prod(map(len, block.box)) > _SCORES_IN_BACKWARD
        kernel = self._in_tiles if is_large else partial(self._either, True)
        return _in_four_dims(kernel, q, k, v, block, *saved)

    @cached_property
    def _one(self) -> Array:
        return self._gpu.from_host(np.ones(1, float32))

    def _either(
        self, backward: bool, q: Array, k: Array, v: Array, block: Block, *saved: Array
    ) -> Sequence[Array]:
        if _pays(block):
            seen = _seen(block)[0]
            left, right = _bounds(seen)
            spans = None if block.mask is None else tuple(n > 1 for n in block.mask.shape[:3])
            traits = q.shape[1] != k.shape[1], left is not None, right and 1, spans
            kind = _Kind(backward, q.dtype, (q.shape[3], v.shape[3]), *traits)
            call = partial(self._backward if backward else self._forward, q, k, v, block, *saved)
            fits = left is None or len(seen.box[2]) <= len(seen.box[3])
            if found := fits and self._cudnn.attempt(_name(kind), partial(self._trial, kind), call):
                return found
        return (own.attend_grad if backward else own.attend)(self._gpu, q, k, v, block, *saved)

    def _in_tiles(self, q: Array, k: Array, v: Array, block: Block, *saved: Array) -> list[Array]:
        """Backward as a sum over square tiles, which need few plans."""
        most = math.isqrt(_SCORES_IN_BACKWARD // (q.shape[0] * q.shape[1]))
        side = 2 ** (max(most, _ROUND_LENGTH).bit_length() - 1)
        totals = [self._gpu.xp.zeros(x.shape, float32) for x in (q, k, v)]
        queries, keys = (
            [x[at : at + side] for at in range(0, len(x), side)] for x in block.box[2:]
        )
        for some_queries in queries:
            for some_keys in keys:
                if seeing := block.reach.queries(some_queries, some_keys):
                    tile, rows, columns = _piece(block, seeing, some_keys)
                    operands = q[rows], k[columns], v[columns], tile, *(x[rows] for x in saved)
                    terms = self._either(True, *operands)
                    for total, index, term in zip(totals, (rows, columns, columns), terms):
                        part = total[index]
                        part += self._gpu.packed(term, float32)
        return totals

    def _forward(self, q: Array, k: Array, v: Array, block: Block) -> Sequence[Array]:
        gpu, (block, seen) = self._gpu, _seen(block)
        inputs = [_readable(x) for x in ((q, k, v) if seen is None else (q, k[seen], v[seen]))]
        dense, out = self._lying_as(q, v.shape[3])
        rows, mask = q.shape[:3], gpu.packed(block.mask)
        sums = gpu.empty((*rows, 1), float32)
        options = False, block.scale, *_bounds(block)
        self._cudnn.run(_node, [*inputs, *_unpadded(self._bias(mask), mask)], [out, sums], options)
        top = sums.reshape(rows)
        if mask is None:
            return out, top, gpu.xp.broadcast_to(self._one, rows)
        total = gpu.empty(rows, float32)
        steps = [stride // out.itemsize for stride in out.strides[1:3]]
        arrays, sizes = (dense, top, total, mask), (out.shape[3], *steps, *block.diagonals())
        arguments = *arrays, _rows(q, mask), *sizes
        gpu.launch.threads("attention_statistics", q.dtype, top.size, *arguments)
        return out, top, total

    def _backward(self, q: Array, k: Array, v: Array, block: Block, *saved: Array) -> list[Array]:
        gpu, (block, seen), (upstream, out, top, total) = self._gpu, _seen(block), saved
        mask, sums = gpu.packed(block.mask), gpu.packed(top)
        bias = self._bias(mask)
        if mask is not None or total.data.ptr != self._one.data.ptr:
            factors = None if mask is None else gpu.empty(top.shape, float32)
            arrays = gpu.empty(top.shape, float32), factors, sums, gpu.packed(total), mask, bias
            gpu.launch.threads("attention_log_sums", q.dtype, top.size, *arrays, _rows(q, mask))
            sums = arrays[0]
            if factors is not None:
                terms = upstream, factors[..., None]
                upstream = gpu.pointwise.run("multiply", float32, q.dtype, out.shape, *terms)
        if sums.data.ptr % ALIGNMENT:
            sums = sums.copy()
        wrt = (q, k, v) if seen is None else (q, k[seen], v[seen])
        inputs = [*map(_readable, (*wrt, out, upstream)), sums[..., None], *_unpadded(bias, mask)]
        grads = [self._lying_as(x, x.shape[3])[1] for x in wrt]
        self._cudnn.run(_node, inputs, grads, (True, block.scale, *_bounds(block)))
        if seen is not None:
            for position, x in [(1, k), (2, v)]:
                part, grads[position] = grads[position], gpu.xp.zeros(x.shape, x.dtype)
                grads[position][seen] = part
        return grads

    def _lying_as(self, x: Array, width: int) -> tuple[Array, Array]:
        """A dense array, and a view of it whose heads and positions lie in the order of `x`'s."""
        batch, heads, length, _ = x.shape
        if 0 < x.strides[1] < x.strides[2]:
            dense = self._gpu.empty((batch, length, heads, width), x.dtype)
            return dense, dense.swapaxes(1, 2)
        dense = self._gpu.empty((batch, heads, length, width), x.dtype)
        return dense, dense

    def _bias(self, mask: Array | None) -> Array | None:
        """The mask as kernels/cuda/cudnn.cu hands it over, in rows that are padded to align."""
        if mask is None:
            return None
        *lead, keys = mask.shape
        bias = self._gpu.empty((*lead, -(-keys // 8) * 8), float32)
        self._gpu.launch.rows("attention_bias", mask.dtype, math.prod(lead), keys, bias, mask, keys)
        return bias

    def _trial(
        self, kind: _Kind
    ) -> tuple[Callable[[], Sequence[np.ndarray]], Sequence[np.ndarray]]:
        stored, upstream, block = _small_case(kind)
        (q, k, v), put = (x.astype(float32).swapaxes(1, 2) for x in stored), self._gpu.from_host
        wide = block
        if (mask := block.mask) is not None:
            wide, block = block._replace(mask=mask.astype(float32)), block._replace(mask=put(mask))
        out, top, total = blocks.attend(np, q, k, v, wide)
        operands = *(put(x).swapaxes(1, 2) for x in stored), block
        if not kind.backward:
            wanted = _comparable(out, top, total)
            return lambda: _comparable(*(x.get() for x in self._forward(*operands))), wanted
        wanted = blocks.attend_grad(np, q, k, v, wide, upstream.astype(float32), out, top, total)
        saved = [put(upstream), put(out.astype(kind.dtype))]
        if kind.mask is not None:
            saved += [put(top), put(total)]
        else:  # as forward leaves them
            saved += [put(top + np.log(total)), self._one]
        return lambda: [x.get() for x in self._backward(*operands, *saved)], wanted


def _small_case(kind: _Kind) -> tuple[list[np.ndarray], np.ndarray, Block]:
    """q, k and v with their heads inside their positions, an upstream gradient, and the block."""
    rng, queries, (width, value_width) = np.random.default_rng(0), 139, kind.widths
    keys, groups = queries + 21 * (kind.ahead != 0), 2 if kind.grouped else 4
    shapes = [(queries, 4, width), (keys, groups, width), (keys, groups, value_width)]
    shapes.append((4, queries, value_width))
    *stored, upstream = (rng.standard_normal((2, *each)).astype(kind.dtype) for each in shapes)
    mask = None
    if kind.mask is not None:
        lengths = (*(n if differs else 1 for n, differs in zip((2, 4, queries), kind.mask)), keys)
        mask = np.where(rng.random(lengths) < 0.2, -np.inf, rng.random(lengths))
        # With a limit ahead, the first queries see only these keys. Without one, a row does.
        low = mask[0, 0, -1] if kind.ahead is None else mask[0, 0, :, : keys - queries + 9]
        if kind.dtype == bfloat16:  # no float16 is so low
            low[...] = np.where(rng.random(low.shape) < 0.5, -_SWAMPING, -_SWAMPING / 3)
        if kind.ahead is not None:
            low[..., : keys - queries + 2] = -np.inf
        elif lengths[2] > 1:
            mask[0, 0, 3] = -np.inf
        mask = mask.astype(kind.dtype)
    reach = Reach(50 if kind.windowed else keys, keys if kind.ahead is None else keys - queries)
    shape, scale = (2, 4, queries, keys), 1.1 * width**-0.5  # a power of two would never round
    return stored, upstream, Block(shape, tuple(map(range, shape)), reach, scale, mask)


def _comparable(out: np.ndarray, top: np.ndarray, total: np.ndarray) -> Sequence[np.ndarray]:
    """The result, and each log-sum-exp with any mask that swamps it scaled down."""
    return out, np.where(top < -_SWAMPING / 4, top / _SWAMPING, top) + np.log(total)
