"""Brings all ranks to one verdict on a predicate."""

from typing import Any

from autodist.core.context import current
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.world import share
from autodist.layout.mesh import Mesh


def checked_predicate(caller: str, value: Any) -> Tensor:
    try:
        x = as_tensor(value)
    except TypeError:
        raise TypeError(f"{caller}: the predicate is {value!r}; give a bool tensor.") from None
    if x.size != 1:
        raise ValueError(
            f"{caller}: the predicate has shape {x.shape}, not one element; reduce it with any() "
            "or all()."
        )
    return x


class Judge:
    """Reads the predicates of one loop, or of one `cond`.

    Ranks outside a predicate's mesh must follow the others, so the world is asked. If it turns
    out that each rank is inside its own, as with `mesh["tp"]`, the meshes go their own ways.
    """

    def __init__(self) -> None:
        self._alone: set[Mesh] = set()

    def __call__(self, x: Tensor) -> bool:
        context, mesh = current(), x._spec.mesh
        if mesh is None or len(mesh._ranks) == context.size or mesh in self._alone:
            return bool(x)
        mine = bool(x) if x._spec.holds(context.rank) else None
        world = tuple(range(context.size))
        votes = share("the predicate of while_loop or cond", world, (mesh._digest, mine))
        if all(vote is not None for _, vote in votes):
            self._alone.add(mesh)
        return any(vote for where, vote in votes if where == mesh._digest)
