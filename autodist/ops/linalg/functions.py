"""The functions of `linalg`, written in products and factorizations."""

import math
from typing import Any, Literal, NamedTuple

from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array import reduction
from autodist.ops.array.complex_parts import conj
from autodist.ops.array.creation import zeros_like
from autodist.ops.array.elementwise import abs, astype, where
from autodist.ops.array.inspection import finfo
from autodist.ops.array.rearranging import roll
from autodist.ops.array.reduction_ops import sum_of_squares
from autodist.ops.array.shape import reshape
from autodist.ops.array.triangles import as_matrices, diagonal, eye
from autodist.ops.distributed.placing import clone, reduced
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.linalg import factorizations, general
from autodist.ops.rules import checked_axes, checked_axis, checked_int, real_dtype


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower (or upper) triangular factor of a positive definite matrix."""
    x = as_matrices("cholesky", x, square=True)
    return conj(factorizations.cholesky(conj(x.mT)).mT) if upper else factorizations.cholesky(x)


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of length 3 along `axis`. The other dims broadcast."""
    x, y = as_tensor(x1), as_tensor(x2)
    axes = {checked_axis("cross", axis, t.shape) - t.ndim for t in (x, y)}
    if len(axes) > 1 or not x.shape[axis] == y.shape[axis] == 3:
        raise ValueError(
            f"cross: got shapes {x.shape} and {y.shape}; axis {axis} must have length 3 in both, "
            "and be the same dim counted from the end."
        )
    return roll(x * roll(y, -1, axis) - roll(x, -1, axis) * y, -1, axes.pop())


def det(x: TensorLike, /) -> Tensor:
    """The determinant. A singular matrix has a gradient, but none of second order."""
    return factorizations.det(as_matrices("det", x, square=True))


def eig(x: TensorLike, /) -> EigResult:
    """The eigenvalues and unit eigenvectors of a square matrix, complex and in no set order."""
    return EigResult(*general.eig(as_matrices("eig", x, square=True)))


def eigvals(x: TensorLike, /) -> Tensor:
    """The eigenvalues of a square matrix, complex and in no set order."""
    return general.eigvals(as_matrices("eigvals", x, square=True))


def eigh(x: TensorLike, /) -> EighResult:
    """The eigenvalues, rising, and eigenvectors of a symmetric or Hermitian matrix."""
    return EighResult(*factorizations.eigh(as_matrices("eigh", x, square=True)))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """The eigenvalues of a symmetric or Hermitian matrix, rising."""
    return factorizations.eigvalsh(as_matrices("eigvalsh", x, square=True))


def inv(x: TensorLike, /) -> Tensor:
    """The inverse."""
    return factorizations.inv(as_matrices("inv", x, square=True))


def _in_plane(x: Tensor, keepdims: bool) -> Tensor:
    return reshape(x, (*x.shape, 1, 1), copy=True) if keepdims else x


def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """The norm "fro", "nuc", ±1, ±2 or ±inf of each matrix."""
    x = as_matrices("matrix_norm", x)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord == "nuc":
        return _in_plane(reduction.sum(svdvals(x), -1), keepdims)
    if ord not in (1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f'matrix_norm: ord is {ord!r}; use "fro", "nuc", ±1, ±2 or ±inf.')
    sizes = (
        svdvals(x) if ord in (2, -2) else vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    )
    return _in_plane(vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord)), keepdims)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """A square matrix to an integer power, by repeated squaring."""
    x, n = as_matrices("matrix_power", x, square=True), checked_int("matrix_power", "n", n)
    if n < 0:
        return matrix_power(inv(x), -n)
    if n == 0:
        return where(eye(x.shape[-1], dtype=bool, device=x.device), True, zeros_like(x))
    if n == 1:
        return clone(x)
    even = matrix_power(x @ x, n // 2)
    return even @ x if n % 2 else even


def _tolerance(x: Tensor, rtol: Any) -> Any:
    if rtol is not None:
        return rtol
    return max(x.shape[-2:]) * finfo(x.dtype if dtypes.is_inexact(x.dtype) else float).eps


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest; by default, max(m, n) * eps."""
    x = as_matrices("matrix_rank", x)
    values, rtol = svdvals(x.detach()), _tolerance(x, rtol)
    scale = rtol if isinstance(rtol, int | float) else as_tensor(rtol)[..., None]
    return reduction.count_nonzero(values > values[..., :1] * scale, -1)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The outer product of two vectors."""
    x, y = as_tensor(x1), as_tensor(x2)
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError(f"outer: got shapes {x.shape} and {y.shape}; expected two vectors.")
    return x[:, None] * y


def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The pseudo-inverse. Singular values count as zero as they do in `matrix_rank`."""
    x = as_matrices("pinv", x)
    return factorizations.pinv(x, _tolerance(x, rtol))


def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """An orthonormal Q and an upper triangular R. With "complete", Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f'qr: mode is {mode!r}; use "reduced" or "complete".')
    return QRResult(*factorizations.qr(as_matrices("qr", x), full=mode == "complete"))


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude."""
    logarithm, sign = factorizations.slogdet(as_matrices("slogdet", x, square=True))
    return SlogdetResult(sign, logarithm)


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`, a vector or a matrix whose columns may stay cut.

    >>> import autodist as ad
    >>> ad.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).tolist()
    [2.0, 3.0]
    """
    a, b = as_matrices("solve", x1, square=True), as_tensor(x2)
    if b.ndim != 1:
        return factorizations.solve(a, as_matrices("solve", b))
    return clone(factorizations.solve(a, b[:, None])[..., 0])


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with the values falling."""
    return SVDResult(*factorizations.svd(as_matrices("svd", x), full=bool(full_matrices)))


def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values, falling."""
    return factorizations.svdvals(as_matrices("svdvals", x))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of the `offset`-th diagonal."""
    return reduction.sum(diagonal(as_matrices("trace", x), offset=offset), -1, dtype=dtype)


def _power(sizes: Tensor, ord: float) -> Tensor:
    """A power whose slope at 0 is 0, even where it would be infinite."""
    if ord > 1:
        return sizes**ord
    zero = sizes == 0
    return where(zero, 0 if ord > 0 else math.inf, where(zero, 1, sizes) ** ord)


def vector_norm(
    x: TensorLike, /, *, axis: reduction.Axis = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The `ord`-norm over `axis`, which may be cut. Its gradient at the zero vector is zero."""
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord is {ord!r}; give a number, or use matrix_norm.")
    x, count, dtype = reduction.widened("vector_norm", x, axis)
    x, axes = reduced(x), checked_axes("vector_norm", axis, x.shape)
    sizes = x if ord == 2 and dtype.kind != "c" else abs(x)
    if ord == 0:
        norm = reduction.count_nonzero(sizes, axes, keepdims=keepdims)
    elif ord == 1 or (ord == math.inf and not count):
        norm = reduction.sum(sizes, axes, keepdims=keepdims)
    elif math.isinf(ord):
        norm = (reduction.max if ord > 0 else reduction.min)(sizes, axes, keepdims=keepdims)
    elif ord == 2:
        squares = sum_of_squares(sizes, None, axes=tuple(sorted(axes)), keepdims=bool(keepdims))
        norm = reduction.root(squares)
    else:
        total = reduction.sum(_power(sizes, ord), axes, keepdims=keepdims)
        norm = reduction.root(total, ord) if ord > 0 else total ** (1 / ord)
    return astype(norm, real_dtype(dtype), copy=False)
