"""The spellings of solves and factorizations that lie directly in `torch`, and on tensors."""

from typing import NamedTuple

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.array.triangles import as_matrices
from autodist.ops.distributed.placing import clone
from autodist.ops.linalg import factorizations, general
from autodist.ops.linalg.functions import QRResult, SlogdetResult
from autodist.spellings import linalg_factors as factors
from autodist.spellings import linalg_solves as solves
from autodist.spellings.deriving import method
from autodist.spellings.shapes import adjoint

__all__ = [
    "cholesky",
    "cholesky_inverse",
    "cholesky_solve",
    "det",
    "inverse",
    "logdet",
    "lu",
    "lu_solve",
    "lu_unpack",
    "matrix_exp",
    "matrix_power",
    "orgqr",
    "pinverse",
    "qr",
    "slogdet",
    "svd",
    "triangular_solve",
    "vander",
]


class USV(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class SolutionAndCoefficients(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@method
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return solves.inv(input)


@method
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`."""
    return solves.pinv(input, rcond)


@method
def det(input: Tensor) -> Tensor:
    """`linalg.det`."""
    return factors.det(input)


@method
def slogdet(input: Tensor) -> SlogdetResult:
    """`linalg.slogdet`."""
    return factors.slogdet(input)


@method
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN where a real one is negative."""
    sign, logarithm = factors.slogdet(input)
    return logarithm + ops.log(sign)


@method
def matrix_power(input: Tensor, n: int) -> Tensor:
    """`linalg.matrix_power`."""
    return factors.matrix_power(input, n)


@method
def matrix_exp(input: Tensor) -> Tensor:
    """`linalg.matrix_exp`."""
    return factors.matrix_exp(input)


@method
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of each positive definite matrix."""
    return factors.cholesky(input, upper=upper)


@method
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solves for the right-hand sides `input`, given the matrix's Cholesky factor `input2`."""
    factor = as_matrices("cholesky_solve", input2, square=True)
    factor = adjoint(factor) if upper else factor
    lower = solves.read_as(factor, ops.tril(factor))
    halfway = factorizations.solve(lower, as_matrices("cholesky_solve", input))
    return factorizations.solve(adjoint(lower), halfway)


@method
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor this is."""
    factor = as_matrices("cholesky_inverse", input, square=True)
    return cholesky_solve(solves.identity_like(factor), factor, upper)


@method
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> SolutionAndCoefficients:
    """`linalg.solve_triangular` for the right-hand sides `input`, and a copy of `A`."""
    matrix, upper = (A.mT, not upper) if transpose else (A, upper)
    solution = solves.solve_triangular(matrix, input, upper=upper, unitriangular=unitriangular)
    copy = clone(ops.broadcast_to(A, solution.shape[:-2] + A.shape[-2:]))
    return SolutionAndCoefficients(solution, copy)


@method
def qr(input: Tensor, some: bool = True) -> QRResult:
    """`linalg.qr`. Without `some`, Q is square."""
    return factors.qr(input, "reduced" if some else "complete")


@method
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """`linalg.householder_product`."""
    return factors.householder_product(input, input2)


@method
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> USV:
    """`linalg.svd`, with V in place of its adjoint. Without `compute_uv`, U and V are zeros."""
    if compute_uv:
        u, s, vh = factors.svd(input, full_matrices=not some)
        return USV(u, s, clone(adjoint(vh)))
    s = factors.svdvals(input)
    u, v = (
        ops.zeros((*input.shape[:-2], n, n), input.dtype, device=input.device)
        for n in input.shape[-2:]
    )
    return USV(u, s, v)


@method
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """`linalg.lu_factor`, or with `get_infos`, `linalg.lu_factor_ex`."""
    return factors.lu_factor_ex(A, pivot=pivot) if get_infos else factors.lu_factor(A, pivot=pivot)


@method
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve` for the right-hand sides `input`."""
    return solves.lu_solve(LU_data, LU_pivots, input)


def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> factors.PLU:
    """What `linalg.lu_factor` gave, as `linalg.lu` gives it. What is not unpacked is empty."""
    packed = as_matrices("lu_unpack", LU_data)
    nothing = ops.zeros(0, packed.dtype, device=packed.device)
    lower, upper = general.lu_factors(packed) if unpack_data else (nothing, nothing)
    swaps = solves.permutation(packed, LU_pivots) if unpack_pivots else nothing
    return factors.PLU(swaps, lower, upper)


def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """`linalg.vander` of a vector, with the powers falling unless `increasing`."""
    if x.ndim != 1:
        raise ValueError(f"vander: got shape {x.shape}; expected a vector.")
    powers = factors.vander(x, N=N)
    return powers if increasing else ops.flip(powers, -1)
