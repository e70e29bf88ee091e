"""Pipeline parallelism: stages on meshes of their own, fed in microbatches."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from autodist.comm.site import user_depth
from autodist.core.context import current
from autodist.core.node import Leaf, Node
from autodist.core.rng import rewind_stream
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.trees import mapped, tensors_in, unflatten
from autodist.core.world import ProcessMesh
from autodist.layout.spec import Spec
from autodist.nn import Module
from autodist.nn.parameter import place
from autodist.ops.distributed.placing import move_to
from autodist.parallel.handover import Crew, Link, absent, moved, packed
from autodist.parallel.pipeline_step import Experience, PipelineStep, Stage, foreign
from autodist.parallel.schedule import check_schedule
from autodist.parallel.specs import onto


class Pipeline:
    """Runs `stages[i]` on `meshes[i]`, each stage's output feeding the next.

    Inputs, targets and outputs are any nests of tuples, lists and dicts of tensors, None and Python
    constants. A tuple is unpacked into a stage's arguments.

    Parameters move to their stage's mesh, and they and the activations stay cut along axes of the
    same name, so `parallelize` and `fully_shard` may come before or after. A weight that stages
    share stays one parameter, on one of their meshes.

    `loss_fn(output, targets)` gives a mean over the rows, or `(total, count)` for any other mean;
    a Module joins the last stage's mesh.

    `schedule` is "1f1b", which keeps at most one microbatch for each stage from here to the last;
    "gpipe", which keeps them all; "interleaved", which idles less where a mesh holds several
    stages, as in `[m0, m1, m0, m1]`; or "zero-bubble", which also fills the waits with weights'
    gradients.
    """

    def __init__(
        self,
        stages: Sequence[Module],
        meshes: Sequence[ProcessMesh],
        loss_fn: Callable[..., Any],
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
        check_schedule(schedule, microbatches)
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
                place(x, onto(x._spec, candidates[0]))

    def __call__(self, inputs: Any) -> Any:
        """The last stage's output for a whole batch, for evaluation. Its tensors return replicated
        on all the pipeline's ranks."""
        crew, values = Crew(self._everyone), as_tensors(inputs)
        for module, mesh in zip(self._stages, self._meshes):
            values, slots = (
                mapped(partial(moved, mesh=mesh), values),
                foreign(module.modules(), mesh),
            )
            stage = Stage(module, mesh, slots, [moved(getattr(*slot), mesh) for slot in slots])
            parcel, tensors = None, None
            with crew.stepping_through(mesh):
                parcel, tensors = packed(stage.run(values), mesh)
            if stage.problem:
                raise RuntimeError(stage.problem)
            parcel = crew.told(Link("a stage"), parcel, mesh, self._everyone)
            if tensors is None:
                pairs = zip(absent(parcel.specs), parcel.taped)
                tensors = [x._join(_Unseen(x._spec) if taped else None) for x, taped in pairs]
            rewind_stream(parcel.position)
            values = unflatten(parcel.tree, iter(tensors))
        return mapped(self._shared, values)

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Runs forward and backward over one batch, which is cut into microbatches along dim 0.
        A tensor whose dim 0 is 1, or that has none, goes whole to each.

        Gradients accumulate as in `backward`, and equal those of the unpipelined model, random
        draws and parameters' hooks included. Returns the loss on every rank of the pipeline.
        """
        step = PipelineStep(
            list(zip(self._stages, self._meshes)),
            self._everyone,
            self._loss_fn,
            as_tensors(inputs),
            as_tensors(targets),
            vars(self).setdefault("_experience", Experience()),
        )
        mixing = [module for module in step.modules if module._mixes_rows]
        loss = self._shared(step.run(1 if mixing else self._microbatches, self._schedule))
        if mixing and self._microbatches > 1:
            fix = getattr(mixing[0], "_unmixing", "use eval() on it, or another layer")
            warnings.warn(
                f"Pipeline: {type(mixing[0]).__name__} needs the whole batch in one call while it "
                f"trains, so that runs as one microbatch; {fix}.",
                stacklevel=user_depth(),
            )
        return loss

    def _shared(self, x: Tensor) -> Tensor:
        return move_to(x, x._spec.but(mesh=self._everyone, layout=None))


class _Unseen(Node):
    """The result of a stage that this rank could not step through."""

    __slots__ = ()

    def __init__(self, spec: Spec) -> None:
        self.order, self.spec, self.hooks = next(current().tape_order), spec, None
        self.parents = (Leaf(spec, 0),)

    def backward(self, grad: Any, wanted: Sequence[bool]) -> NoReturn:
        raise RuntimeError(
            "Pipeline: a stage reads its tensors' values, so other ranks cannot follow a backward "
            "through pipeline(inputs); train with pipeline.step(inputs, targets)."
        )


def as_tensors(value: Any) -> Any:
    """Arrays become tensors, and so does a list of numbers that is a whole argument."""
    if isinstance(value, tuple):
        items = [each if isinstance(each, tuple) else as_tensors(each) for each in value]
        value = getattr(value, "_make", tuple)(items)
    elif isinstance(value, list) and not tensors_in(value):
        with suppress(TypeError, ValueError):
            return as_tensor(value)
    elif hasattr(value, "__array__"):
        return as_tensor(value)
    elif tensors_in(getattr(value, "__dict__", None)) and not tensors_in(value):
        raise TypeError(
            f"Pipeline: a {type(value).__name__} holds tensors, which could not be cut into "
            "microbatches; pass them in a tuple, a list or a dict."
        )
    return mapped(as_tensor, value, np.ndarray)
