"""The array API's namespace for each revision of the standard."""

import sys
from functools import cache
from types import ModuleType

from autodist.core.tensor import Tensor
from autodist.ops.array import inspection, rearranging
from autodist.ops.hints import TensorLike

_NEWEST = "2025.12"
_REVISIONS = ("2021.12", "2022.12", "2023.12", inspection.__array_api_version__, _NEWEST)


def namespace(revision: str | None) -> ModuleType:
    """`autodist` itself, except for 2025.12, which returns tuples where the others return lists."""
    if revision is not None and revision not in _REVISIONS:
        raise ValueError(
            f"array API version {revision!r} is not supported; use one of {', '.join(_REVISIONS)}."
        )
    return _newest() if revision == _NEWEST else sys.modules["autodist"]


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """The tensors, each stretched to their common shape."""
    return tuple(rearranging.broadcast_arrays(*arrays))


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from vectors. With "xy" the first two dims are swapped; with "ij" not."""
    return tuple(rearranging.meshgrid(*arrays, indexing=indexing))


class _Info(inspection.__array_namespace_info__):
    """What this namespace supports, as the array API's inspection asks it."""

    def devices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(super().devices())


@cache
def _newest() -> ModuleType:
    package = sys.modules["autodist"]
    module = ModuleType(package.__name__, f"The array API standard, revision {_NEWEST}.")
    vars(module).update(
        {name: getattr(package, name) for name in package.__all__},
        __all__=list(package.__all__),
        __array_api_version__=_NEWEST,
        __array_namespace_info__=_Info,
        broadcast_arrays=broadcast_arrays,
        meshgrid=meshgrid,
    )
    return module
