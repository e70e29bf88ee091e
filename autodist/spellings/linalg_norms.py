"""Norms and distances. `__all__` holds those that lie directly in `autodist.torch`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from autodist import ops
from autodist.core.modes import autocast
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops.array.reduction import root
from autodist.ops.hints import DTypeLike
from autodist.spellings.arguments import checked_dim, checked_dims
from autodist.spellings.arithmetic import sub
from autodist.spellings.deriving import in_place, method
from autodist.spellings.indexing import in_shape
from autodist.spellings.linalg_solves import inv_ex
from autodist.spellings.promotion import cast

__all__ = ["cdist", "dist", "norm", "renorm"]

Dims = int | Sequence[int] | None
Order = float | Literal["fro", "nuc"]
_MOST_DIRECT_ROWS = 25
_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


def _inexact(name: str, x: Tensor, dtype: DTypeLike | None) -> Tensor:
    x = cast(x, dtype)
    if not dtypes.is_inexact(x.dtype):
        raise TypeError(f"{name}: the tensor is {x.dtype}; cast it to a floating-point dtype.")
    return x


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The `ord`-norm over `dim`, by default over all. Those dims may stay cut."""
    x, axes = _inexact("vector_norm", x, dtype), checked_dims("vector_norm", dim, x.shape)
    return ops.linalg.vector_norm(x, axis=axes, keepdims=keepdim, ord=ord)


def matrix_norm(
    A: Tensor,
    ord: Order = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The norm "fro", "nuc", ±1, ±2 or ±inf of the matrices across two dims."""
    x, axes = _inexact("matrix_norm", A, dtype), checked_dims("matrix_norm", dim, A.shape)
    if len(axes) != 2:
        raise ValueError(f"matrix_norm: dim is {dim} for shape {A.shape}; name two dims.")
    matrices = ops.moveaxis(x, axes, (-2, -1))
    if ord in (2, -2) and x.size:  # at a zero matrix, the slope is that of the singular values
        norms = (ops.max if ord == 2 else ops.min)(ops.linalg.svdvals(matrices), -1)
    else:
        norms = ops.linalg.matrix_norm(matrices, ord=ord)
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return in_shape(norms, kept) if keepdim else norms


def either_norm(
    A: Tensor,
    ord: Order | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`matrix_norm` over two dims and `vector_norm` over one. With no `ord`, the root of the sum
    of squares over any."""
    axes = checked_dims("norm", dim, A.shape)
    if ord is not None and (len(axes) > 1 or isinstance(ord, str)):
        return matrix_norm(A, ord, axes, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@method
def norm(
    input: Tensor,
    p: Order | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The vector `p`-norm over `dim`, by default over all; "fro" is 2, and "nuc" a matrix's."""
    if p == "nuc":
        return either_norm(input, p, dim, keepdim, dtype=dtype)
    return vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@method
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return vector_norm(sub(input, other), p)


@in_place
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`input` with each slice along `dim` scaled down to a `p`-norm of at most `maxnorm`."""
    if input.ndim < 2 or not (p > 0 and maxnorm >= 0):
        raise ValueError(
            f"renorm: got shape {input.shape}, p={p} and maxnorm={maxnorm}; it needs two or more "
            "dims, p > 0 and maxnorm >= 0."
        )
    axis = checked_dim("renorm", dim, input.shape)
    others = [each for each in range(input.ndim) if each != axis]
    norms = vector_norm(input, p, others, True, dtype=dtypes.accumulator(input.dtype))
    scales = ops.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)
    return ops.astype(input * scales, input.dtype, copy=False)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0]) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`, broadcast over batches.

    For `p=2` and more than 25 rows it is a matrix product. Otherwise it holds all the differences.
    """
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or not p >= 0:
        raise ValueError(
            f"cdist: got shapes {x1.shape} and {x2.shape}, and p={p}; expected (..., n, k), "
            "(..., m, k) and p >= 0."
        )
    if compute_mode not in _MODES:
        raise ValueError(f"cdist: compute_mode is {compute_mode!r}; use one of {_MODES}.")
    x, y = (_inexact("cdist", each, dtypes.accumulator(each.dtype)) for each in (x1, x2))
    many = max(x.shape[-2], y.shape[-2]) > _MOST_DIRECT_ROWS
    if p == 2 and (compute_mode == _MODES[1] or (compute_mode == _MODES[0] and many)):
        with autocast(None):
            products = ops.matmul(x * -2, y.mT)
        squares = ops.sum(x * x, -1, keepdims=True) + ops.sum(y * y, -1)[..., None, :]
        distances = root(ops.maximum(squares + products, 0))
    else:
        distances = vector_norm(x[..., None, :] - y[..., None, :, :], p, -1)
    return ops.astype(distances, ops.result_type(x1, x2), copy=False)


def cond(A: Tensor, p: Order | None = None) -> Tensor:
    """The condition number in the matrix norm `p`, by default 2."""
    if p is None or p in (2, -2):
        values = ops.linalg.svdvals(A)
        ends: Any = (values[..., 0], values[..., -1]) if values.shape[-1] else (values.sum(-1), 1)
        return ends[1] / ends[0] if p == -2 else ends[0] / ends[1]
    inverse, info = inv_ex(A)
    return ops.where(info > 0, math.inf, matrix_norm(A, p) * matrix_norm(inverse, p))
