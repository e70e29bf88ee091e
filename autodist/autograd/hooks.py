"""Calls gradient hooks, and brings the ranks to one mind about what is reduced for them.

Backward leaves some gradients unreduced, and a hook must see them reduced. That takes all ranks of
a mesh, though only one may have the hook. So no rank decides from its own hooks: the first time in
a backward that it matters, the mesh's ranks tell each other where they have any.
"""

from collections import Counter
from collections.abc import Container, Sequence

from autodist.core.context import current
from autodist.core.node import Leaf, Node
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.world import anyone, share
from autodist.layout.mesh import Mesh
from autodist.ops.array.elementwise import astype
from autodist.ops.distributed.placing import laid_as

_WHAT = "backward, comparing hooks"


class Watchers:
    """Knows which leaves among `nodes`, and which `chains`, have a hook on any rank."""

    def __init__(self, nodes: Sequence[Node], chains: Container[Node]) -> None:
        self._nodes, self._chains = nodes, chains
        self.known: dict[Mesh, set[Node]] = {}

    def on(self, mesh: Mesh) -> set[Node]:
        """Those on this mesh or on none. The first call is collective over it."""
        if mesh not in self.known:
            rank, hooked = current().rank, [node for node in self._nodes if node.hooks]
            group = mesh._ranks if rank in mesh._positions else (rank,)
            found = anyone(_WHAT, group, bool(self._asked(hooked, mesh)))
            self.known[mesh] = _compared(self._asked(self._nodes, mesh), group) if found else set()
        return self.known[mesh]

    def _asked(self, nodes: Sequence[Node], mesh: Mesh) -> list[Node]:
        nodes = [node for node in nodes if type(node) is Leaf or node in self._chains]
        return [node for node in nodes if node.spec.mesh in (None, mesh)]


def _compared(nodes: Sequence[Node], group: tuple[int, ...]) -> set[Node]:
    """Ranks name a node by its spec, and by its place among those with that spec. Their plain
    tensors may differ in number, so those go by spec alone."""
    names, seen = {}, Counter[int]()
    for node in nodes:
        seen[node.spec.digest] += node.spec.mesh is not None
        names[node] = node.spec.digest, seen[node.spec.digest]
    watched = set().union(*share(_WHAT, group, [names[node] for node in nodes if node.hooks]))
    return {node for node in nodes if names[node] in watched}


def hooked(node: Node, grad: Tensor) -> Tensor:
    """The gradient once the node's hooks have seen it: `grad` itself, if they only looked."""
    spec = grad._spec
    for hook in list((node.hooks or {}).values()):
        given = grad._snapshot()  # it may be shared, and a hook may write to it
        result = hook(given)
        result = given if result is None else as_tensor(result)
        if result is given and given._fingerprint == grad._fingerprint:
            continue
        if result.shape != spec.shape:
            raise ValueError(
                f"a gradient hook returned shape {result.shape} for a gradient of shape "
                f"{spec.shape}; return that shape, or None."
            )
        grad = laid_as(astype(result, spec.dtype, copy=False), spec)._snapshot()
    return grad
