"""Runs a graph with every op resolved beforehand. Each value has a slot in one list."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from autodist.core.context import current
from autodist.core.decide import scalar_mark, scalar_token
from autodist.core.dispatch import Op, run_step
from autodist.core.resolve import Step
from autodist.core.tensor import Tensor
from autodist.core.twins import twinned
from autodist.layout.split import box_shape
from autodist.transforms.capture.builtins import run_builtin
from autodist.transforms.capture.graph import Instruction, Region, Value
from autodist.transforms.capture.predicates import Judge
from autodist.transforms.capture.symbols import alias
from autodist.transforms.capture.tracer import step_for

Slots = list[Any]
Action = Callable[[Slots], None]
Runner = Callable[[Sequence[Any], Slots], list[Any]]


class _Loop(NamedTuple):
    """How the twin runs a ufunc's inner loop: `operand` has the result's shape, and if it `is_free`
    the result may go over it."""

    operand: int
    number: int
    array_type: type
    itemsize: int
    is_free: bool


class _Resolved(NamedTuple):
    """An op, and its slots. The data decides whether a loop variable needs a gradient yet.

    The rest is for the compiled twin: each constant operand's part and fingerprint, and how the
    bare and the taped step can run without a call of their ufunc.
    """

    taped: Step
    bare: Step
    inputs: Sequence[int]
    outputs: Sequence[int]
    finished: Sequence[int]
    constants: Sequence[tuple[Any, int] | None]
    loops: Sequence[_Loop | None]


@twinned
def _run_ops(ops: Sequence[_Resolved], slots: Slots) -> None:
    context = current()
    for taped, bare, inputs, outputs, finished, _, _ in ops:
        operands = [slots[slot] for slot in inputs]
        tapes = any(need and x._node is not None for x, need in zip(operands, taped.needed))
        results = run_step(context, taped if tapes else bare, operands)
        _store(slots, outputs, [results] if taped.single else results, finished)
        del operands, results


def _store(slots: Slots, at: Sequence[int], values: Sequence[Any], finished: Sequence[int]) -> None:
    for slot, value in zip(at, values):
        slots[slot] = value
    for slot in finished:
        slots[slot] = None


def _as_part(constant: Any, step: Step) -> Any:
    """A ufunc would make an array of a float on every call."""
    converts = isinstance(step.kernel, np.ufunc) and scalar_token(constant) is float
    return np.asarray(constant, step.spec.dtype) if converts else constant


def _looping(step: Step, dying: Sequence[int]) -> _Loop | None:
    """A bare ufunc's tensor operands all have the result's dtype."""
    kernel, frame, dtype = step.kernel, step.frame, step.spec.dtype
    if not (isinstance(kernel, np.ufunc) and frame and kernel.signature is None and kernel.nin < 3):
        return None
    shapes = list(map(box_shape, frame.input_boxes))
    if not any(shapes) or 0 in frame.shape or not set(shapes) <= {(), frame.shape}:
        return None
    saved = step.recipe.saves if step.recipe else ()
    free = [at for at in dying if shapes[at] and at not in saved]
    loop = kernel.types.index(f"{dtype.char * kernel.nin}->{dtype.char}")
    operand = free[0] if free else shapes.index(frame.shape)
    return _Loop(operand, loop, np.ndarray, dtype.itemsize, bool(free))


class Replay:
    """A region, resolved for the current rank."""

    def __init__(self, region: Region, taping: bool) -> None:
        self._taping, self._numbers = taping, region.numbers()
        self._blank: Slots = [None] * len(self._numbers)
        self._actions, _ = self._actions_of(region)
        self._results = self._slots(region.results)
        del self._blank[: len(region.arguments)]  # they have the first numbers
        # Only what an op has made for one result is sure to be nobody else's tensor.
        made = {
            v for each in region.instructions if isinstance(each.kind, Op) for v in each.results
        }
        results = list(region.results)
        self._shared = [i for i, v in enumerate(results) if v not in made or v in results[:i]]

    def run(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        slots = [*arguments, *self._blank]
        for action in self._actions:
            action(slots)
        results = [slots[slot] for slot in self._results]
        for position in self._shared:
            results[position] = alias(results[position])
        return results

    def _slot(self, operand: Any) -> int:
        if isinstance(operand, Value):
            return self._numbers[operand]
        self._blank.append(operand)
        return len(self._blank) - 1

    def _slots(self, operands: Sequence[Any]) -> list[int]:
        return list(map(self._slot, operands))

    def _actions_of(self, region: Region) -> tuple[list[Action], list[int]]:
        """They drop each tensor after its last use, as eager mode does, but for these results."""
        last_use = dict.fromkeys(region.arguments, 0)
        for position, instruction in enumerate(region.instructions):
            last_use |= {value: position for value in instruction.reads() if value in last_use}
            last_use |= dict.fromkeys(instruction.results, position)
        last_use |= {value: -1 for value in region.results if value in last_use}
        dead = defaultdict(list)
        for value, position in last_use.items():
            dead[position].append(self._numbers[value])
        actions: list[Action] = []
        numbered = enumerate(region.instructions)
        for are_ops, stretch in groupby(numbered, lambda each: isinstance(each[1].kind, Op)):
            if are_ops:
                ops = [self._resolved(each, dead[position]) for position, each in stretch]
                actions.append(partial(_run_ops, ops))
            else:
                actions += [self._control(each, dead[position]) for position, each in stretch]
        return actions, dead[-1]

    def _region(self, region: Region) -> Runner:
        """A branch or a part of a loop, which shares the slots."""
        actions, returned = self._actions_of(region)
        inputs, outputs = self._slots(region.arguments), self._slots(region.results)

        def run(arguments: Sequence[Any], slots: Slots) -> list[Any]:
            for slot, value in zip(inputs, arguments):
                slots[slot] = value
            for action in actions:
                action(slots)
            results = list(map(slots.__getitem__, outputs))
            for slot in returned:
                slots[slot] = None
            return results

        return run

    def _resolved(self, instruction: Instruction, finished: Sequence[int]) -> _Resolved:
        taped = step_for(instruction, self._taping and instruction.taped)
        inputs, outputs = self._slots(instruction.operands), self._slots(instruction.results)
        constants = [
            None if isinstance(x, Value) else (_as_part(x, taped), scalar_mark(x))
            for x in instruction.operands
        ]
        bare = step_for(instruction, False)
        dying = [i for i, at in enumerate(inputs) if at in finished]
        plans = [_looping(step, dying) for step in (bare, taped)]
        return _Resolved(taped, bare, inputs, outputs, finished, constants, plans)

    def _control(self, instruction: Instruction, finished: Sequence[int]) -> Action:
        kind = instruction.kind
        inputs, outputs = self._slots(instruction.operands), self._slots(instruction.results)
        regions = list(map(self._region, instruction.regions))

        def run(slots: Slots) -> None:
            values = [slots[slot] for slot in inputs]
            if kind == "cond":
                values = regions[0 if Judge()(values[0]) else 1]((), slots)
            elif kind == "while_loop":
                judge, (test, body) = Judge(), regions
                while judge(test(values, slots)[0]):
                    values = body(values, slots)
            else:
                values = list(run_builtin(instruction, values))
            _store(slots, outputs, values, finished)

        return run
