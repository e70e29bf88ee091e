"""The factorizations of `torch.linalg`, and functions of a matrix. A batch stays cut."""

import math
from typing import Literal, NamedTuple

from autodist import ops
from autodist.core.modes import autocast
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops.array.guards import required
from autodist.ops.array.triangles import as_matrices
from autodist.ops.linalg import general
from autodist.ops.linalg.functions import EighResult, EigResult, QRResult, SlogdetResult, SVDResult
from autodist.ops.rules import checked_int
from autodist.spellings import linalg_diagonals, linalg_products
from autodist.spellings.arguments import not_built
from autodist.spellings.indexing import with_a_dim
from autodist.spellings.linalg_solves import first_zero, identity_like, permutation
from autodist.spellings.shapes import adjoint


class FactorAndInfo(NamedTuple):
    L: Tensor
    info: Tensor


class PLU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class PackedLUAndInfo(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of each positive definite matrix."""
    return ops.linalg.cholesky(A, upper=upper)


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> FactorAndInfo:
    """`cholesky`, giving NaN in place of an error where a matrix is not positive definite. `info`
    is then the size of its first leading block that is not."""
    A = as_matrices("cholesky_ex", A, square=True)
    info = general.first_indefinite((adjoint(A) if upper else A).detach())
    if check_errors:
        return FactorAndInfo(cholesky(A, upper=upper), info)
    failed = info[..., None, None] > 0
    factor = cholesky(ops.where(failed, identity_like(A), A), upper=upper)
    return FactorAndInfo(ops.where(failed, math.nan, factor), info)


def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> PackedLUAndInfo:
    """`lu_factor`, with a positive `info` for a zero pivot in place of an error."""
    if not pivot:
        raise not_built("lu_factor", "pivot=False")
    packed, pivots, _ = general.lu(as_matrices("lu_factor", A))
    info = first_zero(packed)
    if check_errors:
        regular = ops.broadcast_to(info[..., None, None] == 0, packed.shape)
        packed = required(packed, regular, message="lu_factor: a matrix is singular.")
    return PackedLUAndInfo(packed, pivots, info)


def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """The two triangles of `lu` in one matrix, and the row swaps, for `lu_solve`."""
    return PackedLU(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """A permutation, a unit lower triangle and an upper triangle, whose product is `A`."""
    packed, pivots, _ = lu_factor_ex(A, pivot=pivot)
    return PLU(permutation(packed, pivots), *general.lu_factors(packed))


def qr(A: Tensor, mode: Literal["reduced", "complete", "r"] = "reduced") -> QRResult:
    """An orthonormal Q and an upper triangular R. With "complete" Q is square; with "r", empty."""
    if mode != "r":
        return ops.linalg.qr(A, mode=mode)
    return QRResult(ops.zeros(0, A.dtype, device=A.device), ops.linalg.qr(A).R)


def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVDResult:
    """The singular value decomposition, with the values falling."""
    if driver is not None:
        raise not_built("svd", f"driver={driver!r}")
    return ops.linalg.svd(A, full_matrices=full_matrices)


def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, falling."""
    if driver is not None:
        raise not_built("svdvals", f"driver={driver!r}")
    return ops.linalg.svdvals(A)


def _triangle_first(name: str, A: Tensor, UPLO: str) -> Tensor:
    """`A` with the triangle that is to be read below its diagonal."""
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f'{name}: UPLO is {UPLO!r}; use "L" or "U".')
    return A if UPLO.upper() == "L" else adjoint(as_matrices(name, A))


def eigh(A: Tensor, UPLO: Literal["L", "U"] = "L") -> EighResult:
    """The rising eigenvalues, and the eigenvectors, of a Hermitian matrix given by one triangle."""
    return ops.linalg.eigh(_triangle_first("eigh", A, UPLO))


def eigvalsh(A: Tensor, UPLO: Literal["L", "U"] = "L") -> Tensor:
    """The rising eigenvalues of a Hermitian matrix given by one triangle."""
    return ops.linalg.eigvalsh(_triangle_first("eigvalsh", A, UPLO))


def eig(A: Tensor) -> EigResult:
    """The complex eigenvalues and unit eigenvectors of a square matrix."""
    return ops.linalg.eig(A)


def eigvals(A: Tensor) -> Tensor:
    """The complex eigenvalues of a square matrix."""
    return ops.linalg.eigvals(A)


def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return ops.linalg.det(A)


def slogdet(A: Tensor) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude."""
    return ops.linalg.slogdet(A)


def matrix_power(A: Tensor, n: int) -> Tensor:
    """Each square matrix to an integer power."""
    return ops.linalg.matrix_power(A, n)


def matrix_exp(A: Tensor) -> Tensor:
    """The exponential of each square matrix."""
    return general.matrix_exp(as_matrices("matrix_exp", A, square=True))


def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections whose vectors lie below the diagonal."""
    *batch, rows, columns = as_matrices("householder_product", A).shape
    if not tau.ndim or tau.shape[:-1] != tuple(batch) or not rows >= columns >= tau.shape[-1]:
        raise ValueError(
            f"householder_product: got shapes {A.shape} and {tau.shape}; expected (..., m, n) and "
            "(..., k), with m >= n >= k."
        )
    ones = ops.eye(rows, columns, dtype=A.dtype, device=A.device)
    vectors, product = ops.tril(A, -1) + ones, ops.zeros_like(A) + ones
    with autocast(None):
        for k in range(tau.shape[-1])[::-1]:
            vector = vectors[..., k : k + 1]
            product = product - tau[..., k, None, None] * vector * (adjoint(vector) @ product)
    return product


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers 0 to `N - 1` of each element, along a new last dim."""
    x = with_a_dim(x)
    count = x.shape[-1] if N is None else checked_int("vander", "N", N, 1)
    x = x if dtypes.is_inexact(x.dtype) else ops.astype(x, dtypes.int64)
    factors = ops.broadcast_to(x[..., None], (*x.shape, max(count - 1, 0)))
    return ops.cumulative_prod(factors, -1, include_initial=count > 0)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of a diagonal of each matrix."""
    return linalg_diagonals.diagonal(A, offset, dim1, dim2)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`. The other dims broadcast."""
    return linalg_products.cross(input, other, dim)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The sum of `conj(x) * y` along `dim`, once they are broadcast."""
    return ops.vecdot(*ops.broadcast_arrays(x, y), axis=dim)
