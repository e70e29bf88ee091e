"""Activation checkpointing in PyTorch's spelling, over `recompute`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from autodist.spellings.arguments import not_built
from autodist.transforms.recompute import recompute

__all__ = ["checkpoint", "checkpoint_sequential"]

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> T:
    """`function(*args, **kwargs)`, keeping only its arguments: backward runs it again.

    The gradients are always those of the direct call, random draws included, whatever the options.
    """
    if context_fn is not None:
        raise not_built("checkpoint", "context_fn", "enter the context inside the function")
    return recompute(function, *args, **kwargs)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Applies `functions` in turn, in `segments` runs. Backward repeats every run but the last."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(
            f"checkpoint_sequential: segments is {segments}; give a number from 1 to that of the "
            f"functions, {len(layers)}."
        )
    size = len(layers) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = recompute(_in_turn, layers[start : start + size], input)
    return _in_turn(layers[last:], input)


def _in_turn(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
