"""Products of vectors and matrices. Any dim may be cut; one that is summed over gives a Partial."""

import math
import string
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.array.lowering import lowered
from autodist.ops.distributed.placing import clone
from autodist.ops.hints import Number
from autodist.ops.rules import checked_axes, checked_int, number_as
from autodist.plan.signature import broadcast_shape
from autodist.spellings.arguments import checked_dim
from autodist.spellings.deriving import alias, in_place, method

__all__ = [
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "chain_matmul",
    "cross",
    "dot",
    "einsum",
    "ger",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
    "vdot",
]


def _require_dims(name: str, x: Tensor, y: Tensor, left: str, right: str) -> None:
    """Each letter of `left` and `right` stands for one length."""
    lengths: dict[str, int] = {}
    fits = (x.ndim, y.ndim) == (len(left), len(right))
    for letter, length in zip(left + right, x.shape + y.shape):
        fits = fits and lengths.setdefault(letter, length) == length
    if not fits:
        raise ValueError(
            f"{name}: got shapes {x.shape} and {y.shape}; expected ({', '.join(left)}) and "
            f"({', '.join(right)})."
        )


@method
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product, broadcast over leading dims."""
    return ops.matmul(input, other)


@method
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _require_dims("mm", input, mat2, "nk", "km")
    return ops.matmul(input, mat2)


@method
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    _require_dims("bmm", input, mat2, "bnk", "bkm")
    return ops.matmul(input, mat2)


@method
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _require_dims("mv", input, vec, "nk", "k")
    return ops.matmul(input, vec)


@method
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The sum of the products of two vectors."""
    _require_dims("dot", input, tensor, "k", "k")
    return ops.matmul(input, tensor)


@method
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with `input` conjugated."""
    _require_dims("vdot", input, other, "k", "k")
    return ops.vecdot(input, other)


@method
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Contracts the last dims. A 0-d tensor just multiplies."""
    return ops.tensordot(input, other, (-1, -1)) if input.ndim and other.ndim else input * other


@method
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Each element of one vector times each of another."""
    return ops.linalg.outer(input, vec2)


ger = alias("ger", outer)


def _affine(name: str, input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    """`beta * input + alpha * product`. With a `beta` of 0, NaN in `input` does not spread."""
    if broadcast_shape(name, input.shape, product.shape) != product.shape:
        raise ValueError(
            f"{name}: input has shape {input.shape}; it must broadcast to {product.shape}."
        )
    dtype = ops.result_type(input, product)
    if alpha != 1:
        product = product * number_as(name, alpha, dtype)
    if beta == 0:
        return ops.astype(product, dtype, copy=False)
    return product + (input if beta == 1 else input * number_as(name, beta, dtype))


@in_place
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    _require_dims("addmm", mat1, mat2, "nk", "km")
    return _affine("addmm", lowered(input)[0], ops.matmul(mat1, mat2), beta, alpha)


@in_place
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    _require_dims("addmv", mat, vec, "nk", "k")
    return _affine("addmv", lowered(input)[0], ops.matmul(mat, vec), beta, alpha)


@in_place
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    _require_dims("baddbmm", batch1, batch2, "bnk", "bkm")
    return _affine("baddbmm", lowered(input)[0], ops.matmul(batch1, batch2), beta, alpha)


@in_place
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`baddbmm`, with the products summed over the batch."""
    _require_dims("addbmm", batch1, batch2, "bnk", "bkm")
    product = ops.einsum("bnk,bkm->nm", batch1, batch2)
    return _affine("addbmm", lowered(input)[0], product, beta, alpha)


@in_place
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    return _affine("addr", input, ops.linalg.outer(vec1, vec2), beta, alpha)


