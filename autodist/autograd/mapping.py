"""Runs plain code on local parts, with the reductions that its gradients need.

Along a mesh axis where the ranks do different work, a local value and its local gradient lie in
dual ways: Shard with Shard, Replicate with Partial, and Partial with Replicate. Entering and
leaving are then each other's gradient, to any order.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from autodist.autograd.function import Function
from autodist.backend import backend_for
from autodist.core.context import current, observing
from autodist.core.interpreters import primitive
from autodist.core.modes import no_grad
from autodist.core.node import Leaf
from autodist.core.rng import fork_rng
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.world import ProcessMesh
from autodist.layout.layout import Layout
from autodist.layout.mesh import group_along
from autodist.layout.placement import Placement, ReduceType, Replicate
from autodist.layout.spec import Spec, placed_spec
from autodist.layout.split import Shape, box_shape
from autodist.ops.distributed import local
from autodist.ops.distributed.placing import laid_as

_SUM = ReduceType.kRedSum
Nested = Sequence[Sequence[Placement] | None]


def _dual(spec: Spec, varying: Collection[int]) -> Spec:
    """How the local gradients of the parts of `spec` lie."""
    kinds, cut = dict(spec.layout.partial), spec.layout.sharded_axes
    # A Partial maximum or average moves by as much as all its parts do, as a replica does.
    summed = [a for a in sorted(varying) if a not in cut and kinds.get(a) is not _SUM]
    return spec.but(layout=Layout(spec.layout.dims, tuple((a, _SUM) for a in summed)))


def _blank(shape: Shape, spec: Spec) -> Tensor:
    """What a rank outside the mesh has in place of a part."""
    return Tensor(backend_for("meta").empty(shape, spec.dtype), Spec(shape, spec.dtype, "meta"), 1)


class _Enter(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dual: Spec, shape: Shape, boxes: local.Boxes) -> Tensor:
        ctx.back = dual, x._spec, boxes
        blank = _blank(shape, dual)
        return local.own_part(x, blank, boxes) if dual.holds(current().rank) else blank

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return _Leave.apply(g, *ctx.back), None, None, None


class _Leave(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, spec: Spec, dual: Spec, boxes: local.Boxes) -> Tensor:
        ctx.dual, ctx.back = dual, (spec, part.shape, boxes)
        fingerprint = hash((spec.digest, local.next_assembly(spec.mesh)))
        if not spec.holds(current().rank):
            return Tensor(None, spec, fingerprint)
        return local.whole_of(part, spec, fingerprint, boxes)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return _Enter.apply(laid_as(g, ctx.dual), *ctx.back), None, None, None


def _nested(name: str, placements: Any) -> Nested:
    if not isinstance(placements, list | tuple) or not all(
        each is None or isinstance(each, list | tuple) for each in placements
    ):
        raise TypeError(
            f"local_map: {name} is {placements!r}; give one list of placements for each value, "
            "even if there is one value, as in [[Shard(0)]]."
        )
    return placements


def local_map(
    fn: Callable[..., Any], out_placements: Nested, in_placements: Nested | None = None
) -> Callable[..., Any]:
    """A function of distributed tensors that runs `fn` on each rank's parts. Differentiable.

    Both arguments hold one list of placements for each value, or None for one that is no tensor.
    Inputs are resharded to `in_placements`; without it they enter as they lie, plain ones as
    replicated. On a mesh axis where any input or output is not Replicate, a replicated input's
    gradient is summed, and a replicated output's counts once.

    >>> import autodist as ad
    >>> def main():
    ...     mesh = ad.init_mesh(x=2)
    ...     w = ad.shard_tensor(1.0, mesh, [ad.Replicate()], stop_gradient=False)
    ...     x = ad.shard_tensor([1.0, 2.0, 3.0, 4.0], mesh, [ad.Shard(0)])
    ...     ad.local_map(lambda w, x: (w * x).sum(), [[ad.Partial()]])(w, x).backward()
    ...     return w.grad.item()
    >>> ad.testing.simulate(main, 2)
    [10.0, 10.0]
    """
    outs = _nested("out_placements", out_placements)
    ins = None if in_placements is None else _nested("in_placements", in_placements)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if ins is not None and len(ins) != len(args):
            raise ValueError(
                f"local_map: in_placements has {len(ins)} entries for {len(args)} arguments; give "
                "one for each, None where it is no tensor."
            )
        if any(isinstance(x, Tensor) and x._spec.mesh for x in kwargs.values()):
            raise TypeError("local_map: a distributed tensor is a keyword; pass it by position.")
        meshes = {x._spec.mesh: None for x in args if isinstance(x, Tensor) and x._spec.mesh}
        if not meshes:
            return fn(*args, **kwargs)
        if len(meshes) > 1:
            raise ValueError(
                f"local_map: the inputs are on different meshes, {list(meshes)}; bring them to "
                "one with reshard(x, mesh, placements)."
            )
        mesh = cast(ProcessMesh, next(iter(meshes)))
        inputs = [_placed(x, mesh, each) for x, each in zip(args, ins or [None] * len(args))]
        return run_on_parts(fn, mesh, outs, *inputs, **kwargs)

    return mapped


@primitive
def run_on_parts(
    fn: Callable[..., Any], mesh: ProcessMesh, outs: Nested, /, *inputs: Any, **kwargs: Any
) -> Any:
    return _Call(functools.partial(fn, **kwargs), mesh, inputs, outs).run()


def _placed(x: Any, mesh: ProcessMesh, placements: Sequence[Placement] | None) -> Any:
    if placements is None and not (isinstance(x, Tensor) and x._spec.mesh is None):
        return x
    x = as_tensor(x)
    placements = [Replicate()] * mesh.ndim if placements is None else placements
    return laid_as(x, placed_spec(x.shape, x.dtype, mesh, placements, "local_map"))


class _Call:
    def __init__(
        self, fn: Callable[..., Any], mesh: ProcessMesh, inputs: Sequence[Any], outs: Nested
    ) -> None:
        self.fn, self.mesh, self.inputs, self.outs = fn, mesh, inputs, outs
        self.rank = current().rank
        self.inside = self.rank in mesh._positions
        self.stands_for = self.rank if self.inside else mesh._ranks[0]
        self._results: dict[tuple[Shape | None, ...], list[Shape]] = {}
        """The outputs' shapes, by the inputs'."""
        lists = [*outs, *(x.placements for x in inputs if isinstance(x, Tensor))]
        self.varying = {
            axis
            for placements in lists
            for axis, (placement, size) in enumerate(zip(placements or (), mesh.shape))
            if placement != Replicate() and size > 1
        }

    def run(self) -> Any:
        start = next(current().tape_order)
        try:
            result = self.fn(*map(self._enter, self.inputs))
        except Exception as error:
            if not self.inside:
                error.add_note(
                    f"local_map: rank {self.rank} is outside {self.mesh}, so it runs the function "
                    "on the meta device to learn the outputs' shapes."
                )
            raise
        pairs = zip(self._listed(result), self.outs)
        parts = [part if placements is None else as_tensor(part) for part, placements in pairs]
        if not self.inside or current().channel is None:  # no peer will tell its shapes
            self._results[self._shapes_of_inputs(self.stands_for)] = _shapes_of(parts, self.outs)
        if self.varying:
            _refuse_closed_over(parts, start)
        outputs = [
            part if placements is None else self._leave(position, part, placements)
            for position, (part, placements) in enumerate(zip(parts, self.outs))
        ]
        return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]

    def _enter(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        spec = x._spec
        if x.requires_grad and ReduceType.kRedProd in dict(spec.layout.partial).values():
            raise ValueError(
                f"local_map: the parts of {spec} have no gradient; reduce it with in_placements."
            )
        shape = box_shape(spec.box(self.stands_for))
        return _Enter.apply(x, _dual(spec, self.varying), shape, None)

    def _listed(self, result: Any) -> Sequence[Any]:
        parts = result if isinstance(result, tuple | list) else [result]
        if len(parts) != len(self.outs):
            raise ValueError(
                f"local_map: out_placements has {len(self.outs)} entries, but the function "
                f"returned {len(parts)} values; give one for each."
            )
        for position, (part, placements) in enumerate(zip(parts, self.outs)):
            if isinstance(part, Tensor) and (placements is None or part._spec.mesh is not None):
                raise TypeError(
                    f"local_map: output {position} is {part._spec}, with out_placements "
                    f"{placements}; return a plain tensor and give its placements. Distributed "
                    "tensors that the function reads must be its arguments."
                )
        return parts

    def _leave(self, position: int, part: Tensor, placements: Sequence[Placement]) -> Tensor:
        mesh, boxes = self.mesh, None
        spec = placed_spec(part.shape, part.dtype, mesh, placements, "local_map")
        shape_on = functools.partial(self._shape_on, position=position)
        if spec.layout.sharded_axes and self.inside:
            is_dry = part.device == "meta" and current().channel is None
            spec, boxes = local.measure(part, spec, mesh, self.rank, shape_on if is_dry else None)
        elif spec.layout.sharded_axes:
            lines = [group_along(mesh, axes, mesh._ranks[0]) for axes in spec.layout.dims]
            lengths = (sum(shape_on(peer)[dim] for peer in line) for dim, line in enumerate(lines))
            spec = spec.but(shape=tuple(lengths))
        local.compare_replicas(part, spec, mesh, self.rank)
        if not part.requires_grad or all(kind is _SUM for _, kind in spec.layout.partial):
            return self._assemble(part, spec, boxes)
        return laid_as(local.reduced_by_ops(part, spec, boxes, self._assemble), spec)

    def _assemble(self, part: Tensor, spec: Spec, boxes: local.Boxes) -> Tensor:
        return _Leave.apply(part, spec, _dual(spec, self.varying), boxes)

    def _shapes_of_inputs(self, member: int) -> tuple[Shape | None, ...]:
        return tuple(
            box_shape(x._spec.box(member)) if isinstance(x, Tensor) else None for x in self.inputs
        )

    def _shape_on(self, member: int, position: int) -> Shape:
        """The shape of a member's output, as a dry run or a rank outside the mesh works it out."""
        if (shapes := self._shapes_of_inputs(member)) not in self._results:
            pairs = zip(self.inputs, shapes)
            blanks = [x if shape is None else _blank(shape, x._spec) for x, shape in pairs]
            with no_grad(), fork_rng(), observing(op_observers=()):
                self._results[shapes] = _shapes_of(self._listed(self.fn(*blanks)), self.outs)
        return self._results[shapes][position]


def _shapes_of(parts: Sequence[Any], outs: Nested) -> list[Shape]:
    return [() if placed is None else as_tensor(x).shape for x, placed in zip(parts, outs)]


def _refuse_closed_over(parts: Sequence[Any], start: int) -> None:
    """A plain tensor that came in by the side would keep each rank's share of its gradient."""
    stack = [part._node for part in parts if isinstance(part, Tensor)]
    seen = {None}
    while stack:
        node: Any = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.spec.mesh is not None:
            continue
        if isinstance(node, Leaf) or node.order < start:
            raise RuntimeError(
                f"local_map: the function reads a {node.spec} that needs a gradient and is not "
                "one of its arguments, so that gradient would miss its reduction; pass it as one."
            )
        stack += node.parents
