"""The world of ranks, and meshes within it."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from autodist.backend import backend_for, resolve_device
from autodist.comm.collectives import agree, all_reduce, gather_objects
from autodist.comm.header import UNKNOWN, Call
from autodist.core.context import current
from autodist.core.interpreters import primitive
from autodist.layout.mesh import Axes, Mesh, axis_index, group_along
from autodist.layout.placement import ReduceType
from autodist.layout.spec import digest


def get_rank() -> int:
    """This process's rank. Without `mpiexec` it is 0."""
    return current().rank


def get_world_size() -> int:
    """The number of ranks. Without `mpiexec` it is 1."""
    return current().size


def barrier() -> None:
    """Returns once every rank of the world has called it."""
    confirm("barrier()", tuple(range(current().size)))


def confirm(what: str, group: tuple[int, ...], fingerprint: int = UNKNOWN) -> None:
    """Has the guard check that all of `group` are doing `what`, with one fingerprint."""
    channel = current().channel
    if channel is not None and len(group) > 1:
        agree(channel, Call(digest(what), fingerprint, what.encode()), group)


def anyone(what: str, group: tuple[int, ...], flag: bool) -> bool:
    """Whether any member's `flag` is set."""
    channel = current().channel
    if channel is None or len(group) == 1:
        return flag
    call, mine = Call(digest(what), UNKNOWN, what.encode()), np.array([flag], np.float32)
    steps = all_reduce(channel, call, backend_for("cpu"), group, mine, ReduceType.kRedSum)
    return bool(channel.run(steps)[0])


@primitive
def share(what: str, group: tuple[int, ...], value: object) -> list[Any]:
    """Each member's small `value`, in group order. With no peers to ask, all have this rank's."""
    channel = current().channel
    if channel is None or len(group) == 1:
        return [value] * len(group)
    return gather_objects(channel, Call(digest(what), UNKNOWN, what.encode()), group, value)


class ProcessMesh(Mesh):
    """Any subset of the ranks, in any order, on a grid with named axes.

    Making one sends nothing, and meshes compare by value. `mesh["tp"]` is the sub-mesh along
    that axis through this rank. Integers and slices index the grid, as in `mesh[0]` or
    `mesh[:, 1]`, and `rank in mesh` says whether a rank is a member.

    >>> import autodist as ad
    >>> def main():
    ...     return ad.ProcessMesh([[2, 4, 5], [0, 1, 3]], ["dp", "tp"])["dp"].process_ids
    >>> ad.testing.simulate(main, 6)[1]
    [4, 1]
    """

    def __init__(
        self, ranks: Any, dim_names: Sequence[str] | None = None, *, device: str | None = None
    ) -> None:
        grid = _grid(ranks)
        if isinstance(dim_names, str):
            dim_names = [dim_names]
        names = tuple(f"d{axis}" for axis in range(grid.ndim)) if dim_names is None else dim_names
        if not (
            all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names) == grid.ndim
        ):
            raise ValueError(
                f"ProcessMesh: dim_names is {dim_names!r} for a mesh of shape {grid.shape}; "
                "give each axis one name of its own."
            )
        flat = tuple(grid.ravel().tolist())
        super().__init__(flat, grid.shape, tuple(names), resolve_device(device))

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    def __getitem__(self, key: str | int | slice | tuple[str | int | slice, ...]) -> "ProcessMesh":
        keys: tuple[Any, ...] = key if isinstance(key, tuple) else (key,)
        if keys and all(isinstance(each, str) for each in keys):
            axes, rank = [axis_index(self, name, "ProcessMesh") for name in keys], get_rank()
            if rank not in self._positions:
                raise ValueError(
                    f"ProcessMesh: rank {rank} is outside {self}, so no sub-mesh {key!r} passes "
                    "through it; check `get_rank() in mesh` first."
                )
            return _through(self, tuple(axes), rank)
        if not all(isinstance(each, slice | int | np.integer) for each in keys):
            raise TypeError(
                f"ProcessMesh: cannot index {self} with {key!r}; give either axis names, or "
                "integers and slices."
            )
        grid = np.atleast_1d(np.reshape(self._ranks, self.shape)[keys])
        dropped = [axis for axis, each in enumerate(keys) if not isinstance(each, slice)]
        names = [name for axis, name in enumerate(self._names) if axis not in dropped]
        return ProcessMesh(grid, names or self._names[-1:], device=self.device)


@lru_cache(maxsize=256)
def _through(mesh: Mesh, axes: Axes, rank: int) -> ProcessMesh:
    grid = np.reshape(group_along(mesh, axes, rank), [mesh.shape[axis] for axis in axes])
    return ProcessMesh(grid, [mesh._names[axis] for axis in axes], device=mesh.device)


def init_mesh(*, device: str | None = None, **sizes: int) -> ProcessMesh:
    """A mesh over all ranks, with the named axes. One size may be -1.

    >>> import autodist as ad
    >>> ad.testing.simulate(lambda: ad.init_mesh(dp=-1, tp=2).shape, 6)[0]
    (3, 2)
    """
    world, shape = get_world_size(), [operator.index(size) for size in sizes.values()]
    asked = ", ".join(f"{name}={size}" for name, size in sizes.items())
    if not shape or shape.count(-1) > 1 or any(size < 1 and size != -1 for size in shape):
        raise ValueError(
            f"init_mesh({asked}): name each axis with a positive size, as in init_mesh(dp=-1, "
            "tp=2); at most one may be -1."
        )
    known = abs(math.prod(shape))
    if world % known if -1 in shape else world != known:
        need = f"a multiple of {known}" if -1 in shape else known
        raise ValueError(
            f"init_mesh({asked}) needs {need} ranks, but the world has {world}; start it with "
            f"`mpiexec -n {known}`, or change the sizes."
        )
    return ProcessMesh(np.arange(world).reshape(shape), list(sizes), device=device)


def _grid(ranks: Any) -> np.ndarray:
    try:
        grid = np.asarray(ranks)
    except ValueError:
        grid = np.empty(0)
    if grid.size == 0 or grid.ndim == 0 or grid.dtype.kind not in "iu":
        raise ValueError(
            f"ProcessMesh: ranks is {ranks!r}; give integers in a list, or in nested lists of "
            "equal length, such as [[0, 1], [2, 3]]."
        )
    rank, times = Counter(grid.ravel().tolist()).most_common(1)[0]
    if times > 1:
        raise ValueError(
            f"ProcessMesh: rank {rank} is repeated, {times} times; list each rank at most once."
        )
    if grid.min() < 0:
        raise ValueError(f"ProcessMesh: rank {grid.min()} is negative; ranks count from 0.")
    if grid.max() >= (world := get_world_size()):
        raise ValueError(
            f"ProcessMesh: rank {grid.max()} is outside the world, whose size is {world}; start "
            f"it with `mpiexec -n {grid.max() + 1}`, or use ranks below {world}."
        )
    return grid
