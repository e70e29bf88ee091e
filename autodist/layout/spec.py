"""Everything about a tensor except its values, interned so that it hashes by identity."""

import hashlib
import math
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

from autodist.layout.dtypes import DType, bool_, float16, float32
from autodist.layout.layout import Layout, Placements, layout_of, replicated
from autodist.layout.mesh import Mesh, count_along, index_along
from autodist.layout.placement import Placement, ReduceType
from autodist.layout.split import Box, Shape, part_range

_interned: "WeakValueDictionary[tuple[Any, ...], Spec]" = WeakValueDictionary()
_interning = threading.Lock()


class Spec:
    """Shape, dtype, device, mesh and layout. A plain tensor has no mesh.

    A `hollow` spec belongs to a tensor that has no buffer on any rank, such as a meta-only save.
    Ops and reshards pass it on without computing or sending.
    """

    shape: Shape
    dtype: DType
    device: str
    mesh: Mesh | None
    layout: Layout
    hollow: bool

    def __new__(
        cls,
        shape: Shape,
        dtype: DType,
        device: str,
        mesh: Mesh | None = None,
        layout: Layout | None = None,
        hollow: bool = False,
    ) -> "Spec":
        key = (shape, dtype, device, mesh, layout or replicated(len(shape)), hollow)
        with _interning:
            spec = _interned.get(key)
            if spec is None:
                spec = _interned[key] = super().__new__(cls)
                spec.shape, spec.dtype, spec.device, spec.mesh, spec.layout, spec.hollow = key
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.dtype, self.device, self.mesh, self.layout, self.hollow)

    def but(self, **changes: Any) -> "Spec":
        """A spec that differs in the named fields."""
        names = ("shape", "dtype", "device", "mesh", "layout", "hollow")
        return Spec(**{name: getattr(self, name) for name in names} | changes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The size of the global value."""
        return math.prod(self.shape) * self.storage.itemsize

    @cached_property
    def storage(self) -> DType:
        """The dtype of the buffers. A part of a float16 value may be too large for float16."""
        return float32 if self.layout.partial and self.dtype == float16 else self.dtype

    @property
    def reduced(self) -> "Spec":
        """This spec with Replicate for Partial: the layout in which its gradient lies."""
        return self._reduced if self.layout.partial else self

    @cached_property
    def _reduced(self) -> "Spec":
        return self.but(layout=Layout(self.layout.dims))

    @property
    def whole(self) -> "Spec":
        """This spec, replicated on every axis."""
        return self.but(layout=None)

    @cached_property
    def placements(self) -> Placements | None:
        return None if self.mesh is None else Placements.of(self.layout, self.mesh.ndim)

    @cached_property
    def digest(self) -> int:
        """A hash that is equal in every process."""
        return digest(f"{self.shape}{self.dtype}{self.mesh and self.mesh._digest}{self.layout}")

    def holds(self, rank: int) -> bool:
        """Whether `rank` has a part, be it empty."""
        return self.mesh is None or rank in self.mesh._positions

    def share(self, rank: int) -> int | None:
        """Which of the distinct parts `rank` holds; None outside the mesh."""
        if self.mesh is None:
            return 0
        axes = self.layout.sharded_axes + self.layout.partial_axes
        return index_along(self.mesh, axes, rank) if self.holds(rank) else None

    def box(self, rank: int) -> Box:
        """The elements that `rank` holds. Outside the mesh every range is empty."""
        mesh = self.mesh
        if mesh is None:
            return tuple(map(range, self.shape))
        if not self.holds(rank):
            return (range(0),) * self.ndim
        return tuple(
            part_range(length, count_along(mesh, axes), index_along(mesh, axes, rank))
            if axes
            else range(length)
            for length, axes in zip(self.shape, self.layout.dims)
        )

    def __repr__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        return text if self.placements is None else f"{text} {list(self.placements)}"


def digest(text: str) -> int:
    """Hashes text to 56 bits. Unlike `hash`, it gives the same answer in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def placed_spec(
    shape: Shape, dtype: DType, mesh: Mesh, placements: Sequence[Placement], caller: str
) -> Spec:
    """The spec that a user asks for with a mesh and placements, checked."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"{caller}: mesh is {mesh!r}; make one with init_mesh(...) or ProcessMesh(ranks)."
        )
    if not isinstance(placements, list | tuple):
        raise TypeError(
            f"{caller}: placements is {placements!r}; give a list with one placement for each "
            f"axis of {mesh}."
        )
    try:
        return _placed_spec(shape, dtype, mesh, tuple(placements), caller)
    except TypeError:
        pass  # the cache cannot hash a nested list, so the checks run without it
    return _placed_spec.__wrapped__(shape, dtype, mesh, tuple(placements), caller)


@lru_cache(maxsize=4096)
def _placed_spec(
    shape: Shape, dtype: DType, mesh: Mesh, placements: tuple[Placement, ...], caller: str
) -> Spec:
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"{caller}: got {len(placements)} placements, {list(placements)}, for the "
            f"{mesh.ndim} axes of {mesh}; give one for each axis, Replicate() where it is unused."
        )
    layout = layout_of(placements, shape, caller)
    for _, kind in layout.partial:
        if kind in (ReduceType.kRedAny, ReduceType.kRedAll) and dtype != bool_:
            raise TypeError(
                f"{caller}: Partial({kind}) combines bools, and the tensor is {dtype}; "
                "cast it to bool, or use another reduce type."
            )
    return Spec(shape, dtype, mesh.device, mesh, layout)
