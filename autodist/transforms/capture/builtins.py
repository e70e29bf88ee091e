"""The instructions that are neither ops nor control flow. None of them computes or sends."""

from collections.abc import Callable
from typing import Any

from autodist.core import rng
from autodist.core.tensor import Tensor
from autodist.transforms.capture.symbols import Unassigned, alias


def _require(x: Tensor) -> None:
    """Raises if `x` is a loop variable with no value yet."""
    _ = x._spec


def _relabel(x: Tensor, stop_gradient: bool) -> Tensor:
    """The same value cut off from the tape, as a constant or as a new leaf."""
    x = alias(x)
    x._node = None
    x.stop_gradient = stop_gradient
    return x


BUILTINS: dict[str, Callable[..., Any]] = {
    "unassigned": Unassigned,
    "require": _require,
    "relabel": _relabel,
    "next_key": rng.next_key,
    "elements_before": lambda *shape: rng.elements_before(shape),
    "seed": rng.seed,
    "stream_position": rng.stream_position,
    "rewind_stream": rng.rewind_stream,
}
