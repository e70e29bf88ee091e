"""Pools over up to three dims, by `kernels/cuda/pools.cu`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodist.backend.base import Array, Call, Kernel
from autodist.backend.cuda.gpu import Gpu
from autodist.backend.cuda.launch import by_value
from autodist.backend.geometry import sweep_table, tap_dtype
from autodist.layout.dtypes import is_float


def _launcher(name: str, gpu: Gpu, call: Call) -> Kernel | None:
    """Runs kernel `name` on an array and on what the kernel takes before that."""
    frame, dtype = call.frame, call.frame.dtype
    given, made = frame.input_boxes[0], frame.output_boxes[0]
    stops, rows = (given, made) if name == "window_spread" else (made, given)
    table = sweep_table(call.attrs["sweeps"], stops, rows)
    size = math.prod(frame.shape)
    if table is None or not is_float(dtype):
        return None
    if max(size, math.prod(frame.local_shape(0)), np.abs(table).max()) >= 2**30:
        return None
    windows = by_value(table.astype(np.int32).reshape(-1))

    def run(x: Array, *taps: Array | None) -> Array:
        out = gpu.empty(frame.shape, dtype)
        gpu.launch.threads(name, dtype, size, out, *taps, gpu.packed(x, dtype), size, windows)
        return out

    return run


def _without_taps(name: str, gpu: Gpu, call: Call) -> Kernel | None:
    run = _launcher(name, gpu, call)
    return run and (lambda x: run(x, None, None))


def _narrow_or_wide(gpu: Gpu, taps: Array) -> tuple[Any, Any]:
    if taps.dtype == np.uint8:
        return gpu.packed(taps), None
    return None, gpu.packed(taps, np.dtype(np.int32))


def _argmax(gpu: Gpu, call: Call) -> Kernel | None:
    if (run := _launcher("window_max", gpu, call)) is None:
        return None
    stored = tap_dtype(call.attrs["sweeps"])

    def kernel(x: Array) -> Sequence[Array]:
        taps = gpu.empty(call.frame.shape, stored)
        return run(x, *_narrow_or_wide(gpu, taps)), taps

    return kernel


def _put_at_taps(gpu: Gpu, call: Call) -> Kernel | None:
    run = _launcher("window_spread", gpu, call)
    return run and (lambda values, taps: run(values, *_narrow_or_wide(gpu, taps)))


MAKERS: dict[str, Callable[[Gpu, Call], Kernel | None]] = {
    "put_at_taps": _put_at_taps,
    "window_argmax": _argmax,
    "window_max": partial(_without_taps, "window_max"),
    "window_spread": partial(_without_taps, "window_spread"),
    "window_sum": partial(_launcher, "window_sum"),
}
