"""Pools over up to three dims. `ops/nn/windows.py` explains `sweeps`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy import ndarray

from autodist.backend.base import Frame, Kernel
from autodist.backend.cpu.kernels import native
from autodist.backend.geometry import Sweeps, sweep_table, tap_dtype
from autodist.layout.dtypes import DType


def _pool(pool: Kernel, dtype: DType, frame: Frame, sweeps: Sweeps) -> Kernel | None:
    table = sweep_table(sweeps, frame.output_boxes[0], frame.input_boxes[0])
    return None if table is None else lambda x: pool(np.empty(frame.shape, dtype), x, table)


def _argmax(dtype: DType, frame: Frame, sweeps: Sweeps) -> Kernel | None:
    if (table := sweep_table(sweeps, frame.output_boxes[0], frame.input_boxes[0])) is None:
        return None
    stored = tap_dtype(sweeps)
    pool = native.window_argmax_1 if stored == np.uint8 else native.window_argmax_4

    def kernel(x: ndarray) -> Sequence[ndarray]:
        taps = np.empty(frame.shape, stored)
        return pool(np.empty(frame.shape, dtype), taps, x, table), taps

    return kernel


def _spread(dtype: DType, frame: Frame, sweeps: Sweeps) -> Kernel | None:
    if (table := sweep_table(sweeps, frame.input_boxes[0], frame.output_boxes[0])) is None:
        return None
    return lambda values: native.window_spread(np.empty(frame.shape, dtype), values, table)


def _put_at_taps(dtype: DType, frame: Frame, sweeps: Sweeps) -> Kernel | None:
    if (table := sweep_table(sweeps, frame.input_boxes[0], frame.output_boxes[0])) is None:
        return None

    def kernel(values: ndarray, taps: ndarray) -> ndarray:
        out = np.empty(frame.shape, dtype)
        if taps.dtype == np.uint8:
            return native.put_at_taps_1(out, values, taps, table)
        return native.put_at_taps_4(out, values, np.asarray(taps, np.int32), table)

    return kernel


KERNELS: dict[str, Kernel] = {
    "weighted_planes": native.weighted_planes,
    "weighted_rows": native.weighted_rows,
}
"""No ops have these names. Those that know the weights, in `ops/nn/resampling.py`, ask for them."""
PREPARERS: dict[str, Callable[..., Kernel | None]] = {
    "put_at_taps": _put_at_taps,
    "window_argmax": _argmax,
    "window_max": partial(_pool, native.window_max),
    "window_spread": _spread,
    "window_sum": partial(_pool, native.window_sum),
}
