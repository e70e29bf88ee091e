"""Sends a graph's instructions through dispatch again, so that another trace can record them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from autodist.core.context import current, setting
from autodist.core.dispatch import Op
from autodist.transforms.capture.branches import cond
from autodist.transforms.capture.builtins import run_builtin
from autodist.transforms.capture.graph import Instruction, Region, Value
from autodist.transforms.capture.loops import named_loop


def redispatch(region: Region, known: dict[Value, Any], *arguments: Any) -> list[Any]:
    """The region's results. `known` holds the values of the enclosing regions."""
    known.update(zip(region.arguments, arguments, strict=True))
    for instruction in region.instructions:
        operands = [known[x] if isinstance(x, Value) else x for x in instruction.operands]
        known.update(zip(instruction.results, _run(instruction, operands, known)))
    return [known[value] for value in region.results]


def _run(instruction: Instruction, operands: list[Any], known: dict[Value, Any]) -> Sequence[Any]:
    kind = instruction.kind
    regions = [partial(redispatch, region, known) for region in instruction.regions]
    if isinstance(kind, Op):
        with setting(grad_enabled=instruction.taped and current().modes.grad_enabled):
            results = kind(*operands, **instruction.attrs)
        return results if isinstance(results, tuple) else [results]
    if kind == "cond":
        return cond(*operands, *regions)
    if kind == "while_loop":
        names = [value.name for value in instruction.results]
        return named_loop(lambda *xs: regions[0](*xs)[0], regions[1], operands, names)
    return run_builtin(instruction, operands)
