"""Times each section of a model under one cut, by a dry run that skips repeated blocks."""

import weakref
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from fnmatch import filter as matching
from functools import partial
from typing import Any

import numpy as np

from autodist.backend.meta import Storage
from autodist.core.context import current, observing
from autodist.core.modes import no_sync
from autodist.core.move import CommEvent
from autodist.core.node import Node
from autodist.core.resolve import Step
from autodist.core.trees import tensors_in
from autodist.costs.dry_runs import fake_world, planning_with
from autodist.costs.machine import Machine
from autodist.costs.prices import op_seconds, traffic_of, traffic_seconds
from autodist.parallel.auto.arrangement import Arrangement
from autodist.parallel.auto.dims import block_of
from autodist.parallel.auto.stand_ins import meta_batch, on_meta
from autodist.parallel.auto.subject import Subject
from autodist.parallel.cutting import Selection

FORWARD, BACKWARD, KEPT, SPIKE, RESULT = range(5)
"""A profile has a row for each section, with these columns: the seconds of each pass; the bytes
that forward leaves, and the most that a pass needs besides; and those of a block's result."""


class _Meter:
    """Observes a dry run, and books its time and memory to the section that is running."""

    def __init__(self, subject: Subject, machine: Machine) -> None:
        self.table = np.zeros((2 * len(subject.blocks) + 1, 5))
        self._machine, self._blocks = machine, subject.blocks
        self._starts, self._last_result = list[int](), None
        self._section = self._bytes = self._peak = self._base = 0
        self._column, self._seconds, self._overlapping = FORWARD, 0.0, 0.0

    def allocated(self, storage: Storage) -> None:
        self._bytes += storage.nbytes
        self._peak = max(self._peak, self._bytes)
        weakref.finalize(storage, self._freed, storage.nbytes)

    def _freed(self, nbytes: int) -> None:
        self._bytes -= nbytes

    def sent(self, event: CommEvent) -> None:
        seconds = traffic_seconds(self._machine, traffic_of(event))
        hidden = seconds * self._machine.overlap * event.overlaps
        self._overlapping += hidden
        self._seconds += seconds - hidden

    def ran(self, step: Step, *_: object) -> None:
        self._seconds += max(op_seconds(self._machine, step), self._overlapping)
        self._overlapping = 0.0

    def through(
        self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for a block's `forward`."""
        self.enter(2 * number + 1)
        self._starts.append(next(current().tape_order))
        result = self._last_result if self._blocks[number].skippable else forward(*args, **kwargs)
        following = self._blocks[number + 1 : number + 2]
        self._last_result = result if following and following[0].skippable else None
        held = [x._data.nbytes for x in tensors_in(result) if x._data is not None]
        self.table[self._section, RESULT] = sum(held)
        self.enter(2 * number + 2)
        self._starts.append(next(current().tape_order))
        return result

    def differentiated(self, node: Node, _: object) -> None:
        """The ops since the last node were this one's."""
        if (section := bisect_right(self._starts, node.order)) != self._section:
            seconds, self._seconds = self._seconds, 0.0
            self.enter(section)
            self._seconds = seconds
        self.table[section, BACKWARD] += self._seconds
        self._seconds = 0.0

    def enter(self, section: int, column: int | None = None) -> None:
        row, grown = self.table[self._section], self._bytes - self._base
        row[self._column] += self._seconds
        row[KEPT] += grown if self._column == FORWARD else 0
        row[SPIKE] = max(row[SPIKE], self._peak - max(self._base, self._bytes))
        self._section, self._seconds = section, 0.0
        self._base = self._peak = self._bytes
        self._column = self._column if column is None else column


def profiled(subject: Subject, machine: Machine, arrangement: Arrangement, rows: int) -> np.ndarray:
    """Forward and backward with `rows` for each rank. The gradients are not reduced."""
    skipped = {block.name: None for block in subject.blocks if block.skippable}
    every = list(subject.modules.items())
    kept = [(name, each) for name, each in every if block_of(name, skipped) is None]
    model, meter = Selection(kept), _Meter(subject, machine)
    names = [*dict(kept), *dict(model.named_parameters(remove_duplicate=False))]
    plans = {
        axis: {pattern: x for pattern, x in plan.items() if matching(names, pattern)}
        for axis, plan in arrangement.plans.items()
    }
    rows *= arrangement.sizes.get("ep", 1)
    touched = [*kept, *((name, subject.modules[name]) for name in skipped)]
    with (
        fake_world(arrangement.ranks),
        on_meta(touched),
        planning_with(meter.allocated),
        observing(
            op_observers=[meter.ran],
            comm_observers=[meter.sent],
            gradient_observers=[meter.differentiated],
        ),
    ):
        (mesh,) = arrangement.meshes()
        replace(arrangement, plans=plans).place(model, mesh)
        batch = arrangement.laid_out(
            meta_batch(subject.batch, rows if subject.resizes else None), mesh
        )
        for number, block in enumerate(subject.blocks):
            module = subject.modules[block.name]
            module.forward = partial(meter.through, number, module.forward)  # type: ignore[method-assign]
        for x in model.parameters():
            _ = x._data  # reading a stand-in's buffer makes it, before the meter starts
        meter.enter(0)
        meter.table[:] = 0
        loss = subject.loss_fn(subject.model, *batch)
        meter.enter(len(meter.table) - 1, BACKWARD)
        with no_sync():
            loss.backward()
        meter.enter(0)
    firsts = {block.name: 2 * at + 1 for at, block in enumerate(subject.blocks)}
    for block in subject.blocks:
        if block.skippable:
            meter.table[firsts[block.name]] = meter.table[firsts[str(block.kind)]]
    return meter.table
