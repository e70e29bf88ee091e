"""`backward` and `grad`: where gradients start, and where they end up."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from autodist.autograd.engine import Contributions, hooked, merge, propagate, settled
from autodist.core.context import current, setting
from autodist.core.node import Leaf, Node
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout.layout import Layout
from autodist.ops.array.creation import full_as
from autodist.ops.array.elementwise import add
from autodist.ops.distributed.buckets import Buckets
from autodist.ops.distributed.placing import clone


def backward(x: Tensor, grad: Any = None, *, retain_graph: bool = False) -> None:
    """Adds the gradient of this tensor to the `grad` of every leaf that it was computed from.

    `grad` weights the elements, and may be left out if there is only one. Gradients arrive in
    their leaf's layout, already reduced. The tape is freed unless `retain_graph` is set.
    """
    accumulate([_seed("backward", x, grad)], retain_graph)


def accumulate(seeds: Sequence[tuple[Node, Tensor]], retain: bool) -> None:
    """Runs backward from the seeds into the leaves' `grad`."""
    buckets, sync = Buckets("backward"), current().sync_gradients
    reduced: list[tuple[Leaf, Tensor, Contributions]] = []

    def arrive(leaf: Any, terms: Contributions) -> None:
        tensor = leaf.tensor()
        if tensor is None or tensor._node is not leaf:
            return
        earlier = tensor._grad
        if not sync and not leaf.hooks and _hold_back(tensor, terms):
            return
        if earlier is not None and earlier._spec.layout.partial and not leaf.hooks:
            merge(terms, earlier)
            tensor._grad = None
        arrived: Contributions = []
        reduced.append((leaf, tensor, arrived))
        for term in terms:
            buckets.add(term, leaf.grad_spec, arrived.append, _mark(term, leaf))

    propagate(seeds, None, arrive, buckets.poll, retain=retain, create_graph=False)
    with setting(grad_enabled=False):
        buckets.finish()
        for leaf, tensor, terms in reduced:
            total = reduce(add, terms)
            if leaf.hooks:
                total = hooked(leaf, total)
                total = Tensor(total._data, total._spec, total._fingerprint)  # not the hook's own
            if tensor._grad is not None:
                total = settled([tensor._grad, total], leaf.grad_spec)
            tensor._grad = total


def _mark(term: Tensor, leaf: Leaf) -> int:
    """A gradient's fingerprint does not depend on whose it is, so the guard is told that here."""
    owner = leaf.tensor()
    return hash((term._fingerprint, leaf.label, 0 if owner is None else owner._fingerprint))


def _hold_back(tensor: Tensor, terms: Contributions) -> bool:
    """Inside `no_sync`, keeps the gradient Partial, if its terms can be added without sending."""
    terms = terms if tensor._grad is None else [*terms, tensor._grad]
    specs = [term._spec for term in terms]
    first = specs[0]
    partial = {each for spec in specs for each in spec.layout.partial}
    alike = all((spec.mesh, spec.layout.dims) == (first.mesh, first.layout.dims) for spec in specs)
    if not (partial and alike and tensor._spec.mesh is not None):
        return False
    layout = Layout(first.layout.dims, tuple(sorted(partial, key=lambda each: each[0])))
    tensor._grad = clone(settled(terms, first.but(layout=layout)))
    return True


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No tensor's `grad` changes.

    Each lies in its input's layout, with Replicate for Partial. With `create_graph` they can be
    differentiated again. An input that the outputs do not depend on is an error, or gives None
    with `allow_unused`.

    >>> import autodist as ad
    >>> x = ad.to_tensor(3.0, stop_gradient=False)
    >>> (slope,) = ad.grad(x * x * x, x, create_graph=True)
    >>> slope.item(), ad.grad(slope, x)[0].item()
    (27.0, 18.0)
    """
    if isinstance(outputs, Tensor):
        nested = isinstance(grad_outputs, list | tuple) and len(grad_outputs) == 1
        nested = nested and (grad_outputs[0] is None or hasattr(grad_outputs[0], "shape"))
        outputs, grad_outputs = [outputs], grad_outputs if nested else [grad_outputs]
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not isinstance(grad_outputs, list | tuple):
        grad_outputs = [None] * len(outputs) if grad_outputs is None else [grad_outputs]
    if len(grad_outputs) != len(outputs):
        raise ValueError(f"grad: got {len(grad_outputs)} grad_outputs for {len(outputs)} outputs.")
    seeds = [_seed("grad", *each) for each in zip(outputs, grad_outputs)]
    for position, x in enumerate(inputs):
        if not isinstance(x, Tensor) or x._node is None:
            raise RuntimeError(
                f"grad: input {position} is not a tensor that needs a gradient; set "
                "stop_gradient=False on it before computing the outputs."
            )
    retain = create_graph if retain_graph is None else retain_graph
    grads = gradients(seeds, [x._node for x in inputs if x._node], retain, create_graph)
    for position, each in enumerate(grads):
        if each is None and not allow_unused:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {position}; pass allow_unused=True to "
                "get None for it."
            )
    return tuple(grads)


def gradients(
    seeds: Sequence[tuple[Node, Tensor]], nodes: Sequence[Node], retain: bool, create_graph: bool
) -> list[Tensor | None]:
    """The settled gradient at each node, or None where none arrives."""
    buckets = Buckets("grad")
    found: dict[Node, Contributions] = {}

    def arrive(node: Node, terms: Contributions) -> None:
        if create_graph:
            found[node] = [settled(terms, node.spec.reduced)]
            return
        found[node] = []
        for term in terms:
            mark = _mark(term, node) if isinstance(node, Leaf) else None
            buckets.add(term, node.spec.reduced, found[node].append, mark)

    propagate(seeds, set(nodes), arrive, buckets.poll, retain=retain, create_graph=create_graph)
    with setting(grad_enabled=create_graph):
        buckets.finish()
        totals = {node: reduce(add, terms) for node, terms in found.items()}
        totals = {n: hooked(n, t) if isinstance(n, Leaf) else t for n, t in totals.items()}
        return [clone(totals[node]) if node in totals else None for node in nodes]


def _seed(name: str, x: Tensor, weights: Any) -> tuple[Node, Tensor]:
    if x._node is None:
        raise RuntimeError(
            f"{name}: this tensor depends on nothing that needs a gradient; set "
            "stop_gradient=False on the leaves, and compute it outside no_grad()."
        )
    if weights is None:
        if x.size != 1:
            raise ValueError(
                f"{name}: the tensor has shape {x.shape}, not one element; reduce it, as with "
                "sum(), or pass a gradient of that shape."
            )
        return x._node, full_as(1.0, spec=x._spec.reduced)
    weights = as_tensor(weights)
    if weights.shape != x.shape:
        raise ValueError(f"{name}: the gradient has shape {weights.shape}, not {x.shape}.")
    return x._node, weights
