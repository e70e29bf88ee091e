"""Moves gradients to where a step runs, and new weights back."""

from collections.abc import Iterable, Sequence
from typing import Any

from autodist.core.tensor import Tensor, about_to_use_gradients, in_agreed_order
from autodist.layout.spec import Spec
from autodist.ops.array.elementwise import astype
from autodist.ops.distributed.buckets import laid_together


def step_spec(param: Tensor) -> Spec:
    """How a parameter's reduced gradient lies."""
    return param._as_leaf().grad_spec


def reduced_gradients(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """The gradient of each parameter that has one, in the ranks' agreed order. From now on each
    lies as its `step_spec`, also one that `no_sync` left Partial."""
    about_to_use_gradients()
    grads, moving = {}, []
    for each in in_agreed_order(params):
        leaf: Any = each._leaf
        if (grad := leaf.grad) is None:
            continue
        grads[each] = grad
        if grad._spec is not leaf.grad_spec:
            moving.append(each)
    if any(grads[each]._spec.hollow and not each._spec.hollow for each in moving):
        raise RuntimeError(
            "step: a plain parameter was used on a mesh that this rank is outside, so its "
            "gradient is not here; place it on that mesh, with shard_tensor or parallelize."
        )
    reduced = laid_together("step", [grads[each] for each in moving], list(map(step_spec, moving)))
    for each, grad in zip(moving, reduced):
        each._as_leaf().grad = grads[each] = grad
    return grads


def set_weights(params: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Gives each parameter its new value, which may be wider or cut more finely than it is."""
    new = {each: weight for each, weight in zip(params, weights) if weight is not each}
    narrowed = [astype(weight, each.dtype, copy=False) for each, weight in new.items()]
    for each, weight in zip(new, laid_together("step", narrowed, [each._spec for each in new])):
        each._become(weight)
