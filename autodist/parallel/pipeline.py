"""Pipeline parallelism: stages on meshes of their own, fed in microbatches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from autodist.autograd.gradients import accumulate
from autodist.core.context import current, setting
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.world import ProcessMesh
from autodist.layout.split import part_range
from autodist.nn import Module
from autodist.nn.parameter import place
from autodist.ops.array.creation import full_like
from autodist.ops.array.slicing import slice_along
from autodist.ops.distributed.placing import laid_as, move_to
from autodist.parallel.borrowing import Slot, StandingIn, slots_of
from autodist.parallel.microbatch_loss import MicrobatchLoss
from autodist.parallel.schedule import global_order
from autodist.parallel.specs import onto
from autodist.parallel.zero import Unit
from autodist.transforms.recompute import within


class Pipeline:
    """Runs `stages[i]` on `meshes[i]`, each stage's output, a tensor or a tuple, feeding the next.

    Parameters move to their stage's mesh, and they and the activations stay cut along axes of the
    same name, so `parallelize` and `fully_shard` may come before or after. A weight that stages
    share stays one parameter, on one of their meshes.

    `loss_fn(output, targets)` must be a mean over the rows; a Module joins the last stage's mesh.
    `schedule` is "1f1b", which keeps at most one microbatch for each stage from here to the last,
    or "gpipe", which keeps them all.
    """

    def __init__(
        self,
        stages: Sequence[Module],
        meshes: Sequence[ProcessMesh],
        loss_fn: Callable[..., Tensor],
        *,
        microbatches: int,
        schedule: str = "1f1b",
    ) -> None:
        self._stages, self._meshes = list(stages), list(meshes)
        if not self._stages or len(self._stages) != len(self._meshes):
            raise ValueError(
                f"Pipeline: got {len(self._stages)} stages and {len(self._meshes)} meshes; give "
                "one mesh for each of one or more stages."
            )
        for stage, mesh in zip(self._stages, self._meshes):
            if not (isinstance(stage, Module) and isinstance(mesh, ProcessMesh)):
                raise TypeError(
                    f"Pipeline: a stage is a Module with a ProcessMesh, not {type(stage).__name__} "
                    f"with {type(mesh).__name__}."
                )
        if schedule not in ("1f1b", "gpipe"):
            raise ValueError(f'Pipeline: schedule is {schedule!r}; use "1f1b" or "gpipe".')
        if not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"Pipeline: microbatches is {microbatches!r}; give 1 or more.")
        self._loss_fn, self._microbatches, self._schedule = loss_fn, microbatches, schedule
        ranks = sorted({rank for mesh in self._meshes for rank in mesh._ranks})
        self._everyone = ProcessMesh(ranks, device=self._meshes[-1].device)

        homes: dict[Tensor, list[ProcessMesh]] = {}
        criterion = [(loss_fn, self._meshes[-1])] if isinstance(loss_fn, Module) else []
        for stage, mesh in (*zip(self._stages, self._meshes), *criterion):
            for x in (*stage.parameters(), *stage.buffers()):
                homes.setdefault(x, []).append(mesh)
        for x, candidates in homes.items():
            if x._spec.mesh not in candidates:
                before = x._node
                place(x, onto(x._spec, candidates[0]))
                if isinstance(before, Leaf) and isinstance(x._node, Leaf):  # shard_optimizer's
                    x._node.grad_spec = onto(before.grad_spec, candidates[0])

    def __call__(self, inputs: Any) -> Any:
        """The last stage's output for a whole batch, for evaluation. A tensor returns replicated
        on all the pipeline's ranks."""
        values = _tensors(inputs)
        for stage, mesh in zip(self._stages, self._meshes):
            slots = _foreign(stage, mesh)
            with _borrowing(slots, [_moved(getattr(*slot), mesh) for slot in slots]):
                output = stage(*[_moved(x, mesh) for x in values])
            values = _tensors(output)
        shared = tuple(self._shared(x) for x in values)
        return shared[0] if isinstance(output, Tensor) else shared

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Runs forward and backward over one batch, which is cut into microbatches along dim 0.

        Gradients accumulate as in `backward`, and equal those of the unpipelined model, random
        draws included. Returns the loss on every rank of the pipeline.
        """
        return self._shared(_Step(self, _tensors(inputs), targets).run())

    def _shared(self, x: Tensor) -> Tensor:
        return move_to(x, x._spec.but(mesh=self._everyone, layout=None))


def _tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, tuple) else [value]
    for each in values:
        if each is None or isinstance(each, dict) or (isinstance(each, list) and _has_tensor(each)):
            raise TypeError(
                f"Pipeline: got a {type(each).__name__} among the inputs, the targets or a stage's "
                "outputs; each of these is a tensor or a flat tuple of tensors."
            )
    return [as_tensor(each) for each in values]


def _has_tensor(values: list[Any]) -> bool:
    return any(isinstance(each, Tensor) for each in values)


def _moved(x: Tensor, mesh: ProcessMesh) -> Tensor:
    return laid_as(x, onto(x._spec, mesh))


def _foreign(stage: Module, mesh: ProcessMesh) -> list[Slot]:
    """The stage's parameters and buffers that lie on another stage's mesh."""
    slots = slots_of(stage.modules(), buffers=True)
    return [slot for slot in slots if getattr(*slot)._spec.mesh not in (None, mesh)]


@contextmanager
def _borrowing(slots: Sequence[Slot], copies: Sequence[Tensor]) -> Iterator[None]:
    marks = [x._fingerprint for x in copies]
    with within(partial(StandingIn, slots, copies)):
        yield
        for (module, name), mark in zip(slots, marks):
            if getattr(getattr(module, name), "_fingerprint", None) != mark:
                raise RuntimeError(
                    f"Pipeline: {type(module).__name__}.{name} is shared between stages and "
                    "changes in forward, so the change would be lost; give each stage its own."
                )


def _leaf_on(x: Tensor, mesh: ProcessMesh) -> Tensor:
    """A leaf with the value of `x` on `mesh`. Its gradient is handed back by hand."""
    leaf = move_to(x.detach(), onto(x._spec, mesh))
    leaf.requires_grad = x.requires_grad and current().grad_enabled
    return leaf


class _Step:
    """The state of one batch on its way through the pipeline."""

    def __init__(self, pipeline: Pipeline, inputs: Sequence[Tensor], targets: Any) -> None:
        self.pipeline, self.context = pipeline, current()
        self.inputs = [_moved(x, pipeline._meshes[0]) for x in inputs]
        self.targets = [_moved(x, pipeline._meshes[-1]) for x in _tensors(targets)]
        lengths = {x.shape[0] if x.shape else 0 for x in self.inputs + self.targets}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError(
                f"Pipeline: inputs and targets have shapes "
                f"{[x.shape for x in self.inputs + self.targets]}; dim 0 is the batch, which must "
                "be equal and not empty."
            )
        (self.rows,) = lengths
        whole = tuple(self.targets) if isinstance(targets, tuple) else self.targets[0]
        self.loss = MicrobatchLoss(pipeline._loss_fn, whole, self.rows)
        self.count = min(pipeline._microbatches, self.rows)
        self.draws = [self.context.draws]
        """Where the random stream stands as each stage begins."""
        self.received: dict[tuple[int, int], Sequence[Tensor]] = {}
        self.outputs: dict[tuple[int, int], Sequence[Tensor]] = {}
        self.grads: dict[tuple[int, int], Sequence[Tensor | None]] = {}
        self.losses: list[Tensor] = []
        self.loans: list[tuple[list[Slot], list[Tensor]]] = []

    def run(self) -> Tensor:
        pipeline = self.pipeline
        borrowed: dict[tuple[int, ProcessMesh], tuple[Tensor, Tensor]] = {}
        for stage, mesh in zip(pipeline._stages, pipeline._meshes):
            slots = _foreign(stage, mesh)
            tensors = [getattr(*slot) for slot in slots]
            for x in tensors:
                if (id(x), mesh) not in borrowed:
                    borrowed[id(x), mesh] = x, _leaf_on(x, mesh)
            self.loans.append((slots, [borrowed[id(x), mesh][1] for x in tensors]))
        for kind, *at in global_order(len(pipeline._stages), self.count, pipeline._schedule):
            getattr(self, kind)(*at)
        self.context.draws = self.draws[-1]
        seeds = [
            (x._node, leaf._grad)
            for x, leaf in borrowed.values()
            if x._node and leaf._grad is not None
        ]
        accumulate(seeds, retain=False)
        return sum(self.losses[1:], self.losses[0])

    def forward(self, stage: int, microbatch: int) -> None:
        pipeline, rows = self.pipeline, part_range(self.rows, self.count, microbatch)
        if stage == 0:
            arguments: Sequence[Tensor] = [slice_along(x, 0, rows) for x in self.inputs]
        else:
            arguments = self.received[stage, microbatch]
        # Each microbatch replays the whole batch's call numbers, at its own rows.
        self.context.draws = self.draws[stage]
        with setting(rows_before=rows.start, rows=len(rows)), _borrowing(*self.loans[stage]):
            output = pipeline._stages[stage](*arguments)
            if stage == len(pipeline._stages) - 1:
                output = self.loss(output, rows)
                if output.size != 1:
                    raise ValueError(
                        f"Pipeline: loss_fn gave shape {output.shape}; return the mean, one number."
                    )
                self.losses.append(output.detach())
                self.grads[stage, microbatch] = [full_like(output, 1)]
        if microbatch == 0:
            self.draws.append(self.context.draws)
        self.outputs[stage, microbatch] = _tensors(output)

    def activations(self, stage: int, microbatch: int) -> None:
        mesh = self.pipeline._meshes[stage + 1]
        outputs = self.outputs[stage, microbatch]
        self.received[stage + 1, microbatch] = [_leaf_on(x, mesh) for x in outputs]

    def gradients(self, stage: int, microbatch: int) -> None:
        leaves, outputs = (
            self.received.pop((stage + 1, microbatch)),
            self.outputs[stage, microbatch],
        )
        self.grads[stage, microbatch] = [
            None if leaf._grad is None else laid_as(leaf._grad, x._spec.reduced)
            for leaf, x in zip(leaves, outputs)
        ]

    def backward(self, stage: int, microbatch: int) -> None:
        pairs = zip(self.outputs.pop((stage, microbatch)), self.grads.pop((stage, microbatch)))
        seeds = [(x._node, grad) for x, grad in pairs if x._node and grad is not None]
        # Gradients are reduced once, at the end, unless holding them whole would undo fully_shard.
        last = microbatch == self.count - 1
        modules = self.pipeline._stages[stage].modules()
        sync = last or any(isinstance(each.forward, Unit) for each in modules)
        with setting(sync_gradients=sync and self.context.sync_gradients):
            # The inputs' own tape serves every microbatch, so only the last may free it.
            shared = stage == 0 and any(x.requires_grad for x in self.inputs)
            accumulate(seeds, retain=shared and not last)
