"""Elementwise ops and casts in one launch each, by `kernels/cuda/pointwise.cu`."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from autodist.backend.base import Array, Call, Kernel
from autodist.backend.cuda.launch import BLOCK, QUAD, WARP, Launcher, by_value, kernel_text
from autodist.layout.dtypes import DType, accumulator, bool_, float32, float64, is_float
from autodist.layout.split import Shape

_OPERANDS, _DIMS, _QUADS = 5, 6, 2
_NUMBER, _FLAG = 1, 16
_ARRAYS = ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_KINDS = {np.dtype(name): kind for kind, name in enumerate(_ARRAYS, 2)}
_WALK_WORDS = 3 + _DIMS + _OPERANDS * _DIMS
_ZEROS = {dtype: [dtype.type()] * _OPERANDS for dtype in (float32, float64)}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

Description = tuple[DType, Shape, Shape] | None
"""An array's dtype, shape and strides; None for a number."""


@cache
def formulas() -> dict[str, int]:
    """The number of each formula."""
    names = re.findall(r"\bF\((\w+), \d\)", kernel_text("pointwise.cuh"))
    return {name: number for number, name in enumerate(names)}


class Plan(NamedTuple):
    """One kind of launch. The output is made in the shape `dense`, then transposed by `axes`."""

    form: int
    walk: np.ndarray
    grid: tuple[int]
    block: tuple[int]
    dense: Shape
    axes: tuple[int, ...] | None


