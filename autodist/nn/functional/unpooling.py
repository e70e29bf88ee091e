"""Puts a max pool's results back where they came from. The batch and channels may be cut."""

import math
from collections.abc import Sequence

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.pooling import spatial_shape
from autodist.ops.hints import TensorLike
from autodist.ops.nn.pools import unpool
from autodist.ops.nn.windows import Size, per_dim
from autodist.ops.rules import WHOLE, checked_shape


def unpooled(
    count: int,
    input: TensorLike,
    indices: TensorLike,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    output_size: Sequence[int] | None,
) -> Tensor:
    """Max unpooling in `count` spatial dims."""
    name, x, ids = f"max_unpool{count}d", as_tensor(input), as_tensor(indices)
    stops, lead = spatial_shape(name, x, count), x.shape[:-count]
    WHOLE.require(f"{name} (indices)", ids.dtype)
    if ids.shape != x.shape:
        raise ValueError(f"{name}: shapes {x.shape} and {ids.shape} differ; they must be equal.")
    sizes = per_dim(name, "kernel_size", kernel_size, count)
    strides = sizes if stride is None else per_dim(name, "stride", stride, count)
    settings = zip(stops, sizes, strides, per_dim(name, "padding", padding, count, 0))
    usual = tuple((n - 1) * step + size - 2 * width for n, size, step, width in settings)
    given = checked_shape(name, usual if output_size is None else output_size)
    lengths = given[-count:]
    near = all(abs(length - n) < step for length, n, step in zip(lengths, usual, strides))
    if not (count <= len(given) <= count + 2 and near):
        raise ValueError(
            f"{name}: output_size is {given}; it must end with {count} lengths that are less "
            f"than a stride away from {usual}."
        )
    flat = (*lead, math.prod(stops))
    y = unpool(ops.reshape(x, flat), ops.reshape(ids, flat), length=math.prod(lengths))
    return ops.reshape(y, lead + lengths, copy=True)


def max_unpool1d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """`max_unpool2d` with one spatial dim."""
    return unpooled(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros in the shape of a max pool's input, with `input` at the pool's `indices`."""
    return unpooled(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """`max_unpool2d` with three spatial dims."""
    return unpooled(3, input, indices, kernel_size, stride, padding, output_size)
