"""The model under search: what its traces tell, and the plans that its threads make."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from autodist.core.tensor import Tensor
from autodist.core.trees import tensors_in
from autodist.nn import Embedding, Linear, Module
from autodist.nn.experts import Experts
from autodist.parallel.auto.arrangement import Field, Plan, as_patterns, fields_of
from autodist.parallel.auto.dims import Cut, block_of, threads_of
from autodist.parallel.auto.rows import scales, splits_into_microbatches
from autodist.parallel.auto.stand_ins import lengths_in
from autodist.parallel.auto.tracing import (
    FAILURES,
    FEW_ROWS,
    Value,
    flops_in,
    leaking,
    stacks_of,
    traced,
)
from autodist.parallel.borrowing import slots_of


class Subject:
    """The trace falls into sections: block `i` is number `2 * i + 1`, and even ones lie between.

    Attributes:
        rows: The batch's, or 1 if it has none to share out.
        resizes: Whether the model takes a batch with other numbers of rows.
        splits: Whether microbatches give the same loss.
        autocasts: Whether its products take their operands in half precision.
        stack: The numbers of the blocks that a pipeline would share out.
        passes_only_results: Whether those hand nothing else to what comes later.
        homes: The section in which each parameter is first used.
        tied: The parameters that are used both before the stack and after it.
    """

    def __init__(self, model: Module, loss_fn: Callable[..., Tensor], batch: Sequence[Any]) -> None:
        self.model, self.loss_fn, self.batch = model, loss_fn, batch
        self.modules = dict(model.named_modules())
        self.trace = trace = traced(model, loss_fn, batch)
        self.rows = rows = trace.rows
        self.autocasts = any(call.step.op.name == "lower" for call in trace.calls)
        self._weight_names = [name for weight in trace.weights.values() for name in weight.names]
        self.resizes = self.splits = False
        if rows > 1:
            self._try_other_rows()

        stacks = stacks_of(model, trace)
        self.blocks = [block for stack in stacks for block in stack]
        self.threads = threads_of(trace, self.blocks, rows)
        busiest = max(stacks, key=lambda x: sum(flops_in(trace, b.span) for b in x), default=[])
        first = self.blocks.index(busiest[0]) if busiest else 0
        self.stack = range(first, first + len(busiest))

        self._bounds = [end for block in self.blocks for end in (block.span.start, block.span.stop)]
        self._uses: dict[Value, set[int]] = {}
        for at, call in enumerate(trace.calls):
            for x in call.operands:
                if isinstance(x, Value) and x in trace.weights:
                    self._uses.setdefault(x, set()).add(bisect_right(self._bounds, at))
        self.homes = {x: min(sections) for x, sections in self._uses.items()}
        self.tied = [x for x, at in self._uses.items() if len(self._ends_of(at)) == 2]
        leaks = leaking(trace, self.blocks)
        self.passes_only_results = leaks.isdisjoint(self.blocks[at].name for at in self.stack[:-1])
        self.never_skip(leaks | self._lending())
        given = zip(tensors_in(batch), trace.inputs)
        sequence = self.threads.sequence
        fields = {id(x): Field(x.shape[:1] == (rows,), sequence.get(value)) for x, value in given}
        self.fields = [fields_of(each, fields) for each in batch]

    def _try_other_rows(self) -> None:
        with_rows = partial(traced, self.model, self.loss_fn, self.batch)
        with contextlib.suppress(*FAILURES):  # a model may insist on its batch's size
            few = with_rows(FEW_ROWS)
            many = self.trace if self.rows > FEW_ROWS else with_rows(2 * FEW_ROWS)
            self.resizes = True
            if len(lengths_in(self.batch)) == 1:
                self.splits = splits_into_microbatches(few, many) and scales(
                    few, many, with_rows(1)
                )

    def _lending(self) -> set[str]:
        """The blocks whose weights are used outside them, as by a penalty in the loss."""
        sections = {block.name: 2 * at + 1 for at, block in enumerate(self.blocks)}
        return {
            block
            for x, used in self._uses.items()
            for name in self.trace.weights[x].names
            if (block := block_of(name, sections)) and used != {sections[block]}
        }

    def never_skip(self, names: Container[str]) -> None:
        self.blocks = [x._replace(skippable=False) if x.name in names else x for x in self.blocks]

    def _ends_of(self, sections: set[int]) -> set[str]:
        before, after = 2 * self.stack.start, 2 * self.stack.stop
        return {"first" if at <= before else "last" for at in sections if not before < at < after}

    def ends(self) -> dict[str, tuple[str, ...]]:
        """Patterns for the modules with weights that run before the stack, and after it."""
        blocks = {self.blocks[at].name: None for at in self.stack}
        outside = [
            x for x, each in self.modules.items() if slots_of([each]) and not block_of(x, blocks)
        ]
        found: dict[str, dict[str, None]] = {"first": {}, "last": {}}
        for name in outside:
            visits = self.trace.visits.get(name, ()) if name else ()
            for end in self._ends_of({bisect_right(self._bounds, x.span.start) for x in visits}):
                found[end][name] = None
        for x, sections in self._uses.items():  # a weight may be read without a call of its module
            holders = [name.rpartition(".")[0] for name in self.trace.weights[x].names]
            for end in self._ends_of(sections):
                if holders[0] in outside and found[end].keys().isdisjoint(holders):
                    found[end][holders[0]] = None
        return {end: tuple(as_patterns(names, self.modules)) for end, names in found.items()}

    def names_of(self, cut: Cut) -> dict[str, int]:
        """The parameters of `cut`, under all their names."""
        weights = self.trace.weights
        return {name: dim for x, dim in cut.items() if x in weights for name in weights[x].names}

    def placements(self, cut: Cut) -> Plan:
        return as_patterns(self.names_of(cut), self._weight_names)

    def loose_experts(self) -> list[str]:
        """Patterns for the experts' weights that `fully_shard` does not know as such."""
        weights = self.trace.weights
        holders = {x: weights[x].names[0].rpartition(".")[0] for x in self.threads.experts}
        loose = {x: 0 for x, name in holders.items() if not isinstance(self.modules[name], Experts)}
        return list(self.placements(loose))

    def styles(self, cut: Cut, sequence: bool) -> Plan:
        """`placements`, with a style for each layer that has one. `sequence` cuts the norms."""
        dims, styled = self.names_of(cut), {}
        for path, module in self.modules.items():
            own = {name: dims.get(f"{path}.{name}") for _, name in slots_of([module])}
            if style := path and _style_of(module, own):
                styled[path] = style
                for name in own:
                    dims.pop(f"{path}.{name}", None)
            elif sequence and path and self._is_a_norm(path, own):
                styled[path] = "SequenceParallel"
        return as_patterns(styled, self.modules) | as_patterns(dims, self._weight_names)

    def _is_a_norm(self, path: str, own: dict[str, int | None]) -> bool:
        """Whether a module has only whole vectors, and keeps a (batch, sequence, width) shape."""
        module, visits = self.modules[path], self.trace.visits.get(path, ())
        if not (visits and own and set(own.values()) == {None}):
            return False
        shapes = {
            tuple(x.spec.shape for x in each) for v in visits for each in (v.inputs, v.outputs)
        }
        keeps = len(shapes) == 1 and [len(shape) for shape in next(iter(shapes))] == [3]
        return keeps and all(x.ndim == 1 for x in module.parameters())


def _style_of(module: Module, cuts: dict[str, int | None]) -> str | None:
    if not isinstance(module, Linear | Embedding) or not cuts.keys() <= {"weight", "bias"}:
        return None
    output = int(isinstance(module, Embedding))
    if cuts.get("weight") == output and cuts.get("bias", 0) == 0:
        return "ColwiseParallel"
    return (
        "RowwiseParallel" if (cuts.get("weight"), cuts.get("bias")) == (1 - output, None) else None
    )
