"""Many small products of different sizes in one call of cuBLAS, for experts."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p
from functools import cached_property, partial
from typing import Any

import numpy as np

from autodist.backend.base import Array
from autodist.backend.cuda.blas import DATA_TYPES, Blas
from autodist.backend.cuda.unbound import ALIGNMENT, Library, require_equal, trials
from autodist.layout.dtypes import DType, accumulator

_FUNCTION = "cublasGemmGroupedBatchedEx"
_MATRICES = [c_void_p, c_int, c_void_p]
SIGNATURES: dict[str, list[Any]] = {
    _FUNCTION: [*[c_void_p] * 7, *_MATRICES * 2, c_void_p, *_MATRICES, c_int, c_void_p, c_int]
}
_KINDS = {dtype: f"grouped products in {dtype}" for dtype in DATA_TYPES}
_FEWEST = 3
"""The addresses take an upload, so fewer products save no launch."""
_MOST_FLOPS = 2**33
"""A larger product outlasts the host's call, and alone it gets the kernel that suits its size."""


class GroupedProducts:
    """Each method gives None where a product for each group would be better, or must do."""

    def __init__(self, cupy: Any, blas: Blas) -> None:
        self._cupy, self._blas = cupy, blas
        self._trials = trials()

    def product(self, rows: Array, weights: Array, counts: Sequence[int], flip: bool) -> Array:
        """As `Backend.grouped_product`."""
        takes = self._takes(rows, weights, counts, weights.shape[1] * weights.shape[2])
        return self._product(rows, weights, counts, flip) if takes else None

    def outer(self, x: Array, y: Array, counts: Sequence[int]) -> Array:
        """As `Backend.grouped_outer`."""
        takes = self._takes(x, y, counts, x.shape[1] * y.shape[1])
        return self._outer(x, y, counts) if takes else None

    def _takes(self, x: Array, y: Array, counts: Sequence[int], area: int) -> bool:
        groups = np.count_nonzero(counts)
        if groups < _FEWEST or not 0 < 2 * len(x) * area <= groups * _MOST_FLOPS:
            return False
        lengths = (*x.shape[1:], *y.shape[1:])
        starts = x.data.ptr, y.data.ptr, *(length * x.itemsize for length in lengths)
        is_plain = x.flags.c_contiguous and y.flags.c_contiguous and x.dtype == y.dtype
        fits = is_plain and x.dtype in DATA_TYPES and not any(at % ALIGNMENT for at in starts)
        return fits and self._trials.allow(_KINDS[x.dtype], partial(self._trial, x.dtype))

    def _product(self, rows: Array, weights: Array, counts: Sequence[int], flip: bool) -> Array:
        inner, width = rows.shape[1], weights.shape[1 if flip else 2]
        out = self._cupy.empty((len(rows), width), rows.dtype)
        groups, firsts, lengths = _runs(counts)
        places = _places((weights, groups), (rows, firsts), (out, firsts))
        sizes = width, lengths, inner
        self._multiply(rows.dtype, places, (flip, 0), sizes, (weights.shape[2], inner, width))
        return out

    def _outer(self, x: Array, y: Array, counts: Sequence[int]) -> Array:
        height, width = x.shape[1], y.shape[1]
        make = self._cupy.empty if all(counts) else self._cupy.zeros
        out = make((len(counts), height, width), x.dtype)
        groups, firsts, lengths = _runs(counts)
        places = _places((y, firsts), (x, firsts), (out, groups))
        self._multiply(x.dtype, places, (0, 1), (width, height, lengths), (width, height, width))
        return out

    def _multiply(self, dtype: DType, places: np.ndarray, *facts: Sequence[Any]) -> None:
        """`facts` are the two operations, m, n and k, and the three leading dims, in cuBLAS's
        column-major terms. Each is one number, or one for each product."""
        count, kind = places.shape[1], DATA_TYPES[dtype]
        table = np.ones((9, count), np.int32)  # the last row says that each group is one product
        for row, value in zip(table, (each for fact in facts for each in fact)):
            row[:] = value
        factors = np.zeros((2, count), accumulator(dtype))
        factors[0] = 1
        *head, lda, ldb, ldc, group_sizes = (row.ctypes.data for row in table)
        alphas, betas = (row.ctypes.data for row in factors)
        addresses = self._cupy.asarray(places)
        a, b, c = (addresses.data.ptr + row * places.strides[0] for row in range(3))
        matrices = alphas, a, kind, lda, b, kind, ldb, betas, c, kind, ldc
        tail = count, group_sizes, self._blas.compute_type(dtype)
        cuda = self._cupy.cuda  # its own bindings set the stream before each call
        cuda.cublas.setStream(self._blas.handle, cuda.get_current_stream().ptr)
        self._library(_FUNCTION, self._blas.handle, *head, *matrices, *tail)

    @cached_property
    def _library(self) -> Library:
        return Library(self._cupy.cuda.cublas.__file__, SIGNATURES)

    def _trial(self, dtype: DType) -> None:
        rng, counts = np.random.default_rng(0), [3, 0, 1, 5]
        shapes = (9, 16), (9, 8), (4, 16, 8)
        x, y, weights = given = [rng.integers(-2, 3, shape) for shape in shapes]
        chosen = np.repeat(np.eye(4, dtype=int), counts, 0)
        wanted = [
            np.einsum("rg,ri,gio->ro", chosen, x, weights),
            np.einsum("rg,ro,gio->ri", chosen, y, weights),
            np.einsum("rg,ri,ro->gio", chosen, x, y),
        ]
        x, y, weights = (self._cupy.asarray(each.astype(dtype)) for each in given)
        found = [self._product(x, weights, counts, False), self._product(y, weights, counts, True)]
        found.append(self._outer(x, y, counts))
        for pair in zip(found, wanted):
            require_equal(*pair)


def _runs(counts: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The groups that have rows, the first row of each, and how many."""
    lengths = np.asarray(counts, np.int64)
    groups = np.flatnonzero(lengths)
    return groups, (np.cumsum(lengths) - lengths)[groups], lengths[groups]


def _places(*indexed: tuple[Array, np.ndarray]) -> np.ndarray:
    """For each array, the addresses of these of its items."""
    return np.array([x.data.ptr + at * (x.nbytes // len(x)) for x, at in indexed], np.int64)
