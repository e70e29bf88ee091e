"""The back end through which einops's functions call our ops."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import is_inexact


class _Methods:
    """Overrides those of einops's `AbstractBackend`."""

    framework_name = "autodist"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return is_inexact(x.dtype)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return x.numpy()

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return ops.reshape(x, tuple(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return ops.permute_dims(x, axes)

    def reduce(self, x: Tensor, operation: str, axes: tuple[int, ...]) -> Tensor:
        return getattr(ops, operation)(x, axis=axes)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: Mapping[int, int]) -> Tensor:
        """The new dims are broadcast, so the others stay cut and nothing is sent."""
        for position in sorted(pos2len):
            x = ops.expand_dims(x, axis=position)
        return ops.broadcast_to(x, tuple(pos2len.get(dim, x.shape[dim]) for dim in range(n_axes)))

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return ops.concat(tensors, axis=axis)

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return ops.einsum(pattern, *x)


_registered: list[type] = []
"""Keeps the classes alive, since a base class holds its subclasses weakly."""


def register(backends: ModuleType) -> None:
    """einops finds its back ends among the subclasses of one class in this module of its own."""
    _registered.append(type("AutodistBackend", (_Methods, backends.AbstractBackend), {}))
