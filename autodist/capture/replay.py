"""Runs a graph with every op resolved beforehand.

A value is a slot in three lists: its part, its fingerprint and its node. No tensor is made for it
unless the tape, a collective or the caller needs one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from autodist.capture.builtins import BUILTINS
from autodist.capture.graph import Instruction, Region, Value
from autodist.capture.predicates import Judge
from autodist.capture.symbols import Unassigned
from autodist.capture.tracer import step_for
from autodist.core.context import current
from autodist.core.decide import scalar_mark
from autodist.core.dispatch import Op, run_step
from autodist.core.resolve import Step
from autodist.core.tape import OpNode, TensorWrapper
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec

Slots = list[Any]
Action = Callable[[Slots, Slots, Slots], None]
Runner = Callable[[Sequence[Any], Slots, Slots, Slots], list[Any]]


class Replay:
    """A region, resolved for the current rank. With `observed`, every op tells the observers."""

    def __init__(self, region: Region, taping: bool, observed: bool) -> None:
        self._taping, self._observed = taping, observed
        self._slots = region.numbers()
        self._specs: list[Spec | None] = [value.spec for value in self._slots]
        self._parts: Slots = [None] * len(self._slots)
        self._marks: Slots = [0] * len(self._slots)
        self._run = self._region(region)

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        # As in dispatch, kernels do not warn. A decorator's frame would pass for the user's line.
        with np.errstate(all="ignore"):
            return self._run(arguments, self._parts[:], self._marks[:], [None] * len(self._parts))

    def _constant(self, part: Any, mark: int) -> int:
        self._specs.append(None)
        self._parts.append(part)
        self._marks.append(mark)
        return len(self._parts) - 1

    def _slots_of(self, operands: Sequence[Any]) -> list[int]:
        return [
            self._slots[x] if isinstance(x, Value) else self._constant(x, scalar_mark(x))
            for x in operands
        ]

    def _loader(self, slots: Sequence[int]) -> Callable[[Slots, Slots, Slots], list[Any]]:
        typed = [(slot, self._specs[slot]) for slot in slots]
        return lambda parts, marks, nodes: [
            parts[slot]
            if spec is None or type(parts[slot]) is Unassigned
            else Tensor(parts[slot], spec, marks[slot], nodes[slot])
            for slot, spec in typed
        ]

    def _region(self, region: Region) -> Runner:
        # A part is dropped after its last use, as it is in eager mode.
        last_use = dict.fromkeys(region.arguments, 0)
        for position, instruction in enumerate(region.instructions):
            last_use |= {value: position for value in instruction.reads() if value in last_use}
            last_use |= dict.fromkeys(instruction.results, position)
        last_use |= {value: -1 for value in region.results if value in last_use}
        dead = defaultdict(list)
        for value, position in last_use.items():
            dead[position].append(self._slots[value])
        actions = [(self._action(each), dead[i]) for i, each in enumerate(region.instructions)]
        inputs, load = (
            self._slots_of(region.arguments),
            self._loader(self._slots_of(region.results)),
        )
        returned = dead[-1]

        def run(arguments: Sequence[Any], parts: Slots, marks: Slots, nodes: Slots) -> list[Any]:
            _store(inputs, arguments, parts, marks, nodes)
            for action, finished in actions:
                action(parts, marks, nodes)
                for slot in finished:
                    parts[slot] = None
            results = load(parts, marks, nodes)
            for slot in returned:
                parts[slot] = None
            return results

        return run

    def _action(self, instruction: Instruction) -> Action:
        kind, attrs = instruction.kind, instruction.attrs
        inputs, outputs = self._slots_of(instruction.operands), self._slots_of(instruction.results)
        if isinstance(kind, Op):
            step = step_for(instruction, self._taping and instruction.taped)
            simple = step.single and not (step.moves or step.closing or self._observed)
            if simple and step.kernel is not None and inputs:
                return self._kernel_only(step, inputs, outputs[0])
            return self._whole_step(step, step_for(instruction, False), inputs, outputs)
        load, regions = self._loader(inputs), list(map(self._region, instruction.regions))

        def run(*state: Slots) -> None:
            values = load(*state)
            if kind == "cond":
                values = regions[0 if Judge()(values[0]) else 1]((), *state)
            elif kind == "while_loop":
                judge, (test, body) = Judge(), regions
                while judge(test(values, *state)[0]):
                    values = body(values, *state)
            else:
                values = [BUILTINS[kind](*values, **attrs)]
            _store(outputs, values, *state)

        return run

    def _whole_step(self, taped: Step, bare: Step, inputs: list[int], outputs: list[int]) -> Action:
        load = self._loader(inputs)

        def run(parts: Slots, marks: Slots, nodes: Slots) -> None:
            parents = [nodes[slot] for slot in inputs]
            # The data decides whether a loop variable needs a gradient yet.
            step = taped if any(map(all, zip(parents, taped.needed))) else bare
            results = run_step(current(), step, load(parts, marks, nodes))
            _store(outputs, [results] if step.single else results, parts, marks, nodes)

        return run

    def _kernel_only(self, step: Step, inputs: list[int], out: int) -> Action:
        """`run_step` for an op with one output that moves nothing, which most are."""
        kernel, recipe, specs = step.kernel, step.recipe, step.taped_specs
        assert kernel is not None
        pick, pick_marks = _picker(inputs), _picker([self._constant(None, step.digest), *inputs])

        def untaped(parts: Slots, marks: Slots, nodes: Slots) -> None:
            parts[out] = kernel(*pick(parts))
            marks[out] = hash(pick_marks(marks))

        if recipe is None:
            return untaped
        nothing, order, blank = self._constant(None, 0), current().tape_order, object.__new__
        pick_parents = _picker([i if need else nothing for i, need in zip(inputs, step.needed)])
        slots = [*inputs, out]
        saves = [(slots[i], step.moved.get(i) or self._specs[slots[i]]) for i in recipe.saves]

        def taped(parts: Slots, marks: Slots, nodes: Slots) -> None:
            parts[out] = kernel(*pick(parts))
            marks[out] = hash(pick_marks(marks))
            nodes[out] = None
            parents = pick_parents(nodes)
            if any(parents):
                saved = []
                for slot, spec in saves:
                    if spec is None:
                        saved.append(parts[slot])
                        continue
                    # Filled in by hand: going through a Tensor takes a fifth of the op's time.
                    saved.append(wrapper := blank(TensorWrapper))
                    wrapper._data, wrapper._spec, wrapper._rebuild = parts[slot], spec, None
                    wrapper._fingerprint, wrapper._node = marks[slot], nodes[slot]
                nodes[out] = OpNode(next(order), recipe, parents, saved, specs)

        return taped


def _picker(slots: Sequence[int]) -> Callable[[Slots], Any]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _store(
    slots: Sequence[int], values: Sequence[Any], parts: Slots, marks: Slots, nodes: Slots
) -> None:
    for slot, x in zip(slots, values):
        if isinstance(x, Tensor) and type(x) is not Unassigned:
            parts[slot], marks[slot], nodes[slot] = x._data, x._fingerprint, x._node
        else:
            parts[slot], marks[slot] = x, scalar_mark(x) if isinstance(x, int) else 0
