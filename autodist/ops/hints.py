"""The types that public functions name in their signatures."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypedDict, Unpack, get_args, get_origin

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


_DEFAULTS = {"stop_gradient": True, "requires_grad": False, "pin_memory": False}


def spell_out_keywords(function: Any) -> None:
    """Has `help()` list the keywords that a last parameter `**name: Unpack[...]` stands for."""
    hints = getattr(function, "__annotations__", {}).values()
    packed = [hint for hint in hints if get_origin(hint) is Unpack]
    if not packed or hasattr(function, "__signature__"):
        return
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    for name, hint in get_args(packed[0])[0].__annotations__.items():
        default = _DEFAULTS.get(name)
        named.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=hint))
    function.__signature__ = signature.replace(parameters=named)
