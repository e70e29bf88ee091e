"""The sum and the maximum of sliding windows, which are never unfolded. Every dim may be cut."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.backend.geometry import tap_count, tap_dtype
from autodist.backend.indices import refuse_indices
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.spec import Spec
from autodist.ops.array.creation import arange
from autodist.ops.array.elementwise import where
from autodist.ops.array.lookup import gather
from autodist.ops.array.positions import along
from autodist.ops.array.reduction_ops import sum_over
from autodist.ops.array.shape import expand_dims, reshape
from autodist.ops.nn.windows import (
    SAMPLE_SWEEPS,
    Sweep,
    Sweeps,
    halos,
    landings,
    over_rows,
    unfold,
)
from autodist.ops.rules import ORDERED
from autodist.plan.signature import Signature


def _pool_rule(x: Spec, *pooled: Spec, sweeps: Sweeps) -> Signature:
    dims = range(x.ndim)
    shape = (*x.shape[: -len(sweeps)], *(Sweep(*each).stops for each in sweeps))
    return Signature([dims] * (1 + len(pooled)), [dims], [shape], windows=halos(sweeps, x.ndim))


def _sum_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> Array:
    out = xp.zeros(frame.shape, x.dtype)
    for _, windows, rows in landings(sweeps, frame.output_boxes[0], frame.input_boxes[0]):
        out[windows] += x[rows]
    return out


def _spread_rule(*pooled: Spec, sweeps: Sweeps) -> Signature:
    ndim, windows = pooled[0].ndim, {}
    shape = (*pooled[0].shape[: -len(sweeps)], *(Sweep(*each).length for each in sweeps))
    for operand in range(len(pooled)):
        windows.update(over_rows(sweeps, ndim, operand))
    return Signature([range(ndim)] * len(pooled), [range(ndim)], [shape], windows=windows)


def _spread_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> Array:
    out = xp.zeros(frame.shape, x.dtype)
    for _, windows, rows in landings(sweeps, frame.input_boxes[0], frame.output_boxes[0]):
        out[rows] += x[windows]
    return out


_IMAGE = Draw((2, 7, 4))
window_sum = Op(
    "window_sum",
    "x",
    rule=_pool_rule,
    kernel=_sum_kernel,
    vjp={"x": lambda g, sweeps: _window_spread(g, sweeps=sweeps)},
    linear=ADDITIVE,
    samples=(Sample(_IMAGE, sweeps=SAMPLE_SWEEPS),),
)
_window_spread = Op(
    "window_spread",
    "x",
    rule=_spread_rule,
    kernel=_spread_kernel,
    vjp={"x": lambda g, sweeps: window_sum(g, sweeps=sweeps)},
    linear=ADDITIVE,
    samples=(Sample(Draw((2, 4, 2)), sweeps=SAMPLE_SWEEPS),),
)


def _max_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> Array:
    lowest: float = -math.inf
    if not dtypes.is_float(x.dtype):
        lowest = np.iinfo(x.dtype).min if dtypes.is_integer(x.dtype) else False
    out = xp.full(frame.shape, lowest, x.dtype)
    for _, windows, rows in landings(sweeps, frame.output_boxes[0], frame.input_boxes[0]):
        part = out[windows]
        xp.maximum(part, x[rows], out=part)
    return out


window_max = Op(
    "window_max",
    "x",
    rule=_pool_rule,
    kernel=_max_kernel,
    vjp={
        "x": lambda g, x, out, sweeps: _put_at_taps(
            g, first_tap(x, out, sweeps=sweeps), sweeps=sweeps
        )
    },
    dtypes=ORDERED.guarding("max_pool"),
    samples=(
        Sample(_IMAGE, sweeps=SAMPLE_SWEEPS),
        Sample(Draw((2, 7), -9, 9, "int64"), sweeps=SAMPLE_SWEEPS[:1]),
    ),
)


def _tap_dtypes(dtype: DType, sweeps: Sweeps) -> Sequence[DType]:
    return dtype, tap_dtype(sweeps)


def _first_tap_kernel(xp: Any, x: Array, peaks: Array, sweeps: Sweeps, frame: Frame) -> Array:
    # Earlier taps score higher. A maximum of scores is faster than writing through a mask.
    count, scores = tap_count(sweeps), xp.zeros(frame.shape, frame.dtype)
    for tap, windows, rows in landings(sweeps, frame.output_boxes[0], frame.input_boxes[0]):
        values, best = x[rows], scores[windows]
        attains = (values == peaks[windows]) | (values != values)
        xp.maximum(best, attains.astype(frame.dtype) * (count - tap), out=best)
    return count - scores


first_tap = Op(
    "first_tap", "x peaks", rule=_pool_rule, kernel=_first_tap_kernel, dtypes=_tap_dtypes
)
"""The first tap of each window that holds its peak or NaN. If the window is all padding, the
number of taps."""


def _argmax_rule(x: Spec, sweeps: Sweeps) -> Signature:
    pooled = _pool_rule(x, sweeps=sweeps)
    assert pooled.shapes is not None
    return replace(pooled, outputs=[*pooled.outputs] * 2, shapes=[*pooled.shapes] * 2)


def _argmax_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> tuple[Array, Array]:
    peaks, stored = _max_kernel(xp, x, sweeps, frame), tap_dtype(sweeps)
    return peaks, _first_tap_kernel(xp, x, peaks, sweeps, frame._replace(dtype=stored))


def _argmax_dtypes(dtype: DType, sweeps: Sweeps) -> Sequence[DType]:
    ORDERED.require("max_pool", dtype)
    return dtype, *_tap_dtypes(dtype, sweeps)


window_argmax = Op(
    "window_argmax",
    "x",
    rule=_argmax_rule,
    kernel=_argmax_kernel,
    vjp={"x": lambda g, taps, sweeps: _put_at_taps(g, taps, sweeps=sweeps)},
    dtypes=_argmax_dtypes,
    outputs="peaks taps",
    samples=(
        Sample(_IMAGE, sweeps=SAMPLE_SWEEPS),
        Sample(Draw((2, 7), -2, 2, "int64"), sweeps=SAMPLE_SWEEPS[:1]),
    ),
)
"""`window_max` and `first_tap` in one pass. Backward needs the taps alone."""


def _put_kernel(xp: Any, values: Array, taps: Array, sweeps: Sweeps, frame: Frame) -> Array:
    out = xp.zeros(frame.shape, values.dtype)
    for tap, windows, rows in landings(sweeps, frame.input_boxes[0], frame.output_boxes[0]):
        out[rows] += xp.where(taps[windows] == tap, values[windows], 0)
    return out


def _put_vjp(g: Tensor, taps: Tensor, sweeps: Sweeps) -> Tensor:
    lead = g.ndim - len(sweeps)
    numbers = reshape(arange(tap_count(sweeps), device=g.device), (-1, *[1] * len(sweeps)))
    chosen = where(numbers == expand_dims(taps, lead), unfold(g, sweeps=sweeps, lowest=False), 0)
    return sum_over(chosen, axes=(lead,), keepdims=False)


_put_at_taps = Op(
    "put_at_taps",
    "values taps",
    rule=_spread_rule,
    kernel=_put_kernel,
    vjp={"values": _put_vjp},
    aside="taps",
    samples=(Sample(Draw((2, 4, 2)), Draw((2, 4, 2), 0, 6, "int32"), sweeps=SAMPLE_SWEEPS),),
)


def _unpool_rule(x: Spec, ids: Spec, length: int) -> Signature:
    dims = [*range(x.ndim - 1), None]
    return Signature([dims, dims], [dims], [(*x.shape[:-1], length)])


def _unpool_kernel(xp: Any, x: Array, ids: Array, length: int, frame: Frame) -> Array:
    refuse_indices(ids, length, 0)
    planes = math.prod(x.shape[:-1])
    slots = ids.reshape(planes, x.shape[-1]) + xp.arange(planes)[:, None] * length
    # Of several writers the last wins, on any device. CuPy has no atomic maximum of int64.
    writers = xp.zeros(planes * length, np.uint64)
    xp.maximum.at(writers, slots.reshape(-1), xp.arange(1, x.size + 1, dtype=np.uint64))
    values = xp.concatenate([xp.zeros(1, x.dtype), x.reshape(-1)])
    return values[writers.astype(dtypes.int64)].reshape(frame.shape)


unpool = Op(
    "unpool",
    "x ids",
    rule=_unpool_rule,
    kernel=_unpool_kernel,
    vjp={"x": lambda g, ids: gather(g, ids, axis=0, pattern=along(g.ndim - 1, g.ndim))},
    aside="ids",
    exact=True,
    samples=(Sample(Draw((5, 3, 1)), Draw((5, 3, 1), 0, 4, "int64"), length=4),),
)
"""Zeros with a last dim of `length`, and `x` written at `ids` along it. As in PyTorch, elements
that name one place each get its gradient."""
