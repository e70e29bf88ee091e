"""Which nodes a backward visits, in what order, and which of them it need not settle."""

from collections.abc import Collection, Sequence
from operator import attrgetter

from autodist.core.node import Leaf, Node
from autodist.core.twins import twinned
from autodist.layout.dtypes import widens


@twinned
def schedule(
    roots: Sequence[Node], targets: Collection[Node] | None
) -> tuple[list[Node], set[Node]]:
    """The nodes that lead to a target, latest first, each leaf straight after its last use."""
    reached = dict.fromkeys(roots)
    stack = list(reached)
    while stack:
        for parent in stack.pop().parents:
            if parent is not None and parent not in reached:
                reached[parent] = None
                stack.append(parent)
    needed: set[Node] = set()
    earliest_first: list[Node] = []
    inner = sorted((n for n in reached if not isinstance(n, Leaf)), key=attrgetter("order"))
    for node in inner:
        for parent in node.parents:
            if (
                isinstance(parent, Leaf)
                and parent not in needed
                and (targets is None or parent in targets)
            ):
                needed.add(parent)
                earliest_first.append(parent)
        runs = not needed.isdisjoint(node.parents)
        if runs and node.freed:
            node.refuse_freed()
        if runs or (targets is not None and node in targets):
            needed.add(node)
            earliest_first.append(node)
    lone = [n for n in reached if isinstance(n, Leaf) and n not in needed]
    earliest_first += [leaf for leaf in lone if targets is None or leaf in targets]
    return earliest_first[::-1], needed


def linear_chains(nodes: Sequence[Node], targets: Collection[Node]) -> set[Node]:
    """The nodes that need no settling: reshards, narrowing casts, and linear chains to leaves.

    Settling a reshard would turn one reduce-scatter into an all-reduce, and settling such a chain
    would keep a parameter's reduction out of the buckets. Under autocast, each layer that reads a
    tensor casts it, and settling every cast would reduce that tensor's gradient once for each.
    """
    chain: set[Node | None] = {None}
    unsettled = set()
    for node in reversed(nodes):
        if not node.linear:
            if type(node) is Leaf:
                chain.add(node)
        elif chain.issuperset(node.parents):
            if node not in targets and _stays_on_its_mesh(node):
                chain.add(node)
                unsettled.add(node)
        elif (node.forwards or _narrows(node)) and node not in targets and _stays_on_its_mesh(node):
            unsettled.add(node)
    return unsettled


def _stays_on_its_mesh(node: Node) -> bool:
    """If not, ranks that know nothing of each other's hooks must agree on how the gradient lies."""
    mesh = node.spec.mesh
    for parent in node.parents:
        other = None if parent is None else parent.spec.mesh
        if other is not None and other is not mesh and other != mesh:
            return False
    return True


def _narrows(node: Node) -> bool:
    """Whether a linear node is a cast to a narrower dtype."""
    source = node.parents[0]
    if source is None or node.spec.dtype is source.spec.dtype or len(node.parents) > 1:
        return False
    return node.spec.shape == source.spec.shape and widens(node.spec.dtype, source.spec.dtype)
