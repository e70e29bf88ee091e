"""What the rest of the runtime asks of a device."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from operator import methodcaller
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from autodist.layout.dtypes import DType, accumulator, float64, int64, is_inexact
from autodist.layout.placement import ReduceType
from autodist.layout.split import Box, Shape, box_shape

Array: TypeAlias = Any
"""A buffer on some device: a NumPy array, a CuPy array or a `MetaArray`."""
Kernel: TypeAlias = Callable[..., Any]

_COMBINERS = {
    ReduceType.kRedSum: "add",
    ReduceType.kRedAvg: "add",
    ReduceType.kRedProd: "multiply",
    ReduceType.kRedMax: "maximum",
    ReduceType.kRedMin: "minimum",
    ReduceType.kRedAny: "logical_or",
    ReduceType.kRedAll: "logical_and",
}


class Frame(NamedTuple):
    """Where a kernel's local arrays lie in the global tensors. Scalar operands have no dims."""

    input_shapes: tuple[Shape, ...]
    input_boxes: tuple[Box, ...]
    output_shapes: tuple[Shape, ...]
    output_boxes: tuple[Box, ...]
    dtype: DType
    """The dtype of the first output."""
    shape: Shape
    """The local shape of the first output."""

    def local_shape(self, position: int) -> Shape:
        """The shape of an operand's part."""
        return box_shape(self.input_boxes[position])


Operand: TypeAlias = DType | type | None
"""The dtype of an operand's buffer, or a scalar's type."""


class Call(NamedTuple):
    """One kind of call of an op, as a kernel meets it."""

    operands: Sequence[Operand]
    compute: DType
    """The dtype that the operands promote to."""
    frame: Frame
    attrs: Mapping[str, Any]


class Fence(Protocol):
    """A point in a device's queue."""

    def is_passed(self) -> bool: ...

    def wait(self) -> None: ...


