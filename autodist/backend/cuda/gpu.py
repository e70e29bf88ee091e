"""One GPU: its memory, its stream, and the buffers that MPI reads and fills."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from autodist.backend import host
from autodist.backend.base import Array, Backend, Fence, bad_id
from autodist.backend.cuda.blas import Blas
from autodist.backend.cuda.casts import CastsAhead
from autodist.backend.cuda.device import unusable
from autodist.backend.cuda.epilogue import BiasedProducts
from autodist.backend.cuda.grouped import GroupedProducts
from autodist.backend.cuda.launch import TABLE_WORDS, Launcher
from autodist.backend.cuda.pointwise import Pointwise
from autodist.layout.dtypes import DType, float32, is_float
from autodist.layout.placement import ReduceType

TICKETS = 1024
_CHECKSUM_SPAN = 512
_CHECKING_OPS = {1: "embedding", 2: "cross_entropy"}  # as `refuse_id` is called in kernels/


class Gpu(Backend):
    """What the kernels are written against. `CudaBackend` adds them, and `xp`."""

    device = "cuda"
    has_queue = True

    def __init__(self, cupy: Any) -> None:
        self.index = host.node.rank % cupy.cuda.runtime.getDeviceCount()
        self._use = cupy.cuda.Device(self.index).use
        self._use()
        try:
            self.blas = Blas(cupy)
        except ImportError as error:
            raise unusable(f"cuBLAS does not load: {str(error).strip()}") from None
        self.launch = Launcher(cupy)
        self.pointwise = Pointwise(cupy, self.launch)
        self.biased = BiasedProducts(cupy)
        self.grouped = GroupedProducts(cupy, self.blas)
        self.casts_ahead = CastsAhead(cupy.empty)
        self.tickets = cupy.zeros(TICKETS, np.uint32)
        """For `ends_last` in kernels/cuda/device.cuh."""
        self.constant = lru_cache(maxsize=256)(lambda make, *key: self.from_host(make(*key)))
        """`make(*key)`, a host array, kept on the device."""
        self._fault = cupy.zeros(3, np.uint64)
        self._unchecked = False

    def packed(self, array: Array | None, dtype: Any = None) -> Array:
        """`array` in C order, which is itself where it lies so already."""
        if array is None or (array.flags.c_contiguous and (dtype is None or dtype is array.dtype)):
            return array
        return array.astype(array.dtype if dtype is None else dtype, order="C", copy=False)

    def cast(self, array: Array, dtype: DType) -> Array:
        cast = self.pointwise.cast(array, dtype)
        return super().cast(array, dtype) if cast is None else cast

    def lowered(self, weight: Array, half: DType) -> Array:
        """The cast of a small float32 array, which Adam may have made."""
        ready = self.casts_ahead.take(weight, half)
        return self.cast(weight, half) if ready is None else ready

    def grouped_product(
        self, rows: Array, weights: Array, counts: Sequence[int], transposed: bool = False
    ) -> Array:
        out = self.grouped.product(rows, weights, counts, transposed)
        return super().grouped_product(rows, weights, counts, transposed) if out is None else out

    def grouped_outer(self, x: Array, y: Array, counts: Sequence[int]) -> Array:
        out = self.grouped.outer(x, y, counts)
        return super().grouped_outer(x, y, counts) if out is None else out

    def multiply_into(self, out: Array, x: Array, y: Array) -> None:
        if is_float(out.dtype) and x.dtype == y.dtype:
            self.blas.multiply(x, y, out)
        else:
            super().multiply_into(out, x, y)

    def fault(self) -> Array:
        """Where a kernel notes a bad id, so that nothing waits for the device to check one."""
        self._unchecked = True
        return self._fault

    def synchronize(self) -> None:
        """Waits for the device, and raises what its kernels found wrong."""
        self.xp.cuda.get_current_stream().synchronize()
        self.raise_fault()

    def fence(self) -> Fence:
        """Passing it raises what the kernels before it found wrong."""
        check = None
        if self._unchecked:
            self._unchecked = False
            words = self._pinned(self._fault.nbytes)
            check = partial(self._refuse, _bytes(self._fault).get(out=words, blocking=False))
        return _Event(self.xp.cuda, check)

    def from_host(self, array: np.ndarray) -> Array:
        self._use()  # a new thread, such as a data loader's, starts on GPU 0
        # CuPy copies it to pinned memory and queues the upload from there, so nothing waits.
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> np.ndarray:
        self.raise_fault()
        return array.get()

    def checksum(self, array: Array) -> int:
        if not array.size:
            return 0
        crc, size = self.full((1,), 2**32 - 1, np.dtype(np.uint32)), array.nbytes
        arguments = crc, _bytes(self.packed(array)), size, _CHECKSUM_SPAN
        self.launch.threads("checksum", float32, -(-size // _CHECKSUM_SPAN), *arguments)
        return int(self.to_host(crc)[0])

    def combine(self, kind: ReduceType, parts: Sequence[Array], out: Array = None) -> Array:
        first = parts[0]
        out = self.empty(first.shape, first.dtype) if out is None else out
        sums = kind is ReduceType.kRedSum and is_float(out.dtype)
        if not (sums and len(parts) <= TABLE_WORDS and out.flags.c_contiguous):
            return super().combine(kind, parts, out)
        parts = [self.packed(part) for part in parts]
        addresses = [part.data.ptr for part in parts]
        self.launch.quads("add_parts", out.dtype, out.size, out, addresses, len(parts), out.size)
        return out

    def outgoing(self, array: Array) -> Any:
        if not array.size:
            return np.empty(0, np.uint8)
        source = _bytes(self.packed(array))
        if self.cuda_aware_mpi:
            return source
        return source.get(out=self._pinned(source.size), blocking=False)

    def incoming(self, slot: Array) -> tuple[Any, Callable[[], None] | None]:
        if not slot.size:
            return np.empty(0, np.uint8), None
        if not self.cuda_aware_mpi:
            staged = self._pinned(slot.nbytes)
            values = staged.view(slot.dtype).reshape(slot.shape)
            # CuPy keeps a pinned source alive until the copy that `asarray` starts has ended.
            return staged, lambda: self.xp.copyto(slot, self.xp.asarray(values))
        # The pool hands out memory that queued kernels may still be using, hence the fence.
        landing = slot if slot.flags.c_contiguous else self.empty(slot.shape, slot.dtype)
        return _bytes(landing), None if landing is slot else partial(self.xp.copyto, slot, landing)

    def _pinned(self, nbytes: int) -> np.ndarray:
        return np.frombuffer(self.xp.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def raise_fault(self) -> None:
        if self._unchecked:
            self._unchecked = False
            self._refuse(self._fault.get())

    def _refuse(self, fault: np.ndarray) -> None:
        op, found, vocabulary = fault.view(np.int64).tolist()
        if op:
            self._fault.fill(0)
            raise bad_id(_CHECKING_OPS[op], found, vocabulary)


class _Event:
    def __init__(self, cuda: Any, check: Callable[[], None] | None) -> None:
        self._event, self._check = cuda.Event(disable_timing=True), check
        self._event.record(cuda.get_current_stream())

    def is_passed(self) -> bool:
        if not self._event.done:
            return False
        self._passed()
        return True

    def wait(self) -> None:
        self._event.synchronize()
        self._passed()

    def _passed(self) -> None:
        check, self._check = self._check, None
        if check is not None:
            check()


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
