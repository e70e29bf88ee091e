"""The instructions that are neither ops nor control flow."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from autodist.core import rng
from autodist.core.context import setting
from autodist.core.tensor import Tensor
from autodist.ops.array.counting import mean_by
from autodist.transforms.capture.graph import Instruction
from autodist.transforms.capture.symbols import Unassigned, alias


def _require(x: Tensor) -> None:
    """Raises if `x` is a loop variable with no value yet."""
    _ = x._spec


def _relabel(x: Tensor, stop_gradient: bool) -> Tensor:
    """The same value cut off from the tape, as a constant or as a new leaf."""
    x = alias(x)._join(None)
    x.stop_gradient = stop_gradient
    return x


BUILTINS: dict[str, Callable[..., Any]] = {
    "unassigned": Unassigned,
    "require": _require,
    "relabel": _relabel,
    "counted_mean": mean_by,
    "next_key": rng.next_key,
    "elements_before": lambda *shape: rng.elements_before(shape),
    "seed": rng.seed,
    "stream_position": rng.stream_position,
    "rewind_stream": rng.rewind_stream,
}


def run_builtin(instruction: Instruction, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of one of the `BUILTINS`, or of a call of "python", which no file can name."""
    kind, attrs = str(instruction.kind), instruction.attrs
    with nullcontext() if instruction.taped else setting(grad_enabled=False):
        return attrs["call"](operands) if kind == "python" else [BUILTINS[kind](*operands, **attrs)]