def _term(labels: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    if any(label is not ... and label not in range(len(letters)) for label in labels):
        raise ValueError(f"einsum: a list of labels is {labels}; use ... and integers below 52.")
    return "".join("..." if label is ... else letters[label] for label in labels)


def einsum(*args: str | Tensor | Sequence[Any]) -> Tensor:
    """Sums of products: `einsum("ij,jk->ik", a, b)`, with the operands in a list, or with lists of
    integer labels as in `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(args) < 2:
        raise TypeError("einsum: give an equation and its operands, as in einsum('ii', x).")
    first, *rest = given = cast(tuple[Any, ...], args)
    if isinstance(first, str):
        listed = len(rest) == 1 and isinstance(rest[0], list | tuple)
        return ops.einsum(first, *(rest[0] if listed else rest))
    inputs = ",".join(map(_term, given[1::2]))
    output = f"->{_term(given[-1])}" if len(given) % 2 else ""
    return ops.einsum(inputs + output, *given[:-1:2])


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] | Tensor = 2) -> Tensor:
    """Contracts the last `dims` dims of `a` with the first of `b`, or two lists of dims."""
    axes: Any = dims.item() if isinstance(dims, Tensor) and dims.size == 1 else dims
    axes = axes.tolist() if isinstance(axes, Tensor) else axes
    if not isinstance(axes, Sequence):
        axes = range(-checked_int("tensordot", "dims", axes, 0), 0), range(axes)
    if len(axes) != 2:
        raise ValueError(f"tensordot: dims is {dims}; give a count, or two lists of dims.")
    left, right = list(a.shape), list(b.shape)
    mine, theirs = (checked_axes("tensordot", each, x.shape) for each, x in zip(axes, (a, b)))
    for i, j in zip(mine, theirs):
        (left[i],) = (right[j],) = broadcast_shape("tensordot", (left[i],), (right[j],))
    if (*left, *right) != a.shape + b.shape:
        a, b = ops.broadcast_to(a, left), ops.broadcast_to(b, right)
    return ops.tensordot(a, b, (mine, theirs))


@method
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block for each element of `input`, which scales `other`."""
    ndim = max(input.ndim, other.ndim)
    outside, inside = ((1,) * (ndim - x.ndim) + x.shape for x in (input, other))
    scales = ops.reshape(input, [n for length in outside for n in (length, 1)])
    blocks = ops.reshape(other, [n for length in inside for n in (1, length)])
    return ops.reshape(scales * blocks, [n * m for n, m in zip(outside, inside)], copy=True)


@method
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default the first of length 3."""
    if input.ndim != other.ndim or (dim is None and 3 not in input.shape):
        raise ValueError(
            f"cross: got shapes {input.shape} and {other.shape}; they need as many dims, and one "
            "of length 3."
        )
    axis = input.shape.index(3) if dim is None else checked_dim("cross", dim, input.shape)
    return ops.linalg.cross(input, other, axis=axis)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of a chain of matrices, in the cheapest order. Its ends may be vectors."""
    ndims = [x.ndim for x in tensors]
    if len(ndims) < 2 or not {ndims[0], ndims[-1]} <= {1, 2} or set(ndims[1:-1]) - {2}:
        raise ValueError(
            f"multi_dot: got shapes {[x.shape for x in tensors]}; expected two or more matrices, "
            "of which the first and last may be vectors."
        )
    lengths = [math.prod(tensors[0].shape[:-1]), *(x.shape[0] for x in tensors[1:])]
    lengths.append(math.prod(tensors[-1].shape[1:]))

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The multiplications that a stretch of the chain takes, and where it is best split."""
        options = []
        for split in range(start + 1, stop):
            last = lengths[start] * lengths[split] * lengths[stop]
            options.append((cheapest(start, split)[0] + cheapest(split, stop)[0] + last, split))
        return min(options, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        if stop - start == 1:
            return tensors[start]
        split = cheapest(start, stop)[1]
        return ops.matmul(product(start, split), product(split, stop))

    return product(0, len(tensors))


def chain_matmul(*matrices: Tensor) -> Tensor:
    """The product of the matrices, in the cheapest order."""
    return clone(matrices[0]) if len(matrices) == 1 else multi_dot(matrices)
