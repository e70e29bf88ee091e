"""Moves gradients to where a step runs, and new weights back."""

from collections.abc import Iterable, Sequence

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
    grads = {each: each._grad for each in in_agreed_order(params) if each._grad is not None}
    if any(grad._spec.hollow and not each._spec.hollow for each, grad in grads.items()):
        raise RuntimeError(
            "step: a plain parameter was used on a mesh that this rank is outside, so its "
            "gradient is not here; place it on that mesh, with shard_tensor or parallelize."
        )
    reduced = laid_together("step", list(grads.values()), list(map(step_spec, grads)))
    for each, grad in zip(grads, reduced):
        each._as_leaf().grad = grad
    return dict(zip(grads, reduced))


def set_weights(params: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Gives each parameter its new value, which may be wider or cut more finely than it is."""
    weights = [
        weight if weight.dtype == each.dtype else astype(weight, each.dtype)
        for each, weight in zip(params, weights)
    ]
    for each, weight in zip(params, laid_together("step", weights, [p._spec for p in params])):
        if weight is not each:
            each._become(weight)
