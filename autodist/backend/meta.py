"""The meta device: buffers that have a size and no memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from autodist.backend.base import Array, Backend, Frame, Kernel
from autodist.layout.dtypes import DType, bool_
from autodist.layout.split import Shape

planning: ContextVar[Callable[["Storage"], None] | None] = ContextVar("planning", default=None)
"""During a dry run, what is told of each allocation. Every device is then the meta device."""


class Storage:
    """The memory that a real buffer would take. Views share it, and it dies with the last."""

    __slots__ = ("__weakref__", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        if (allocated := planning.get()) is not None:
            allocated(self)


class MetaArray:
    """Stands where a buffer would."""

    __slots__ = ("__weakref__", "dtype", "shape", "storage")

    def __init__(self, shape: Shape, dtype: DType, storage: Storage | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.storage = storage or Storage(self.nbytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, shape: Shape) -> "MetaArray":
        return MetaArray(shape, self.dtype, self.storage)


def _view(x: MetaArray, *_: MetaArray, frame: Frame) -> MetaArray:
    shares = x is not None and x.dtype == frame.dtype
    return x.view(frame.shape) if shares else MetaArray(frame.shape, frame.dtype)


def _reshape(x: MetaArray, frame: Frame) -> MetaArray:
    stretched = x.nbytes > x.storage.nbytes
    return MetaArray(frame.shape, x.dtype) if stretched else x.view(frame.shape)


def _compact(x: MetaArray, frame: Frame) -> MetaArray:
    return MetaArray(x.shape, x.dtype) if x.storage.nbytes > x.nbytes else x


def _adam(*operands: Any, frame: Frame) -> list[MetaArray]:
    arrays = [each for each in operands if isinstance(each, MetaArray)]
    return [array for index, array in enumerate(arrays) if index % 4 != 1]


_VIEWS = "astype broadcast_to detach from_local frozen_rows permute_dims slice to_local"
VIEWS = _VIEWS.split()
"""The ops whose result shares the first operand's memory, if it has the same dtype."""
_SHARING: dict[str, Kernel] = {
    **dict.fromkeys(VIEWS, _view),
    "reshape": _reshape,
    "reshard": _compact,
    "adam": _adam,
    "finish_reshard": lambda flight, frame: flight.land(),
    "gathered": lambda shard, whole, frame: whole,
}


class MetaBackend(Backend):
    """Computes nothing. Its kernels say which results share an operand's memory."""

    device = "meta"

    def fused(self, name: str, dtype: DType) -> Kernel | None:
        return _SHARING.get(name)

    def from_host(self, array: np.ndarray) -> Array:
        return self.empty(array.shape, array.dtype)

    def to_host(self, array: Array) -> np.ndarray:
        if planning.get() is None:
            raise RuntimeError('a tensor on the "meta" device has no values; use "cpu" or "cuda".')
        # One can be divided by and has a logarithm, and False ends a loop.
        return np.broadcast_to(np.asarray(array.dtype != bool_, array.dtype), array.shape)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return MetaArray(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.empty(shape, dtype)

    def cast(self, array: Array, dtype: DType) -> Array:
        return self.empty(array.shape, dtype)

    def _runs(self, counts: Sequence[int]) -> Iterable[tuple[int, slice]]:
        return ()