class Backend:
    """A device. The defaults are written against `xp`, its NumPy-like namespace."""

    device: str
    xp: Any
    index = 0
    """Which of the node's devices of this kind it is."""
    has_queue = False
    """Whether the host runs ahead of it, so that MPI must keep behind a `fence`."""
    cuda_aware_mpi = False
    """Whether MPI takes CUDA buffers. All ranks set it alike as the job starts."""

    def fused(self, name: str, dtype: DType) -> Kernel | None:
        """A faster kernel for op `name` computing in `dtype`, if this device has one.

        It takes the arguments of the op's own kernel, less `xp`.
        """
        return None

    def direct(self, name: str, call: Call) -> Kernel | None:
        """A kernel for this call of op `name` that needs no cast before or after it, if there is
        one. It comes before `prepared`."""
        return None

    def prepared(
        self, name: str, dtype: DType, frame: Frame, attrs: Mapping[str, Any]
    ) -> Kernel | None:
        """A kernel made for just this call of op `name`, if there is one. It comes before `fused`.

        Only the operands that the op sets aside may be scalars. It gives arrays of `dtype`, so
        that nothing need wrap it.
        """
        if name == "gathered":
            return lambda shard, whole: whole
        if name == "permute_dims":
            return methodcaller("transpose", attrs["axes"])
        if name == "reshape":  # unless its window holds more than this rank's part
            whole = math.prod(box_shape(frame.input_boxes[0])) == math.prod(frame.shape)
            return methodcaller("reshape", frame.shape) if whole else None
        return None

    def on_library(self, name: str, call: Call, own: Kernel, reference: Kernel) -> Kernel:
        """`own`, the kernel so far, or one that puts a vendor's library before it.

        `reference` is the op's declared kernel, against which the library is first tried.
        """
        return own

    def from_host(self, array: np.ndarray) -> Array:
        """The array on this device. It may share memory with `array`."""
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> np.ndarray:
        """The array in host memory. It may share memory with `array`."""
        return array

    def checksum(self, array: Array) -> int:
        """The CRC-32 of the array's bytes in C order."""
        return zlib.crc32(self.to_host(array).tobytes())

    def synchronize(self) -> None:
        """Returns once the device has done all that it was given."""

    def fence(self) -> Fence | None:
        """The end of what the device has been given so far, if it has a queue."""
        return None

    def raise_fault(self) -> None:
        """Raises what earlier kernels found wrong, such as a bad id. It may have to wait."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.xp.empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype)

    @np.errstate(all="ignore")
    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype)

    def in_dtype(self, array: Array | None, dtype: DType) -> Array:
        """`array` itself, unless it must be cast."""
        return array if array is None or array.dtype == dtype else self.cast(array, dtype)

    @np.errstate(all="ignore")
    def combine(self, kind: ReduceType, parts: Sequence[Array], out: Array = None) -> Array:
        """Reduces two or more parts in their order. `out` may be one of the first two."""
        xp, dtype = self.xp, parts[0].dtype
        wide = accumulator(dtype)
        if kind is ReduceType.kRedAvg and not is_inexact(dtype):
            return _stored(_integer_mean(parts), dtype, out)
        if kind is ReduceType.kRedAvg:
            wide = np.promote_types(wide, float64)
        combiner = getattr(xp, _COMBINERS[kind])
        total = out if out is not None and wide == dtype else xp.empty(parts[0].shape, wide)
        combiner(parts[0].astype(wide, copy=False), parts[1].astype(wide, copy=False), out=total)
        for part in parts[2:]:
            combiner(total, part.astype(wide, copy=False), out=total)
        if kind is ReduceType.kRedAvg:
            total /= len(parts)
        return _stored(total, dtype, out)

    def grouped_product(
        self, rows: Array, weights: Array, counts: Sequence[int], transposed: bool = False
    ) -> Array:
        """The first `counts[0]` rows times `weights[0]`, the next times `weights[1]`, and so on."""
        out = self.empty((rows.shape[0], weights.shape[1 if transposed else 2]), rows.dtype)
        for group, run in self._runs(counts):
            self.multiply_into(
                out[run], rows[run], weights[group].T if transposed else weights[group]
            )
        return out

    def grouped_outer(self, x: Array, y: Array, counts: Sequence[int]) -> Array:
        """`x.T @ y` over each of the same runs of rows, which is zero for an empty one."""
        out = self.empty((len(counts), x.shape[1], y.shape[1]), x.dtype)
        for group, run in self._runs(counts):
            self.multiply_into(out[group], x[run].T, y[run])
        return out

    def _runs(self, counts: Sequence[int]) -> Iterable[tuple[int, slice]]:
        return enumerate(runs_of(counts))

    def multiply_into(self, out: Array, x: Array, y: Array) -> None:
        """Writes the product of two matrices to a contiguous third."""
        wide = accumulator(x.dtype)
        out[...] = x.astype(wide, copy=False) @ y.astype(wide, copy=False)

    def copy_into(self, target: Array, source: Array) -> None:
        """Copies a block to another of its shape and dtype."""
        target[...] = source

    def outgoing(self, array: Array) -> Any:
        """The array's values in C order, as flat bytes that MPI may read after the next `fence`."""
        if not array.flags.c_contiguous:
            array, block = np.empty(array.shape, array.dtype), array
            self.copy_into(array, block)
        return array.reshape(-1).view(np.uint8)

    def incoming(self, slot: Array) -> tuple[Any, Callable[[], None] | None]:
        """Flat bytes for MPI to fill after the next `fence`, and what then puts them into `slot`,
        if needed."""
        if slot.flags.c_contiguous:
            return slot.reshape(-1).view(np.uint8), None
        packed = np.empty(slot.shape, slot.dtype)
        return packed.reshape(-1).view(np.uint8), lambda: self.copy_into(slot, packed)


def runs_of(counts: Sequence[int]) -> Iterable[slice]:
    """Consecutive slices of these lengths."""
    return starmap(slice, pairwise(accumulate(counts, initial=0)))


def bad_id(op: str, found: int, vocabulary: int) -> IndexError:
    return IndexError(
        f"{op}: id {found} is out of range for a vocabulary of {vocabulary}; ids run from 0 to "
        f"{vocabulary - 1}. Check the tokenizer, or enlarge the vocabulary."
    )


def _integer_mean(parts: Sequence[Array]) -> Array:
    """Rounded down, with no sum that could overflow."""
    count = len(parts)
    wide = [part.astype(part.dtype if part.dtype.itemsize == 8 else int64) for part in parts]
    return sum(part // count for part in wide) + sum(part % count for part in wide) // count


def _stored(total: Array, dtype: DType, out: Array) -> Array:
    if out is None or out is total:
        return total.astype(dtype, copy=False)
    out[...] = total
    return out


def adam_coefficients(
    rate: float, beta1: float, beta2: float, eps: float, decay: float, l2: float, step: int
) -> tuple[float, ...]:
    """The fields of `Adam` in kernels/formulas.h, in order."""
    stride, correction = rate / (1 - beta1**step), (1 - beta2**step) ** -0.5
    return 1 - rate * decay, stride, correction, 1 - beta1, beta2, 1 - beta2, eps, l2
