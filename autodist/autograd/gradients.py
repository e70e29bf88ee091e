"""`backward` and `grad`: where gradients start, and where they end up."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodist.autograd.engine import (
    Contributions,
    going_backward,
    in_dtype_of,
    merge,
    propagate,
    settled,
    summed,
)
from autodist.autograd.hooks import Watchers, hooked
from autodist.core.context import current
from autodist.core.node import Leaf, Node
from autodist.core.tensor import Tensor, about_to_use_gradients, as_tensor
from autodist.layout.layout import Layout
from autodist.layout.spec import Spec
from autodist.ops.array.creation import full_as
from autodist.ops.array.elementwise import astype
from autodist.ops.distributed.buckets import Buckets
from autodist.ops.distributed.placing import clone, untaped
from autodist.ops.hints import TensorLike

Seeds = Sequence[tuple[Node, Tensor]]


def backward(
    x: Tensor, grad: Any = None, *, retain_graph: bool | None = False, create_graph: bool = False
) -> None:
    """Adds the gradient of this tensor to the `grad` of every leaf that it was computed from.

    `grad` weights the elements, and may be left out if there is only one. Gradients arrive in
    their leaf's layout, already reduced. The tape is freed unless `retain_graph` is set. With
    `create_graph` it is kept too, and the gradients can be differentiated again.
    """
    accumulate([_seed("backward", x, grad)], bool(retain_graph or create_graph), create_graph)


class _Reduction:
    """Reduces gradients as they are complete, in the background unless that is to be taped."""

    def __init__(self, what: str, taped: bool) -> None:
        self.buckets, self._taped = Buckets(what), taped
        self._totals: dict[Any, Any] = {}
        """Each node's gradient, once it has one, in the order of `add`."""
        self._waiting: list[tuple[Node, list[int], Spec]] = []

    def add(self, node: Node, terms: Contributions, spec: Spec) -> None:
        if self._taped:
            terms = [settled(terms, spec)]
        elif type(node) is Leaf:
            # A gradient's fingerprint does not depend on whose it is, so the guard is told here.
            for at, x in enumerate(terms):
                terms[at] = Tensor(x._data, x._spec, hash((x._fingerprint, node.label, node.mark)))
        if len(terms) == 1 and terms[0]._spec is spec:
            self._totals[node] = terms[0]
            return
        self._totals[node], positions = None, []
        for x in terms:
            own = spec if x._spec.dtype is spec.dtype else in_dtype_of(x, spec)
            positions.append(self.buckets.add(x, own))
        self._waiting.append((node, positions, spec))

    def totals(self) -> dict[Any, Tensor]:
        results = self.buckets.finish()
        for node, positions, spec in self._waiting:
            total = results[positions[0]]
            if len(positions) > 1 or total._spec is not spec:
                total = summed([results[each] for each in positions], spec)
            self._totals[node] = total
        return self._totals


def accumulate(seeds: Seeds, retain: bool, create_graph: bool = False) -> None:
    """Runs backward from the seeds into the leaves' `grad`."""
    about_to_use_gradients()
    reduction, sync = _Reduction("backward", create_graph), current().modes.sync_gradients

    def arrive(leaf: Leaf, terms: Contributions, watchers: Watchers) -> None:
        if leaf.frozen:
            return
        if not (sync and leaf.grad is None):
            held = terms if leaf.grad is None else [*terms, leaf.grad]
            spec = None if sync or leaf.spec.mesh is None else _unreduced(held)
            mesh = (spec or held[-1]._spec).mesh
            joins = leaf.grad is not None and leaf.grad._spec.layout.partial
            # A hook must see this backward's gradient alone, and reduced.
            if mesh is not None and (spec or joins) and leaf not in watchers.on(mesh):
                if spec is not None:
                    leaf.grad = clone(settled(_kept(held, leaf), spec.but(dtype=leaf.spec.dtype)))
                    return
                merge(terms, leaf.grad)
                leaf.grad = None
        reduction.add(leaf, terms, leaf.grad_spec)

    with going_backward(create_graph):
        propagate(seeds, None, arrive, reduction.buckets.poll, retain=retain)
        for leaf, total in reduction.totals().items():
            if leaf.hooks:
                total = hooked(leaf, total) if create_graph else hooked(leaf, total)._join(None)
            if leaf.grad is not None:
                total = settled([leaf.grad, total], leaf.grad_spec)
            leaf.grad = clone(total) if create_graph else total


