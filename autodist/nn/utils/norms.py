"""The mathematics of weight and spectral normalisation, which both of their spellings use."""

import math

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.nn.functional.precision import widened
from autodist.nn.module import Module
from autodist.ops.rules import checked_axis


def lengths(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, None and -1 mean that of the whole."""
    if dim is None or dim == -1:
        return ops.linalg.vector_norm(weight)
    kept = checked_axis("weight_norm", dim, weight.shape)
    others = tuple(each for each in range(weight.ndim) if each != kept)
    return ops.linalg.vector_norm(weight, axis=others, keepdims=True)


def with_lengths(wanted: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    wide = widened(direction)
    return ops.astype(wide * (wanted / lengths(wide, dim)), direction.dtype, copy=False)


def output_dim(module: Module) -> int:
    """The dim of the module's weight that runs over its outputs."""
    return int(any(kind.__name__.startswith("ConvTranspose") for kind in type(module).__mro__))


def checked_iterations(count: int) -> int:
    if count < 1:
        raise ValueError(f"spectral_norm: n_power_iterations is {count}; give 1 or more.")
    return count


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    moved = ops.moveaxis(widened(weight), dim, 0)
    return ops.reshape(moved, (len(moved), math.prod(moved.shape[1:])))


def unit(x: Tensor, eps: float) -> Tensor:
    x = widened(x)
    return x / ops.clip(ops.linalg.vector_norm(x), eps)


def random_unit(length: int, like: Tensor, eps: float) -> Tensor:
    place = {"mesh": like.process_mesh, "device": like.device}
    return ops.astype(unit(ops.randn(length, like.dtype, **place), eps), like.dtype, copy=False)  # type: ignore[arg-type]


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Not a matrix product, which `autocast` would round."""
    return ops.sum(matrix * vector, 1)


@no_grad()
def iterated(matrix: Tensor, right: Tensor, count: int, eps: float) -> tuple[Tensor, Tensor]:
    """The left and right singular vectors, after `count` rounds of the power method."""
    for _ in range(count):
        left = unit(_times(matrix, right), eps)
        right = unit(_times(matrix.mT, left), eps)
    return left, right


def over_largest_singular_value(weight: Tensor, dim: int, left: Tensor, right: Tensor) -> Tensor:
    sigma = widened(ops.sum(_times(as_matrix(weight, dim), right) * left))
    return ops.astype(widened(weight) / sigma, weight.dtype, copy=False)
