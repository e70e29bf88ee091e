"""Acts on a model's parameters or gradients element by element, as if they were one vector."""

from collections.abc import Iterable

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.ops.array.views import overwrite


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Holds each element of each gradient between `-clip_value` and `clip_value`.

    Gradients that `no_sync` left Partial are reduced first. `foreach` changes nothing.
    """
    if not (bound := float(clip_value)) >= 0:
        raise ValueError(f"clip_grad_value_: clip_value is {clip_value}; give 0 or more.")
    for each in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := each.grad) is not None:
            each.grad = ops.clip(grad, -bound, bound)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters flattened and joined. Differentiable."""
    return ops.concat([ops.reshape(each, each.size) for each in parameters])


@no_grad()
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The inverse of `parameters_to_vector`, in place. Each parameter keeps its layout."""
    targets, start = list(parameters), 0
    if vec.shape != (total := sum(each.size for each in targets),):
        raise ValueError(f"vector_to_parameters: vec has shape {vec.shape}; give ({total},).")
    for each in targets:
        overwrite(each, ops.reshape(vec[start : start + each.size], each.shape))
        start += each.size
