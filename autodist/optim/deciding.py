"""Numbers that steer a step. Every rank gets the same bits, and so takes the same branches."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from autodist.backend import backend_for
from autodist.core.tensor import Tensor
from autodist.core.world import get_rank, get_world_size, share
from autodist.layout.dtypes import float64
from autodist.layout.spec import Spec

Vector: TypeAlias = list[Tensor]
"""One tensor for each parameter, lying as its gradient does."""


def deciders(tensors: Iterable[Any]) -> tuple[int, ...]:
    """The world if any of the tensors is on a mesh, and otherwise this rank alone."""
    if any(isinstance(x, Tensor) and x.process_mesh is not None for x in tensors):
        return tuple(range(get_world_size()))
    return (get_rank(),)


def all_finite(caller: str, ranks: tuple[int, ...], tensors: Iterable[Tensor]) -> bool:
    """Whether no rank has an infinity or a NaN in its parts. On the meta device none has."""
    held = [x for x in tensors if x._data is not None and x.device != "meta"]
    flags = _on_host(held, lambda xp, part: xp.isfinite(part).all())
    return all(share(caller, ranks, bool(flags.all())))


class Space:
    """Products and norms of vectors that lie as `specs`, on any mix of meshes."""

    def __init__(self, caller: str, ranks: tuple[int, ...], specs: Sequence[Spec]) -> None:
        self._caller, self._ranks = caller, ranks
        rank = get_rank()
        parts = [(spec.digest, spec.share(rank)) if spec.holds(rank) else None for spec in specs]
        by_rank = share(caller, ranks, parts)
        self._counted = []
        # A part counts on its first holder. Where each row of ranks has a mesh of its own, as with
        # `mesh["tp"]`, the first row speaks for all.
        for index, part in enumerate(parts):
            holders = [(peer, each[index]) for peer, each in zip(ranks, by_rank) if each[index]]
            if part is not None and part[0] == holders[0][1][0]:
                first = next(peer for peer, theirs in holders if theirs == part)
                self._counted += [index] * (first == rank)

    def dot(self, a: Vector, b: Vector) -> float:
        return self._total(lambda xp, x, y: (x * y).sum(dtype=float64), a, b)

    def sum_of_sizes(self, a: Vector) -> float:
        return self._total(lambda xp, x: abs(x).sum(dtype=float64), a)

    def largest_size(self, a: Vector) -> float:
        sizes = _on_host(self._own(a), lambda xp, x: abs(x).max())
        return float(np.max(share(self._caller, self._ranks, float(sizes.max(initial=0)))))

    def number(self, loss: Any) -> float:
        """The value of a loss, which some of the ranks may not hold."""
        is_absent = isinstance(loss, Tensor) and (
            loss._spec.hollow or not loss._spec.holds(get_rank())
        )
        mine = None if is_absent or loss is None else float(loss)
        values = [value for value in share(self._caller, self._ranks, mine) if value is not None]
        if not values:
            raise TypeError(f"{self._caller}: the closure returned {loss!r}; return the loss.")
        for value in values:
            if not (math.isclose(value, values[0], rel_tol=1e-3) or math.isnan(values[0])):
                raise RuntimeError(
                    f"{self._caller}: the closure returned {values[0]} on one rank and {value} on "
                    "another; return the loss of the whole batch, which is the same on all."
                )
        return values[0]

    def _own(self, a: Vector) -> Vector:
        return [a[index] for index in self._counted]

    def _total(self, reduce: Callable[..., Any], *vectors: Vector) -> float:
        first, *others = map(self._own, vectors)
        mine = sum(_on_host(first, reduce, *others).tolist())
        return sum(share(self._caller, self._ranks, float(mine)))


def _on_host(tensors: Vector, reduce: Callable[..., Any], *others: Vector) -> np.ndarray:
    """`reduce(xp, part, *other parts)` of each part that has elements, with one wait a device."""
    values = [np.zeros(0)]
    for device in sorted({x.device for x in tensors}):
        backend = backend_for(device)
        with np.errstate(all="ignore"):
            results = [
                reduce(backend.xp, x._data, *(y._data for y in ys)).astype(float64)
                for x, *ys in zip(tensors, *others)
                if x.device == device and x._data.size
            ]
        if results:
            values.append(backend.to_host(backend.xp.stack(results)))
    return np.concatenate(values)
