"""Triangles and diagonals."""

from typing import Unpack

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops.array import triangles
from autodist.ops.array.views import write
from autodist.ops.distributed.placing import clone
from autodist.ops.hints import DTypeLike, Number
from autodist.spellings.arguments import checked_dim
from autodist.spellings.deriving import in_place, method
from autodist.spellings.factories import placed
from autodist.spellings.indexing import fill_value as checked_filling
from autodist.spellings.options import Options, where_of
from autodist.spellings.promotion import dtype_of

__all__ = [
    "block_diag",
    "diag",
    "diag_embed",
    "diagflat",
    "diagonal",
    "diagonal_copy",
    "diagonal_scatter",
    "trace",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
]


@in_place
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above the given diagonal."""
    return ops.tril(input, diagonal)


@in_place
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below the given diagonal."""
    return ops.triu(input, diagonal)


def _indices(
    name: str, pairs: tuple[np.ndarray, ...], dtype: DTypeLike | None, options: Options
) -> Tensor:
    indices = ops.to_tensor(np.stack(pairs), dtype_of(dtype, dtypes.int64))
    return placed(indices, where_of(name, options))


def tril_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """The rows and the columns of the elements that `tril` keeps, of shape (2, count)."""
    return _indices("tril_indices", np.tril_indices(row, offset, col), dtype, options)


def triu_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """The rows and the columns of the elements that `triu` keeps, of shape (2, count)."""
    return _indices("triu_indices", np.triu_indices(row, offset, col), dtype, options)


def _plane(name: str, shape: tuple[int, ...], dim1: int, dim2: int, extra: int = 0) -> list[int]:
    dims = [checked_dim(name, dim, shape, extra) for dim in (dim1, dim2)]
    if dims[0] == dims[1]:
        raise ValueError(f"{name}: dim1 and dim2 both name dim {dims[0]}; give two dims.")
    return dims


@method
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonals across `dim1` and `dim2`, which become one last dim."""
    dims = _plane("diagonal", input.shape, dim1, dim2)
    return triangles.diagonal(ops.moveaxis(input, dims, (-2, -1)), offset=offset)


def diagonal_copy(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """`diagonal`, as a tensor of its own."""
    return clone(diagonal(input, offset, dim1, dim2))


@method
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """`input` with `src` where `diagonal` reads."""
    dims = _plane("diagonal_scatter", input.shape, dim1, dim2)
    matrices, values = ops.moveaxis(input, dims, (-2, -1)), ops.astype(src, input.dtype, copy=False)
    return clone(ops.moveaxis(triangles.with_diagonal(matrices, values, offset), (-2, -1), dims))


@method
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices across `dim1` and `dim2`, with the last dim of `input` on a diagonal."""
    if not input.ndim:
        raise ValueError("diag_embed: a 0-d tensor has no last dim; reshape it to (1,).")
    dims, size = _plane("diag_embed", input.shape, dim1, dim2, 1), input.shape[-1] + abs(offset)
    matrices = triangles.on_diagonal(input, size, size, offset, input.dtype.type(0).item())
    return clone(ops.moveaxis(matrices, (-2, -1), dims))


@method
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with this vector on the given diagonal, or that diagonal of this matrix."""
    if input.ndim not in (1, 2):
        raise ValueError(f"diag: got shape {input.shape}; expected a vector or a matrix.")
    return diag_embed(input, diagonal) if input.ndim == 1 else diagonal_copy(input, diagonal)


@method
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with `input`, flattened, on a diagonal."""
    return diag_embed(ops.reshape(input, -1), offset)


@method
def fill_diagonal_(input: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Fills the elements whose indices are all equal. With `wrap`, the diagonal of a tall matrix
    starts again after each gap of one row."""
    if input.ndim < 2 or (input.ndim > 2 and len(set(input.shape)) > 1):
        raise ValueError(
            f"fill_diagonal_: got shape {input.shape}; expected a matrix, or dims of one length."
        )
    value = checked_filling("fill_diagonal_", fill_value, input.dtype)
    first, *others = (
        ops.reshape(
            ops.arange(length, device=input.device), (length, *[1] * (input.ndim - 1 - dim))
        )
        for dim, length in enumerate(input.shape)
    )
    first = first % (input.shape[1] + 1) if wrap else first
    mask = first == others[0]
    for other in others[1:]:
        mask = mask & (first == other)
    return write(input, lambda x: ops.where(mask, value, x))


@method
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ValueError(f"trace: got shape {input.shape}; expected a matrix.")
    return ops.linalg.trace(input, dtype=None if dtypes.is_inexact(input.dtype) else dtypes.int64)


def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal. A vector or a number is one row."""
    if any(x.ndim > 2 for x in tensors):
        raise ValueError(f"block_diag: got shapes {[x.shape for x in tensors]}; expected matrices.")
    if not tensors:
        return ops.zeros((1, 0))
    blocks = [x if x.ndim == 2 else ops.reshape(x, (1, x.size)) for x in tensors]
    before, after, rows = 0, sum(x.shape[1] for x in blocks), []
    for x in blocks:
        after -= x.shape[1]
        rows.append(ops.pad(x, [(0, 0), (before, after)]))
        before += x.shape[1]
    return ops.concat(rows)
