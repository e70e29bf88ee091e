"""Batch, instance and group norms. `ops/nn/channel_norms.py` explains the operands."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from autodist.backend.base import Frame, Kernel
from autodist.backend.cpu.kernels import native
from autodist.backend.geometry import channels_of, elements_of_a_statistic
from autodist.layout.dtypes import DType
from autodist.layout.split import box_shape


def _cast(dtype: DType, *vectors: ndarray | None) -> list[ndarray | None]:
    return [each if each is None else np.asarray(each, dtype) for each in vectors]


def _moments(dtype: DType, frame: Frame, pooled: bool, members: int | None) -> Kernel | None:
    if (planes := channels_of(frame, pooled, members)) is None:
        return None
    count = elements_of_a_statistic(frame, pooled, members)

    def kernel(x: ndarray, centre: ndarray | None) -> Sequence[ndarray]:
        mean, variance = np.empty(frame.shape, dtype), np.empty(frame.shape, dtype)
        native.channel_moments(mean, variance, x, *_cast(dtype, centre), planes.batch, count)
        return mean, variance

    return kernel


def _norm(
    dtype: DType, frame: Frame, pooled: bool, members: int | None, own: bool
) -> Kernel | None:
    if (planes := channels_of(frame, pooled, members)) is None:
        return None

    def kernel(x: ndarray, *operands: ndarray | None) -> ndarray:
        *vectors, eps = operands
        out = np.empty(frame.shape, dtype)
        return native.channel_norm(out, x, *_cast(dtype, *vectors), eps, *planes)

    return kernel


def _sums(
    dtype: DType, frame: Frame, pooled: bool, members: int | None, own: bool
) -> Kernel | None:
    if (planes := channels_of(frame, pooled, members)) is None:
        return None
    shapes = list(map(box_shape, frame.output_boxes))
    sizes = planes.batch, planes.channels, elements_of_a_statistic(frame, pooled, members)

    def kernel(g: ndarray, x: ndarray, *operands: ndarray | None) -> Sequence[ndarray]:
        *vectors, eps = operands
        sums = [np.empty(shape, dtype) for shape in shapes]
        native.channel_norm_sums(*sums, g, x, *_cast(dtype, *vectors), eps, *sizes)
        return sums

    return kernel


def _grad(
    dtype: DType, frame: Frame, pooled: bool, members: int | None, own: bool
) -> Kernel | None:
    if (planes := channels_of(frame, pooled, members)) is None:
        return None

    def kernel(g: ndarray, x: ndarray, *operands: ndarray | None) -> ndarray:
        *vectors, eps = operands
        out = np.empty(frame.shape, dtype)
        return native.channel_norm_grad(out, g, x, *_cast(dtype, *vectors), eps, *planes)

    return kernel


PREPARERS: dict[str, Callable[..., Kernel | None]] = {
    "channel_moments": _moments,
    "channel_norm": _norm,
    "channel_norm_grad": _grad,
    "channel_norm_sums": _sums,
}
