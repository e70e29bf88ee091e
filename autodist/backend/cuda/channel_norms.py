"""Batch, instance and group norms, by `kernels/cuda/channel_norms.cu`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodist.backend.base import Array, Call, Kernel
from autodist.backend.cuda.gpu import TICKETS, Gpu
from autodist.backend.cuda.launch import BLOCK, QUAD, by_value
from autodist.backend.geometry import Channels, channels_of, elements_of_a_statistic
from autodist.layout.dtypes import accumulator, is_float
from autodist.layout.split import box_shape

_PART = 4 * QUAD * BLOCK
"""The fewest elements that are worth another block in a sum."""


class _Norm:
    """The kernels for one kind of call. Each has the operands of its op."""

    def __init__(self, gpu: Gpu, call: Call, channels: Channels) -> None:
        frame, pooled, members = call.frame, call.attrs["pooled"], call.attrs["members"]
        self._gpu, self._frame, self._dtype = gpu, frame, call.compute
        self._wide, shape = accumulator(call.compute), frame.local_shape(0)
        self._batch, self._units, self._parameters = channels
        members_here = members or shape[2]
        self._groups, self._size = self._units // members_here, math.prod(shape)
        self._count = elements_of_a_statistic(frame, pooled, members)
        planes = self._batch * self._units
        length = self._size // planes
        fields = planes, length, self._parameters, members_here, self._groups
        self._planes = by_value(np.array(fields, np.uint32))
        self._quads = planes * -(-length // QUAD)

    def moments(self, x: Array, centre: Array | None) -> Sequence[Array]:
        gpu, groups, parts = self._gpu, self._groups, self._parts(self._groups)
        results = [gpu.empty(self._frame.shape, self._wide) for _ in range(2)]
        shared = gpu.empty((groups, parts, 3), self._wide) if parts > 1 else None
        length = self._size // (self._batch * groups)
        arrays = *results, *self._full(x), *self._vectors(centre), shared, gpu.tickets
        sizes = self._batch, groups, length, parts, self._count
        # Several parts are long enough for whole blocks, which have a thread for each of them.
        width = self._size // (groups * parts)
        gpu.launch.rows("channel_moments", self._dtype, groups * parts, width, *arrays, *sizes)
        return results

    def norm(self, x: Array, *operands: Any) -> Array:
        return self._each_quad("channel_norm", self._full(x), *operands)

    def sums(self, g: Array, x: Array, *operands: Any) -> Sequence[Array]:
        gpu, parts, (*vectors, eps) = self._gpu, self._parts(self._units), operands
        weight, *statistics = self._vectors(*vectors)
        blocks, sizes = self._units * parts, (self._planes, self._batch, parts)
        shared = gpu.empty((blocks, 2), self._wide)
        arguments = shared, *self._full(g, x), *statistics, eps, *sizes
        gpu.launch.rows("channel_products", self._dtype, blocks, self._size // blocks, *arguments)
        results = [gpu.empty(box_shape(box), self._wide) for box in self._frame.output_boxes]
        totals, terms = self._parameters + self._groups, blocks // self._parameters
        arguments = *results, shared, weight, *sizes, self._count
        gpu.launch.rows("channel_totals", self._dtype, totals, terms * QUAD, *arguments)
        return results

    def grad(self, g: Array, x: Array, *operands: Any) -> Array:
        return self._each_quad("channel_norm_grad", self._full(g, x), *operands)

    def _each_quad(self, name: str, arrays: Sequence[Array], *operands: Any) -> Array:
        out, (*vectors, eps) = self._gpu.empty(self._frame.shape, self._dtype), operands
        arguments = out, *arrays, *self._vectors(*vectors), eps, self._planes
        self._gpu.launch.threads(name, self._dtype, self._quads, *arguments)
        return out

    def _parts(self, sums: int) -> int:
        """How many blocks share each of so many sums."""
        worth = self._size // (sums * _PART)
        return max(1, min(TICKETS // sums, BLOCK, worth))

    def _full(self, *arrays: Array) -> list[Array]:
        return [self._gpu.packed(x, self._dtype) for x in arrays]

    def _vectors(self, *arrays: Array | None) -> list[Array]:
        return [self._gpu.packed(x, self._wide) for x in arrays]


def _kernel(method: str, gpu: Gpu, call: Call) -> Kernel | None:
    channels = channels_of(call.frame, call.attrs["pooled"], call.attrs["members"])
    has_tensor_eps = method != "moments" and isinstance(call.operands[-1], np.dtype)
    fits = is_float(call.compute) and math.prod(call.frame.local_shape(0)) < 2**31
    if channels is None or has_tensor_eps or not fits:
        return None
    return getattr(_Norm(gpu, call, channels), method)


MAKERS: dict[str, Callable[[Gpu, Call], Kernel | None]] = {
    "channel_moments": partial(_kernel, "moments"),
    "channel_norm": partial(_kernel, "norm"),
    "channel_norm_grad": partial(_kernel, "grad"),
    "channel_norm_sums": partial(_kernel, "sums"),
}
