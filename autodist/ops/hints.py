"""The types that public functions name in their signatures."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypedDict

import numpy as np

from autodist.core.tensor import Tensor
from autodist.layout.mesh import Mesh
from autodist.layout.placement import Placement


class _HasArray(Protocol):
    def __array__(self) -> np.ndarray: ...


Number: TypeAlias = bool | int | float | complex
TensorLike: TypeAlias = Tensor | Number | _HasArray | Sequence[Any]
"""A tensor, or host data that becomes one."""
DTypeLike: TypeAlias = np.dtype[Any] | type | str
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Axes: TypeAlias = int | Sequence[int]


class Where(TypedDict, total=False):
    """The keywords that every creation function takes."""

    mesh: Mesh | None
    placements: Sequence[Placement] | None
    device: str | None
    stop_gradient: bool
