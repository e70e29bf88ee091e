"""The solves and inverses of `torch.linalg`. Each matrix is gathered, and a batch stays cut."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodist import ops
from autodist.core.modes import autocast
from autodist.core.tensor import Tensor
from autodist.ops.array.triangles import as_matrices
from autodist.ops.distributed.placing import clone
from autodist.ops.linalg import factorizations, general
from autodist.plan.signature import broadcast_shape
from autodist.spellings import shapes
from autodist.spellings.arguments import checked_dims

Tolerance = Tensor | float | None


class InverseAndInfo(NamedTuple):
    inverse: Tensor
    info: Tensor


class ResultAndInfo(NamedTuple):
    result: Tensor
    info: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def identity_like(x: Tensor) -> Tensor:
    return ops.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def read_as(x: Tensor, value: Tensor) -> Tensor:
    """`value`, made from one triangle of `x`. As in PyTorch, all of `x` gets its gradient."""
    if not x.requires_grad:
        return value
    finite = ops.where(ops.isfinite(x), x, 0)
    return value.detach() + (finite - finite.detach())


def _hermitian(name: str, x: Tensor) -> Tensor:
    x = as_matrices(name, x, square=True)
    return read_as(x, ops.tril(x) + shapes.adjoint(ops.tril(x, -1)))


def _holds_vectors(A: Tensor, B: Tensor) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` for which `A @ X`, or without `left`, `X @ A`, is `B`. `B` may hold vectors."""
    A = as_matrices("solve", A, square=True)
    if not left:
        return clone(factorizations.solve(A.mT, as_matrices("solve", B).mT).mT)
    if _holds_vectors(A, B):
        return clone(factorizations.solve(A, B[..., None])[..., 0])
    return factorizations.solve(A, as_matrices("solve", B))


def first_zero(packed: Tensor) -> Tensor:
    """LAPACK's `info`: which pivot of an elimination, counted from 1, is the first 0; or else 0."""
    zero = ops.linalg.diagonal(packed.detach()) == 0
    never = ops.ones((*zero.shape[:-1], 1), bool, device=zero.device)
    first = ops.argmax(ops.concat([zero, never], axis=-1), -1) + 1
    return ops.astype(ops.where(first > zero.shape[-1], 0, first), "int32")


