"""A rank's part of a channel norm or a pool, as the CPU's and the GPU's kernels see it.

`ops/nn/channel_norms.py` and `ops/nn/windows.py` explain the attributes.
"""

import math
from typing import NamedTuple

import numpy as np

from autodist.backend.base import Frame
from autodist.layout.dtypes import DType, int64
from autodist.layout.split import Box, box_shape

Sweeps = tuple[tuple[int, ...], ...]
"""The fields of a `Sweep` of `ops/nn/windows.py` for each spatial dim."""


class Channels(NamedTuple):
    """A norm's input. A norm of each sample counts every sample's channels, in a batch of 1."""

    batch: int
    channels: int
    parameters: int


def channels_of(frame: Frame, pooled: bool, members: int | None) -> Channels | None:
    """None if the part is empty."""
    shape = box_shape(frame.input_boxes[0])
    parameters = math.prod(shape[1 : 2 if members else 3])
    if 0 in shape:
        return None
    if pooled:
        return Channels(shape[0], parameters, parameters)
    return Channels(1, shape[0] * parameters, parameters)


def elements_of_a_statistic(frame: Frame, pooled: bool, members: int | None) -> int:
    """How many elements, over all ranks, have one statistic."""
    batch, _, *rest = frame.input_shapes[0]
    return math.prod(rest) * (members or 1) * (batch if pooled else 1)


def tap_count(sweeps: Sweeps) -> int:
    """How many elements a window has."""
    return math.prod(size for _, size, *_ in sweeps)


def tap_dtype(sweeps: Sweeps) -> DType:
    """One that holds each tap's number, and their count."""
    return np.dtype("uint8" if tap_count(sweeps) < 256 else "int32")


def sweep_table(sweeps: Sweeps, windows: Box, rows: Box) -> np.ndarray | None:
    """The fields of the kernels' `Sweep` for three dims, if they can describe this part."""
    count = len(sweeps)
    if count > 3 or 0 in box_shape(windows) + box_shape(rows):
        return None
    table = [(1, 1, 1, 0, 1, 1)] * (3 - count)
    for sweep, stops, own in zip(sweeps, windows[-count:], rows[-count:]):
        _, size, stride, dilation, before, _ = sweep
        offset = stops.start * stride - before - own.start
        table.append((size, stride, dilation, offset, len(own), len(stops)))
    return np.array(table, int64)
