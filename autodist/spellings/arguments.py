"""Reads arguments as PyTorch does, and names the results that several families share."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodist.core.tensor import Tensor
from autodist.layout.split import Shape


class ValuesAndIndices(NamedTuple):
    """Selected elements, and where they were along a dim."""

    values: Tensor
    indices: Tensor


def checked_dim(name: str, dim: Any, shape: Shape, extra: int = 0) -> int:
    """`dim` counted from the front, for a tensor of `shape` that gains `extra` dims.

    A 0-d tensor takes 0 and -1, as a vector does.
    """
    ndim = max(len(shape) + extra, 1)
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"{name}: dim is {dim!r}; give an integer.") from None
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"{name}: dim {dim} does not fit a tensor of shape {shape}; "
            f"dims run from {-ndim} to {ndim - 1}."
        )
    return dim % ndim


def checked_dims(name: str, dim: Any, shape: Shape) -> tuple[int, ...]:
    """One dim or several as a tuple of axes. None and () mean all, and a 0-d tensor has none."""
    if dim is None:
        return tuple(range(len(shape)))
    given = dim if isinstance(dim, tuple | list | range) else [dim]
    axes = tuple([checked_dim(name, each, shape) for each in given])
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name}: {dim} names a dim twice; list each once.")
    return axes if axes and shape else tuple(range(len(shape)))


def unpacked(items: Sequence[Any]) -> tuple[Any, ...]:
    """The items of `f(2, 3)` or of `f((2, 3))`."""
    if len(items) == 1 and isinstance(items[0], tuple | list | range):
        return tuple(items[0])
    return tuple(items)


def not_built(name: str, option: str, advice: str = "leave it out") -> NotImplementedError:
    """The error to raise for one of PyTorch's options that has no counterpart here."""
    return NotImplementedError(f"{name}: {option} is not supported; {advice}.")