def collect(seeds: Seeds, totals: dict[Node, Contributions], holds: Callable[[Leaf], bool]) -> None:
    """Runs backward from the seeds into `totals`, past the leaves' hooks and `grad`.

    The Partial gradient of a leaf that it `holds` stays unreduced.
    """
    reduction = _Reduction("backward", False)

    def arrive(leaf: Leaf, terms: Contributions, _: Watchers) -> None:
        earlier = totals.pop(leaf, [])
        for term in terms:
            merge(earlier, term)
        if holds(leaf) and any(term._spec.layout.partial for term in earlier):
            totals[leaf] = _kept(earlier, leaf)
        else:
            reduction.add(leaf, earlier, leaf.grad_spec)

    with going_backward():
        propagate(seeds, None, arrive, reduction.buckets.poll, retain=False)
        totals.update((leaf, [total]) for leaf, total in reduction.totals().items())


def _kept(terms: Contributions, leaf: Leaf) -> Contributions:
    """The terms in the leaf's dtype, to stay unreduced. Float16 parts are float32 already."""
    kept: Contributions = []
    for x in terms:
        if x._spec.dtype is not leaf.spec.dtype:
            x = Tensor(x._data, x._spec.but(dtype=x._spec.storage), x._fingerprint)
        merge(kept, astype(x, leaf.spec.dtype, copy=False))
    return kept


def _unreduced(terms: Contributions) -> Spec | None:
    """The Partial spec in which these terms can be added without sending, if there is one."""
    specs = [term._spec for term in terms]
    first = specs[0]
    partial = {each for spec in specs for each in spec.layout.partial}
    alike = all((spec.mesh, spec.layout.dims) == (first.mesh, first.layout.dims) for spec in specs)
    one_kind_an_axis = len(dict(partial)) == len(partial)
    layout = Layout(first.layout.dims, tuple(sorted(partial, key=lambda each: each[0])))
    return first.but(layout=layout) if partial and alike and one_kind_an_axis else None


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: TensorLike | None = None,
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
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    seeds = [_seed("grad", y, weights) for y, weights in _weighted(outputs, grad_outputs)]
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


def _weighted(outputs: Tensor | Sequence[Tensor], weights: Any) -> Iterable[tuple[Tensor, Any]]:
    """Each output with its weights. Those of a lone output may be a list of numbers."""
    if isinstance(outputs, Tensor):
        is_single = isinstance(weights, list | tuple) and len(weights) == 1
        is_wrapped = is_single and (weights[0] is None or hasattr(weights[0], "shape"))
        return [(outputs, weights[0] if is_wrapped else weights)]
    if not isinstance(weights, list | tuple):
        weights = [None] * len(outputs) if weights is None else [weights]
    if len(weights) != len(outputs):
        raise ValueError(f"grad: got {len(weights)} grad_outputs for {len(outputs)} outputs.")
    return zip(outputs, weights)


def gradients(
    seeds: Seeds, nodes: Sequence[Node], retain: bool, create_graph: bool
) -> list[Tensor | None]:
    """The settled gradient at each node, or None where none arrives."""
    about_to_use_gradients()
    reduction = _Reduction("grad", create_graph)

    def arrive(node: Node, terms: Contributions, _: Watchers) -> None:
        reduction.add(node, terms, node.spec.reduced)

    with going_backward(create_graph):
        propagate(seeds, set(nodes), arrive, reduction.buckets.poll, retain=retain)
        totals = reduction.totals()
        totals = {n: hooked(n, t) if isinstance(n, Leaf) else t for n, t in totals.items()}
        # A gradient may be a slice of another, which `clone` would copy.
        own = clone if create_graph else untaped
        return [own(totals[node]) if node in totals else None for node in nodes]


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
        if x.dtype.kind == "c":
            raise RuntimeError(
                f"{name}: the tensor is {x.dtype}, and a loss must be real; take its real part or "
                "its abs(), or pass a gradient."
            )
        return x._node, full_as(1.0, spec=x._spec.reduced)
    weights = as_tensor(weights)
    if weights.shape != x.shape:
        raise ValueError(f"{name}: the gradient has shape {weights.shape}, not {x.shape}.")
    if weights.dtype.kind == "c" and x.dtype.kind != "c":
        raise TypeError(f"{name}: the gradient is complex and the tensor is not; pass a real one.")
    return x._node, weights
