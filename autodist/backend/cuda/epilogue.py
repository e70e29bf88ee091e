"""Half-precision products that add their bias as they store, through cuBLASLt."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from functools import cache, partial
from typing import Any

import numpy as np

from autodist.backend.base import Array, Kernel
from autodist.backend.cuda.blas import DATA_TYPES
from autodist.backend.cuda.unbound import ALIGNMENT, Library, require_equal, trials
from autodist.layout.dtypes import DType

SIGNATURES: dict[str, list[Any]] = {
    "cublasLtCreate": [c_void_p],
    "cublasLtMatmulDescCreate": [c_void_p, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "cublasLtMatmulPreferenceCreate": [c_void_p],
    "cublasLtMatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "cublasLtMatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatrixLayoutDestroy": [c_void_p],
    "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}
# From cublasLt.h, which keeps these values in CUDA 12 and 13.
_FLOAT32, _COMPUTE_32F, _TRANSPOSED, _ADD_BIAS, _REDUCE_IN_FLOAT32 = 0, 68, 1, 4, 2
_TRANSA, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, range(5, 9)
_HEURISTIC_WORDS = 12
_WORKSPACE_BYTES = 2**25

Sizes = tuple[int, int, int]
"""The rows of the input, its width, and the output's width."""


def _new(library: Library, name: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    library(name, byref(made), *arguments)
    return made


def _describe(library: Library, operation: c_void_p, attribute: int, value: Any) -> None:
    library("cublasLtMatmulDescSetAttribute", operation, attribute, byref(value), sizeof(value))


def _limit(library: Library, limits: c_void_p, attribute: int, value: Any) -> None:
    library("cublasLtMatmulPreferenceSetAttribute", limits, attribute, byref(value), sizeof(value))


def descriptors(library: Library) -> tuple[c_void_p, c_void_p]:
    """The operation `A.T @ B + bias`, and what an algorithm for it may need and do."""
    operation = _new(library, "cublasLtMatmulDescCreate", _COMPUTE_32F, _FLOAT32)
    _describe(library, operation, _TRANSA, c_int(_TRANSPOSED))
    _describe(library, operation, _EPILOGUE, c_uint32(_ADD_BIAS))
    limits = _new(library, "cublasLtMatmulPreferenceCreate")
    _limit(library, limits, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    _limit(library, limits, _REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_FLOAT32))
    for attribute in _ALIGNMENTS:
        _limit(library, limits, attribute, c_uint32(ALIGNMENT))
    return operation, limits


class Layouts:
    """The weight, the input and the output. cuBLAS is column-major, and sees each transposed."""

    def __init__(self, library: Library, dtype: DType, rows: int, inner: int, width: int) -> None:
        sizes = (inner, width, inner), (inner, rows, inner), (width, rows, width)
        self.all = [
            _new(library, "cublasLtMatrixLayoutCreate", DATA_TYPES[dtype], *each) for each in sizes
        ]
        for layout in self.all:
            weakref.finalize(self, library, "cublasLtMatrixLayoutDestroy", layout).atexit = False


class BiasedProducts:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._trials = trials()
        self._workspace: Array = None
        self._one, self._zero = byref(ctypes.c_float(1)), byref(ctypes.c_float(0))

    def kernel(
        self, dtype: DType, sizes: Sizes, empty: Callable[[], Array], otherwise: Kernel
    ) -> Kernel:
        """`x @ weight.T + bias` into `empty()`. What cuBLASLt cannot take goes to `otherwise`."""
        if dtype.itemsize != 2 or sizes[1] % 8 or sizes[2] % 8:
            return otherwise
        plan = cache(partial(self._choose, dtype, sizes))
        allowed = partial(
            self._trials.allow, f"adding biases in {dtype}", partial(self._trial, dtype)
        )

        def kernel(x: Array, weight: Array, bias: Array) -> Array:
            addresses = x.data.ptr, weight.data.ptr, bias.data.ptr
            is_aligned = not (addresses[0] | addresses[1] | addresses[2]) % ALIGNMENT
            is_plain = (
                x.flags.c_contiguous and weight.flags.c_contiguous and bias.flags.c_contiguous
            )
            if not (is_aligned and is_plain and allowed() and (multiply := plan())):
                return otherwise(x, weight, bias)
            out = empty()
            multiply(*addresses, out.data.ptr)
            return out

        return kernel

    def _choose(self, dtype: DType, sizes: Sizes) -> Callable[[int, int, int, int], None] | None:
        """The product as a function of addresses. The heuristic runs nothing, so ranks with the
        same GPU and library choose alike."""
        library, layouts = self._library, Layouts(self._library, dtype, *sizes)
        algorithm, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int()
        head, workspace = (self._handle, self._operation), self._workspace.data.ptr
        # It reads nothing but the alignment of this address.
        _describe(library, self._operation, _BIAS_POINTER, c_void_p(ALIGNMENT))
        with suppress(RuntimeError):  # it has none for these sizes
            problem = *head, *layouts.all, layouts.all[-1], self._limits
            library("cublasLtMatmulAlgoGetHeuristic", *problem, 1, algorithm, byref(found))

        def multiply(x: int, weight: int, bias: int, out: int) -> None:
            of_weight, of_x, of_out = layouts.all
            _describe(library, self._operation, _BIAS_POINTER, c_void_p(bias))
            terms = self._one, weight, of_weight, x, of_x, self._zero, out, of_out, out, of_out
            stream = self._cupy.cuda.get_current_stream().ptr
            library("cublasLtMatmul", *head, *terms, algorithm, workspace, _WORKSPACE_BYTES, stream)

        return multiply if found.value else None

    def _trial(self, dtype: DType) -> None:
        rng, cupy = np.random.default_rng(0), self._cupy
        if self._workspace is None:
            self._library = Library(cupy.cuda.cublas.__file__, SIGNATURES)
            self._handle = _new(self._library, "cublasLtCreate")
            self._operation, self._limits = descriptors(self._library)
            self._workspace = cupy.empty(_WORKSPACE_BYTES, np.uint8)
        if (multiply := self._choose(dtype, (5, 16, 24))) is None:
            raise RuntimeError("it has no algorithm for a small case")
        x, weight, bias = (rng.integers(-2, 3, shape) for shape in [(5, 16), (24, 16), (24,)])
        arrays = [cupy.asarray(each.astype(dtype)) for each in (x, weight, bias, np.zeros((5, 24)))]
        multiply(*(each.data.ptr for each in arrays))
        require_equal(arrays[-1], x @ weight.T + bias)