def _steps(described: Description, shape: Shape) -> list[int]:
    """An operand's strides along the output's dims, in elements."""
    if described is None:
        return [0] * len(shape)
    dtype, lengths, strides = described
    own = [stride // dtype.itemsize * (n != 1) for n, stride in zip(lengths, strides)]
    return [0] * (len(shape) - len(own)) + own


def _memory_order(shape: Shape, steps: Sequence[Sequence[int]]) -> list[int]:
    """The output's dims from the outermost in: as in the first operand that is not broadcast."""
    long = [dim for dim, length in enumerate(shape) if length > 1]
    for own in steps:
        if all(own[dim] for dim in long):
            ranked = iter(sorted(long, key=lambda dim: -abs(own[dim])))
            return [next(ranked) if dim in long else dim for dim in range(len(shape))]
    return list(range(len(shape)))


def _merged(
    shape: Shape, order: Sequence[int], steps: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Lengths, and each operand's strides, from the innermost dim out and in the fewest dims."""
    lengths: list[int] = []
    merged: list[list[int]] = [[] for _ in steps]
    for dim in reversed(order):
        if shape[dim] == 1:
            continue
        if lengths and all(own[dim] == so[-1] * lengths[-1] for own, so in zip(steps, merged)):
            lengths[-1] *= shape[dim]
            continue
        lengths.append(shape[dim])
        for own, so_far in zip(steps, merged):
            so_far.append(own[dim])
    return (lengths, merged) if lengths else ([1], [[1] for _ in steps])


def plan(name: str, result: DType, shape: Shape, *operands: Description) -> Plan | None:
    """None if the operands' strides differ in too many dims."""
    steps = [_steps(each, shape) for each in operands]
    order = _memory_order(shape, steps)
    lengths, strides = _merged(shape, order, steps)
    if len(lengths) > _DIMS:
        return None
    size, dense = math.prod(shape), [math.prod(lengths[:dim]) for dim in range(len(lengths))]
    straddles = len(lengths) > 1 and lengths[0] % QUAD > 0
    codes = [formulas()[name], _KINDS[result] + _FLAG * straddles]
    for each, own in zip(operands, strides):
        codes.append(_NUMBER if each is None else _KINDS[each[0]] + _FLAG * (own != dense))
    form, words = int.from_bytes(bytes(codes), "little"), np.zeros(_WALK_WORDS, np.int64)
    words[:3] = form, size, len(lengths)
    for row, values in zip(words[3:].reshape(-1, _DIMS), [lengths, *strides]):
        row[: len(values)] = values
    threads = WARP if size <= WARP * QUAD * _QUADS else BLOCK
    blocks = -(-size // (threads * QUAD * _QUADS))
    axes = None if order == sorted(order) else tuple(map(order.index, range(len(order))))
    made = tuple(shape[dim] for dim in order)
    return Plan(form, by_value(words), (blocks,), (threads,), made, axes)


class Pointwise:
    """Runs the formulas. A result lies in memory as its operands do."""

    def __init__(self, cupy: Any, launch: Launcher) -> None:
        self._cupy, self._launch = cupy, launch
        self._ready = lru_cache(maxsize=4096)(self._prepare)

    def run(self, name: str, compute: DType, result: DType, shape: Shape, *operands: Any) -> Array:
        """Formula `name` in float32 or float64, of arrays that broadcast to `shape` and numbers."""
        if 0 in shape:
            return self._cupy.empty(shape, result)
        arrays: list[Any] = [None] * _OPERANDS
        numbers = _ZEROS[compute].copy()
        described: list[Description] = []
        for position, x in enumerate(operands):
            if isinstance(x, (int, float)):
                numbers[position] = compute.type(x)
                described.append(None)
            else:
                arrays[position] = x
                described.append((x.dtype, x.shape, x.strides))
        kernel, found = self._ready(name, compute, result, shape, *described)
        if found is None:
            stretch = partial(self._cupy.broadcast_to, shape=shape)
            alike = [x if y is None else stretch(x).copy() for x, y in zip(operands, arrays)]
            return self.run(name, compute, result, shape, *alike)
        out = self._cupy.empty(found.dense, result)
        kernel(found.grid, found.block, (out, *arrays, *numbers, found.walk))
        return out if found.axes is None else out.transpose(found.axes)

    def _prepare(self, name: str, compute: DType, *output_and_operands: Any) -> tuple[Any, Any]:
        found = plan(name, *output_and_operands)
        define = found and f"-DAD_FORM={found.form}ULL"
        return define and self._launch.variant("elementwise", compute, define), found

    def cast(self, array: Array, dtype: DType) -> Array | None:
        """A copy of `array` in `dtype`, if a formula makes that cast."""
        compute = _cast_through(array.dtype, dtype)
        return None if compute is None else self.run("positive", compute, dtype, array.shape, array)

    def kernel(self, name: str, call: Call) -> Kernel | None:
        """The kernel for this call of op `name`, if it has a formula."""
        frame, compute = call.frame, accumulator(call.compute)
        stored = [each for each in call.operands if isinstance(each, np.dtype)]
        if name in ("astype", "lower"):
            fits = stored and frame.dtype == call.attrs["dtype"]
            through = _cast_through(stored[0], frame.dtype) if fits else None
            if through is None:
                return None
            return partial(self.run, "positive", through, frame.dtype, frame.shape)
        if name not in formulas() or name == "positive" or not is_float(compute):
            return None
        if not all(each in _KINDS for each in stored) or complex in call.operands:
            return None
        if name == "where" and np.dtype(call.operands[0]) != bool_:
            return None
        if name == "pow" and not isinstance(call.operands[1], np.dtype):
            name = "number_pow"
        name = f"tanh_{name}" if call.attrs.get("tanh") else name
        run = partial(self.run, name, compute, frame.dtype, frame.shape)
        if name == "bessel_i":
            return lambda x: run(x, call.attrs["order"], call.attrs["scaled"])
        if name == "clip":
            return partial(_clip, run)
        if name in _COMPARISONS and compute != call.compute:
            return partial(_compare_halves, run, call.compute)
        return run


@cache
def _cast_through(source: DType, target: DType) -> DType | None:
    """The dtype in which a cast computes. None for one that would round twice on its way."""
    if source == target or source not in _KINDS or not is_float(target):
        return None
    if target == float64 or (source, target) == (float64, float32):
        return float64
    return float32 if target == float32 or source == float32 or source.itemsize <= 2 else None


def _clip(run: Callable[..., Array], x: Any, low: Any, high: Any) -> Array:
    return run(x, -math.inf if low is None else low, math.inf if high is None else high)


def _compare_halves(run: Callable[..., Array], half: DType, *pair: Any) -> Array:
    """A number is rounded to the half precision of the array that it meets."""
    return run(*[float(half.type(float(x))) if isinstance(x, int | float) else x for x in pair])
