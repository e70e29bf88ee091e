"""`cond`, eager and traced."""

from collections.abc import Callable
from typing import Any

from autodist.core.interpreters import primitive
from autodist.core.tensor import Tensor
from autodist.core.trees import Tree, flatten, flatten_result, sketch, unflatten
from autodist.layout.spec import Spec
from autodist.ops.distributed.placing import laid_as
from autodist.ops.hints import TensorLike
from autodist.transforms.capture.graph import Instruction, Region, Value
from autodist.transforms.capture.predicates import Judge, checked_predicate
from autodist.transforms.capture.symbols import Unassigned, UnassignedError, alias
from autodist.transforms.capture.tracer import Tracer

Branch = Callable[[], Any]


def cond(pred: TensorLike, true_fn: Branch, false_fn: Branch) -> Any:
    """`true_fn()` if `pred` holds, and otherwise `false_fn()`. Only that branch runs.

    It is differentiable, and every rank must call it. `to_static` captures both branches, whose
    results must then agree in shape and dtype, and lie as those of `true_fn` do.

    >>> import autodist as ad
    >>> clip = ad.to_static(lambda x: ad.cond(x.max() > 1, lambda: x / x.max(), lambda: x))
    >>> clip(ad.to_tensor([1.0, 4.0])).tolist(), clip(ad.to_tensor([0.5, 0.25])).tolist()
    ([0.25, 1.0], [0.5, 0.25])
    """
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond: true_fn and false_fn must be functions that take no arguments.")
    verdict = checked_predicate("cond", pred)
    if not isinstance(pred, Tensor):
        return true_fn() if pred else false_fn()
    return _branch(verdict, true_fn, false_fn)


@primitive
def _branch(verdict: Tensor, true_fn: Branch, false_fn: Branch) -> Any:
    # New tensors, as when captured: changing a result spares what the branch passed through.
    tensors: list[Tensor] = []
    tree = flatten(true_fn() if Judge()(verdict) else false_fn(), tensors)
    return unflatten(tree, map(alias, tensors))


@Tracer.handles(_branch)
def _record(tracer: Tracer, verdict: Tensor, *branches: Branch) -> Any:
    pred = tracer.operand(verdict)
    traced: list[tuple[Region, Tree, list[Tensor]]] = []
    for branch in branches:
        region = Region()
        tensors: list[Tensor] = []
        try:
            with tracer.inside(region):
                tree = flatten_result("cond: a captured branch", branch(), tensors)
            traced.append((region, tree, tensors))
        except UnassignedError as error:
            # The first trip may take the other branch, which then tells the variable's type.
            if not tracer.discovering or (branch is branches[1] and not traced):
                raise
            tracer.skipped.append(error)
    (_, tree, first), (_, other, second) = traced[0], traced[-1]
    if tree != other:
        raise ValueError(
            f"cond: true_fn returned {sketch(tree)!r} and false_fn {sketch(other)!r}; when they "
            "are captured, only the values of tensors may differ."
        )
    specs = list(map(_common_spec, first, second))
    for region, _, tensors in traced:
        with tracer.inside(region):
            region.results = [
                tracer.value_of(
                    x if spec is None or isinstance(x, Unassigned) else laid_as(x, spec)
                )
                for x, spec in zip(tensors, specs)
            ]
    regions = [region for region, _, _ in traced]
    results = [
        Value(spec, a.needs_grad or b.needs_grad, a.optional or b.optional, a.name * (not spec))
        for spec, a, b in zip(specs, regions[0].results, regions[-1].results)
    ]
    outputs = tracer.record(Instruction("cond", [pred], results, regions=regions))
    return unflatten(tree, iter(outputs))


def _common_spec(*tensors: Tensor) -> Spec | None:
    specs = [x._spec for x in tensors if not isinstance(x, Unassigned)]
    if len({(spec.shape, spec.dtype) for spec in specs}) > 1:
        raise ValueError(
            f"cond: true_fn returned {specs[0]} where false_fn returned {specs[1]}; when they are "
            "captured, shape and dtype must be equal."
        )
    return min(specs, key=lambda spec: spec.mesh is None, default=None)
