"""Walks the tape backward.

Contributions to a gradient are added locally, layout by layout. When a node is taken, its total
is settled: resharded once to its tensor's layout, Partial becoming Replicate. VJPs then find the
gradient and the saved operands in the layouts that the forward op chose, and send nothing.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from autodist.autograd.hooks import Watchers, hooked
from autodist.autograd.reuse import added_in_place
from autodist.autograd.schedule import linear_chains, schedule
from autodist.core.context import IN_A_VJP, current, setting
from autodist.core.node import Leaf, Node, Outlet
from autodist.core.tensor import Tensor
from autodist.core.twins import shared, twinned
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.array.complex_parts import real
from autodist.ops.array.elementwise import add, astype
from autodist.ops.array.reduction_ops import sum_over
from autodist.ops.array.shape import reshape
from autodist.ops.array.slicing import Blocks
from autodist.ops.distributed.placing import laid_as, mover
from autodist.plan.route import route

_settle = mover("backward")

Contributions = list[Tensor]
"""The terms of one gradient, no two in the same layout."""


def propagate(
    seeds: Sequence[tuple[Node, Tensor]],
    targets: Collection[Node] | None,
    arrive: Callable[[Any, Contributions, Watchers], None],
    between: Callable[[], None],
    *,
    retain: bool,
) -> None:
    """Calls `arrive` as the gradient of each target, by default each leaf, is complete.

    A leaf's contributions arrive unsettled and unhooked. `between` is called after every node.
    Call it inside `going_backward`.
    """
    nodes, needed = schedule([node for node, _ in seeds], targets)
    chains = linear_chains(nodes, targets or ())
    watchers = Watchers(nodes, chains)
    walk = _Walk({}, needed, chains, set(), watchers, targets, arrive, between, retain)
    for root, seed in seeds:
        _contribute(walk.pending, root, seed)
    _visit_all(walk, nodes)


def going_backward(create_graph: bool = False) -> setting:
    """The modes in which VJPs and hooks run."""
    return setting(grad_enabled=create_graph, in_backward=True, **IN_A_VJP)


@shared
@dataclass(slots=True)
class _Walk:
    """`chains` need no settling unless they have hooks; `unsettled` are known to have none."""

    pending: dict[Node, Any]
    needed: set[Node]
    chains: set[Node]
    unsettled: set[Node]
    watchers: Watchers
    targets: Collection[Node] | None
    arrive: Callable[[Any, Contributions, Watchers], None]
    between: Callable[[], None]
    retain: bool


@twinned
def _visit_all(walk: _Walk, nodes: Sequence[Node]) -> None:
    pending = walk.pending
    for node in nodes:
        if isinstance(node, Leaf):
            if node in pending:
                walk.arrive(node, _dense(pending.pop(node)), walk.watchers)
            continue
        wanted = list(map(walk.needed.__contains__, node.parents))
        if node in pending:
            grad = _total(walk, node, pending.pop(node))
            if walk.targets is not None and node in walk.targets:
                walk.arrive(node, [grad], walk.watchers)
            if type(node) is Outlet and True in wanted:
                _collect(pending, node, grad)
            elif True in wanted:
                _distribute(pending, node, grad, wanted)
            del grad
        if not walk.retain and True in wanted:
            node.free()
        walk.between()


def _total(walk: _Walk, node: Node, terms: Any) -> Any:
    """A node's gradient, or a joint's tuple of them."""
    if type(terms) is dict:
        return tuple(terms.values())
    terms, spec = _dense(terms), node.spec.reduced
    if len(terms) > 1 or node not in walk.chains or _is_watched(walk, node, terms[0]._spec):
        return hooked(node, settled(terms, spec))
    if node.hooks and not route(terms[0]._spec, spec).sends:
        seen = settled(terms, spec)
        if (changed := hooked(node, seen)) is not seen:
            return changed
    return terms[0]


def _is_watched(walk: _Walk, node: Node, found: Spec) -> bool:
    """Whether the ranks must send to settle this gradient, and one of them has a hook for it."""
    mesh = found.mesh
    if mesh is None or not route(found, node.spec.reduced).sends:
        return False
    if mesh not in walk.watchers.known:
        unwatched = walk.chains - walk.watchers.on(mesh)
        walk.unsettled.update(each for each in unwatched if each.spec.mesh is mesh)
    return node in walk.watchers.on(mesh)


def _dense(terms: list[Any]) -> Contributions:
    if len(terms) == 1 and type(terms[0]) is not Blocks:
        return terms
    dense: Contributions = []
    for term in terms:
        merge(dense, term.dense() if type(term) is Blocks else term)
    return dense


def _distribute(pending: dict[Node, Any], node: Node, grad: Any, wanted: Sequence[bool]) -> None:
    terms = node.backward(grad, wanted)
    for observer in current().gradient_observers:
        observer(node, terms)
    for parent, want, term in zip(node.parents, wanted, terms):
        if want and term is not None:
            assert parent is not None
            _contribute(pending, parent, term)


def _collect(pending: dict[Node, Any], outlet: Outlet, grad: Tensor) -> None:
    joint: Any = outlet.parents[0]
    grads = pending.setdefault(joint, dict.fromkeys(range(len(joint.specs))))
    earlier = grads[outlet.index]
    grads[outlet.index] = grad if earlier is None else add(earlier, grad)


def _contribute(pending: dict[Node, Any], node: Node, term: Tensor) -> None:
    if term._spec is not node.spec:
        term = _fitted(term, node)
    terms = pending.get(node)
    if terms is None:
        pending[node] = [term]
    else:
        merge(terms, term)


@shared
def merge(terms: list[Any], term: Any) -> None:
    """Adds `term` to the one that lies as it does, which sends nothing."""
    for index in range(len(terms)):
        if terms[index]._spec is not term._spec:
            continue
        if type(term) is not Blocks:
            total = added_in_place(terms, index, term)
            terms[index] = add(terms[index], term) if total is None else total
        elif not (other := terms[index]).takes(term):
            terms[index] = term
            merge(terms, other.dense())
        return
    terms.append(term)


@shared
def _fitted(term: Tensor, node: Node) -> Tensor:
    """Undoes the broadcasting, promotion and change of mesh that an operand went through."""
    if type(term) is Blocks:
        return term
    found, spec = term._spec, node.spec
    if found.shape != spec.shape:
        axes, keepdims = _stretched(found.shape, spec.shape)
        term = sum_over(term, axes=axes, keepdims=keepdims)
        if term._spec.shape != spec.shape:
            term = reshape(term, spec.shape)
    if found.dtype.kind == "c" != spec.dtype.kind:
        term = real(term)
        found = term._spec
    # A float16 Partial is cast once it is reduced, which for a leaf comes later, in a bucket.
    waits = (
        type(node) is Leaf and term._spec.storage != found.dtype and spec.mesh in (None, found.mesh)
    )
    if found.dtype is not spec.dtype and not waits:
        term = astype(term, spec.dtype, copy=False)
    if None is not spec.mesh is not found.mesh and found.mesh != spec.mesh:
        term = laid_as(term, spec.reduced, _settle)
    return term


@lru_cache(maxsize=1024)
def _stretched(broadcast: Shape, shape: Shape) -> tuple[tuple[int, ...], bool]:
    """The dims that broadcasting made or stretched, and whether any was stretched."""
    extra = len(broadcast) - len(shape)
    stretched = [dim for dim, length in enumerate(shape, extra) if length == 1 != broadcast[dim]]
    return (*range(extra), *stretched), bool(stretched)


def settled(terms: Contributions, spec: Spec) -> Tensor:
    """The sum of the terms, laid out as `spec`."""
    laid = [laid_as(term, in_dtype_of(term, spec), _settle) for term in terms]
    return summed(laid, spec)


def in_dtype_of(term: Tensor, spec: Spec) -> Spec:
    return spec if term._spec.dtype is spec.dtype else spec.but(dtype=term._spec.dtype)


def summed(terms: Contributions, spec: Spec) -> Tensor:
    """The sum of terms that lie alike, in the dtype of `spec`."""
    if len(terms) == 1 and terms[0]._spec is spec:
        return terms[0]
    return reduce(add, [astype(term, spec.dtype, copy=False) for term in terms])