def _regular(name: str, A: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    """`A` with NaN for each singular matrix, on which LAPACK does not fail; and `info`."""
    info = first_zero(general.lu(as_matrices(name, A, square=True).detach())[0])
    return A if check_errors else ops.where(info[..., None, None] > 0, math.nan, A), info


def solve_ex(
    A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False
) -> ResultAndInfo:
    """`solve`, giving NaN and a positive `info` for a singular matrix in place of an error."""
    A, info = _regular("solve_ex", A, check_errors)
    return ResultAndInfo(solve(A, B, left=left), info)


def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return ops.linalg.inv(A)


def inv_ex(A: Tensor, *, check_errors: bool = False) -> InverseAndInfo:
    """`inv`, giving NaN and a positive `info` for a singular matrix in place of an error."""
    A, info = _regular("inv_ex", A, check_errors)
    return InverseAndInfo(inv(A), info)


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve`, reading one triangle of `A`; with `unitriangular`, ones stand for its diagonal."""
    A, B = as_matrices("solve_triangular", A, square=True), as_matrices("solve_triangular", B)
    triangle = ops.triu(A, unitriangular) if upper else ops.tril(A, -unitriangular)
    if unitriangular:
        triangle = triangle + identity_like(A)
    return factorizations.solve(triangle, B) if left else solve(triangle, B, left=False)


def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """`solve` with what `lu_factor` gave; with `adjoint`, for the conjugate transpose."""
    factors = [
        permutation(LU, pivots),
        *general.lu_factors(as_matrices("lu_solve", LU, square=True)),
    ]
    if adjoint:
        factors = [shapes.adjoint(each) for each in factors[::-1]]
    X = as_matrices("lu_solve", B)
    for factor in factors if left else factors[::-1]:
        X = factorizations.solve(factor, X) if left else solve(factor, X, left=False)
    return X


def permutation(packed: Tensor, pivots: Tensor) -> Tensor:
    """The `P` of `A = P @ L @ U`, from LAPACK's pivots."""
    rows = packed.shape[-2]
    if pivots.shape != (*packed.shape[:-2], min(packed.shape[-2:])) or pivots.dtype.kind != "i":
        raise ValueError(
            f"pivots of {pivots.dtype}{list(pivots.shape)} do not belong to factors of shape "
            f"{packed.shape}; give both as lu_factor returned them."
        )
    order = general.row_order(pivots[..., None, :], rows=rows)
    positions = ops.arange(rows, device=order.device)
    return ops.astype(positions[:, None] == order[..., None, :], packed.dtype)


def _cutoff(A: Tensor, values: Tensor, atol: Tolerance, rtol: Tolerance) -> Any:
    """The singular value up to which they count as zero, for each matrix."""
    if rtol is None:
        rtol = max(A.shape[-2:]) * ops.finfo(values).eps
        if atol is not None:
            rtol = ops.where(atol > 0, 0, rtol) if isinstance(atol, Tensor) else rtol * (atol <= 0)
    relative = ops.sum(values[..., :1], -1) * rtol
    return relative if atol is None else ops.maximum(relative, atol)


def matrix_rank(
    A: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """How many singular values exceed both `atol` (or `tol`) and `rtol` times the largest."""
    A = _hermitian("matrix_rank", A.detach()) if hermitian else A.detach()
    values = ops.linalg.svdvals(A)
    cutoff = _cutoff(A, values, atol, rtol) if tol is None else _cutoff(A, values, tol, 0)
    return ops.count_nonzero(values > cutoff[..., None], -1)


def pinv(
    A: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The pseudo-inverse. Singular values count as zero as in `matrix_rank`; `rcond` is `rtol`."""
    A, rtol = _hermitian("pinv", A) if hermitian else A, rtol if rcond is None else rcond
    if atol is not None:
        values = ops.linalg.svdvals(A.detach())
        largest = ops.sum(values[..., :1], -1)
        rtol = _cutoff(A, values, atol, rtol) / ops.where(largest > 0, largest, 1)
    return ops.linalg.pinv(A, rtol=rtol)


def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The least `X` that brings `A @ X` closest to `B`. It always comes from the singular values;
    `driver` decides only which other fields are filled."""
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f'lstsq: driver is {driver!r}; use "gels", "gelsy", "gelsd" or "gelss".')
    A, vectors = as_matrices("lstsq", A), _holds_vectors(A, B)
    B = B[..., None] if vectors else B
    A = ops.broadcast_to(A, broadcast_shape("lstsq", A.shape[:-2], B.shape[:-2]) + A.shape[-2:])
    rank, (rows, columns) = matrix_rank(A, rtol=rcond), A.shape[-2:]
    by_values = driver in ("gelsd", "gelss")
    residuals = values = ops.zeros(0, ops.finfo(A).dtype, device=A.device)
    with autocast(None):
        solution = pinv(A, rcond) @ B
        if rows > columns and (driver == "gels" or (by_values and ops.all(rank == columns))):
            residuals = ops.sum(ops.abs(A @ solution - B) ** 2, -2)
    return LeastSquares(
        clone(solution[..., 0]) if vectors else solution,
        residuals,
        ops.zeros(0, int, device=A.device) if driver == "gels" else rank,
        ops.linalg.svdvals(A.detach()) if by_values else values,
    )


def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse of `A` as a matrix from its first `ind` dims to the others."""
    rows, columns = A.shape[:ind], A.shape[ind:]
    if ind < 1 or math.prod(rows) != math.prod(columns):
        raise ValueError(
            f"tensorinv: the first {ind} dims of shape {A.shape} must hold as much as the others."
        )
    return ops.reshape(inv(ops.reshape(A, [math.prod(rows)] * 2)), columns + rows, copy=True)


def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The `X` for which `tensordot(A, X, X.ndim)` is `B`, once `dims` of `A` are moved last."""
    if dims:
        A = ops.moveaxis(A, checked_dims("tensorsolve", dims, A.shape), range(-len(dims), 0))
    shape = A.shape[B.ndim :]
    if A.size != B.size**2 or math.prod(shape) != B.size:
        raise ValueError(
            f"tensorsolve: the first {B.ndim} dims of shape {A.shape}, and the others, must each "
            f"hold as much as shape {B.shape}."
        )
    solution = solve(ops.reshape(A, (B.size, B.size)), ops.reshape(B, B.size))
    return ops.reshape(solution, shape, copy=True)
