"""`backward` and `grad` with PyTorch's arguments."""

from collections.abc import Sequence
from typing import Any

from autodist import ops
from autodist.autograd import gradients
from autodist.core.tensor import Tensor
from autodist.ops.hints import TensorLike
from autodist.spellings.arguments import not_built
from autodist.spellings.deriving import method, named
from autodist.spellings.facts import retains_grad

Tensors = Tensor | Sequence[Tensor]
Weights = Tensor | Sequence[Tensor | None] | None


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Weights = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No tensor's `grad` changes.

    An unused input is an error, or gives None with `allow_unused`, or zeros with
    `materialize_grads`.
    """
    if is_grads_batched:
        raise not_built("grad", "is_grads_batched=True", "call it once for each, with retain_graph")
    inputs = _listed(inputs)
    found = gradients.grad(
        _listed(outputs),
        inputs,
        None if grad_outputs is None else _listed(grad_outputs),
        retain_graph=retain_graph,
        create_graph=create_graph,
        allow_unused=bool(allow_unused or materialize_grads),
    )
    if not materialize_grads:
        return found
    return tuple(
        ops.zeros_like(x, stop_gradient=not create_graph) if g is None else g
        for x, g in zip(inputs, found)
    )


def backward(
    tensors: Tensors,
    grad_tensors: Weights = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `grad` of every leaf, or only to that of `inputs`."""
    outputs = _listed(tensors)
    weights = [None] * len(outputs) if grad_tensors is None else _listed(grad_tensors)
    if len(weights) != len(outputs):
        raise ValueError(f"backward: got {len(weights)} gradients for {len(outputs)} tensors.")
    if inputs is None:
        seeds = [gradients._seed("backward", *each) for each in zip(outputs, weights)]
        gradients.accumulate(seeds, bool(retain_graph or create_graph), create_graph)
        return
    targets = list({id(x): x for x in _listed(inputs)}.values())
    found = grad(outputs, targets, weights, retain_graph, create_graph, allow_unused=True)
    for x, g in zip(targets, found):
        if g is not None and not retains_grad(x):
            x.grad = g if x.grad is None else x.grad + g


def _backward_method(
    input: Tensor,
    grad: TensorLike | None = None,
    retain_graph: bool | None = False,
    create_graph: bool = False,
    inputs: Tensors | None = None,
    *,
    gradient: TensorLike | None = None,
) -> None:
    """Adds the gradient of this tensor to the `grad` of every leaf, or only to that of `inputs`.

    `grad`, which PyTorch calls `gradient`, weights the elements, and may be left out if there is
    only one. Gradients arrive in their leaf's layout, already reduced. The tape is freed unless
    `retain_graph` is set.
    """
    weights: Any = grad if gradient is None else gradient
    if inputs is None and not create_graph:
        gradients.backward(input, weights, retain_graph=bool(retain_graph))
    else:
        backward(input, [weights], retain_graph or create_graph, create_graph, inputs=inputs)


method(named(_backward_method, "backward"))
