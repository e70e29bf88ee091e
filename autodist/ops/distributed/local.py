"""Crossing between a distributed tensor and this rank's part of it, in both directions."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from autodist.backend import backend_for
from autodist.core.context import current, setting
from autodist.core.dispatch import Op
from autodist.core.host_data import content_fingerprint
from autodist.core.move import Move
from autodist.core.tensor import Tensor, about_to_read, as_tensor
from autodist.core.world import ProcessMesh, confirm, share
from autodist.layout.layout import Layout
from autodist.layout.mesh import Mesh, count_along, group_along, index_along
from autodist.layout.placement import Placement, ReduceType
from autodist.layout.spec import Spec, placed_spec
from autodist.layout.split import Box, Shape, box_shape
from autodist.ops.array import reduction
from autodist.ops.array.shape import expand_dims
from autodist.ops.array.views import as_view
from autodist.ops.distributed.placing import move_to
from autodist.ops.hints import ShapeLike, TensorLike
from autodist.ops.rules import checked_shape
from autodist.plan.signature import Placed
from autodist.plan.staging import rebalancing_stages

Boxes = tuple[tuple[int, Box], ...] | None
"""Each rank's box, where the parts do not have the layout's own sizes."""

# Neither op computes: dispatch hands the buffer from one spec to the other.
_unwrap = Op(
    "to_local",
    "x",
    rule=lambda x, shape: Placed([x], [Spec(shape, x.dtype, x.device)]),
    kernel=lambda xp, x, shape, frame: xp.zeros(shape, frame.dtype) if x is None else x,
    vjp={"x": lambda g, x_meta, gradient, boxes: _part_vjp(g, x_meta, gradient, boxes)},
    complex_vjp="same",
    exact=True,
    attrs="gradient boxes place",
)
_wrap = Op(
    "from_local",
    "x",
    rule=lambda x, spec: Placed([x.but(device=spec.device)], [spec]),
    kernel=lambda xp, x: x,
    vjp={"x": lambda g, x_meta, boxes, spec: own_part(g, x_meta, boxes, spec)},
    complex_vjp="same",
    exact=True,
    attrs="boxes",
)


def part_of(x: Tensor, gradient: Spec | None) -> Tensor:
    """This rank's part, whose gradient is a part of `gradient`. With None, backward raises."""
    spec, rank = x._spec, current().rank
    shape = box_shape(spec.box(rank)) if spec.shape or spec.holds(rank) else (0,)
    # Parts that differ get different fingerprints, so the guard sees one used as if replicated.
    return _unwrap(x, shape=shape, gradient=gradient, boxes=None, place=spec.share(rank) or 0)


def whole_of(part: Tensor, spec: Spec, fingerprint: int, boxes: Boxes = None) -> Tensor:
    """The tensor of `spec` that has this part. The parts of a Partial must be those of a sum."""
    x = _wrap(part, spec=spec, boxes=boxes)
    x = Tensor(x._data, x._spec, fingerprint, x._node)
    if boxes is None:
        return x
    return Tensor(_rebalanced(x, dict(boxes).__getitem__, spec.box), spec, fingerprint, x._node)


def _rebalanced(x: Tensor, held: Any, wanted: Any) -> Any:
    context, spec = current(), x._spec
    stages = rebalancing_stages(spec, held, wanted, context.rank)
    return Move(context, "from_local", spec, spec, stages).run(context, x._data, x._fingerprint)[0]


def _part_vjp(g: Tensor, x: Tensor, gradient: Spec | None, boxes: Boxes) -> Tensor:
    if gradient is None and _has_other_than_sum(x._spec):
        raise RuntimeError(
            f"to_local: the parts of {x._spec} are not those of a sum, so their gradients are not "
            "copies of the value's. Reshard it to Replicate() first, or pass grad_placements: "
            "Partial() adds them up, which is right for an average, a maximum or a minimum."
        )
    if gradient is None:
        raise RuntimeError(
            f"to_local: {x._spec} is replicated along a mesh axis, where the ranks' gradients may "
            "be equal or may need adding up. Pass grad_placements: Partial() if each rank used "
            "its copy on different data, and Replicate() if all did the same work."
        )
    if gradient.mesh is not None:
        what = "the gradient of to_local (where ranks differ, grad_placements must be Partial)"
        compare_replicas(g, gradient, gradient.mesh, current().rank, what)
    return whole_of(g, gradient, hash((gradient.digest, next_assembly(gradient.mesh))), boxes)


def _has_other_than_sum(spec: Spec) -> bool:
    others = [axis for axis, kind in spec.layout.partial if kind is not ReduceType.kRedSum]
    return spec.mesh is not None and count_along(spec.mesh, others) > 1


def own_part(g: Tensor, local: Tensor, boxes: Boxes, gradient: Spec | None = None) -> Tensor:
    """This rank's part of `g`. The parts of a sum all get `g` whole, so their own gradients add
    up: `gradient` says so by being Partial."""
    spec, gradient = g._spec, gradient or g._spec
    if not spec.holds(current().rank):
        # Zeros, but taped: a second backward may pass through here to a mesh that has this rank.
        return _unwrap(g, shape=local.shape, gradient=gradient, boxes=None)
    if boxes is None:
        return part_of(g, gradient)
    part = _unwrap(g, shape=local.shape, gradient=gradient, boxes=boxes)
    data = _rebalanced(g, spec.box, dict(boxes).__getitem__)
    data = data if spec.storage == spec.dtype else backend_for(spec.device).cast(data, spec.dtype)
    return Tensor(data, part._spec, part._fingerprint, part._node)


def next_assembly(mesh: Mesh | None) -> int:
    """Numbers the tensors assembled on a mesh, whose parts tell the guard nothing."""
    context = current()
    counts = {**context.stream.assembled, mesh: context.stream.assembled.get(mesh, 0) + 1}
    context.stream = context.stream._replace(assembled=counts)
    return counts[mesh]


def to_local(x: Tensor, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """This rank's part, as a plain tensor; an empty one outside the mesh. Differentiable.

    `grad_placements` says how the parts' gradients lie. By default a Shard's is that Shard and a
    Partial sum's is Replicate. On any other axis either guess can be wrong, so backward raises.
    The guard checks that gradients which count as Replicate are equal.
    """
    spec = x._spec
    if spec.hollow:
        about_to_read(x)
    if spec.mesh is None:
        return as_view(move_to(x, spec))
    gradient: Spec | None = spec.reduced
    copies = count_along(spec.mesh, spec.layout.replicated_axes(spec.mesh.ndim))
    if grad_placements is not None:
        gradient = placed_spec(spec.shape, spec.dtype, spec.mesh, grad_placements, "to_local")
        if gradient.layout.dims != spec.layout.dims:
            raise ValueError(
                f"to_local: grad_placements {list(grad_placements)} cut the tensor differently "
                f"from {spec}; keep each Shard, and choose between Partial() and Replicate()."
            )
    elif copies > 1 or _has_other_than_sum(spec):
        gradient = None
    return as_view(part_of(x, gradient))


def local_value(x: Tensor) -> Tensor:
    """This rank's part, cut off from the tape."""
    with setting(grad_enabled=False):
        return to_local(x)


def from_local(
    local: TensorLike,
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    *,
    shape: ShapeLike | None = None,
) -> Tensor:
    """The distributed tensor of which `local` is this rank's part. Differentiable.

    Every rank of the mesh must call it. Without `shape` the ranks exchange their sizes, and parts
    of any sizes are accepted and rebalanced. With it, each part must have the size that the layout
    gives it. A rank outside the mesh must pass `shape`.

    >>> import autodist as ad
    >>> def main():
    ...     mine = [[1, 2, 3], [4]][ad.get_rank()]
    ...     return ad.from_local(mine, ad.init_mesh(x=2), [ad.Shard(0)]).to_local().tolist()
    >>> ad.testing.simulate(main, 2)
    [[1, 2], [3, 4]]
    """
    local, rank = as_tensor(local), current().rank
    if local._spec.mesh is not None:
        raise TypeError(
            "from_local: the part is already a distributed tensor; pass its to_local(), or use "
            "reshard."
        )
    boxes = None
    known = local.shape if shape is None else checked_shape("from_local", shape)
    spec = placed_spec(known, local.dtype, mesh, placements, "from_local")
    if shape is None:
        spec, boxes = measure(local, spec, mesh, rank)
    elif spec.holds(rank) and local.shape != (expected := box_shape(spec.box(rank))):
        raise ValueError(
            f"from_local: rank {rank} gave a part of shape {local.shape}, but its part of {spec} "
            f"has shape {expected}; omit shape= to have parts of any sizes rebalanced."
        )
    compare_replicas(local, spec, mesh, rank)
    fingerprint = hash((spec.digest, next_assembly(mesh)))

    def assemble(part: Tensor, spec: Spec, boxes: Boxes) -> Tensor:
        return whole_of(part, spec, fingerprint, boxes)

    x = assemble(local, spec, boxes)
    if x._node is not None and _has_other_than_sum(spec):
        x._join(reduced_by_ops(local, spec, boxes, assemble)._node)
    return x


def measure(
    local: Tensor, spec: Spec, mesh: Mesh, rank: int, shape_on: Callable[[int], Shape] | None = None
) -> tuple[Spec, Boxes]:
    """The global spec that the ranks' parts add up to, and their boxes unless they are ours.

    `shape_on` gives a peer's shape, where no peer is there to tell it.
    """
    if not spec.holds(rank):
        raise ValueError(
            f"from_local: rank {rank} is outside {mesh}, so it cannot learn the global shape; "
            "pass shape=."
        )
    facts = share(f"from_local on {mesh}", mesh._ranks, (local.shape, local.dtype.name))
    if shape_on is not None:
        facts = [(shape_on(peer), local.dtype.name) for peer in mesh._ranks]
    shapes = {peer: shape for peer, (shape, _) in zip(mesh._ranks, facts)}

    def refuse(peer: int, other: int, reason: str) -> ValueError:
        first, second = (
            f"{d}{list(s)}" for s, d in (facts[mesh._positions[r]] for r in (other, peer))
        )
        return ValueError(
            f"from_local: rank {other} gave {first} and rank {peer} gave {second}, but {reason} "
            f"under {list(spec.placements or ())}."
        )

    for peer, (shape, dtype) in zip(mesh._ranks, facts):
        if (len(shape), dtype) != (len(facts[0][0]), facts[0][1]):
            raise refuse(peer, mesh._ranks[0], "dtype and number of dims must be equal")
    spans: dict[int, list[range]] = {peer: [] for peer in shapes}
    lengths = []
    for dim, axes in enumerate(spec.layout.dims):
        line = group_along(mesh, axes, mesh._ranks[0])
        ends = list(accumulate((shapes[peer][dim] for peer in line), initial=0))
        lengths.append(ends[-1])
        for peer, shape in shapes.items():
            index = index_along(mesh, axes, peer)
            if shape[dim] != shapes[line[index]][dim]:
                raise refuse(peer, line[index], f"their dim {dim} must be equal")
            spans[peer].append(range(ends[index], ends[index + 1]))
    spec = spec.but(shape=tuple(lengths))
    if all(shape == box_shape(spec.box(peer)) for peer, shape in shapes.items()):
        return spec, None
    return spec, tuple((peer, tuple(box)) for peer, box in spans.items())


def compare_replicas(
    local: Tensor, spec: Spec, mesh: Mesh, rank: int, what: str = "from_local"
) -> None:
    """Has the guard check that parts declared to be replicas are equal."""
    context = current()
    checks = context.checks_values and context.modes.compares_replicas
    if not (checks and spec.holds(rank)) or local._spec.hollow:
        return
    group = group_along(mesh, spec.layout.replicated_axes(mesh.ndim), rank)
    if len(group) > 1 and "meta" not in (local.device, mesh.device):
        content = content_fingerprint(backend_for(local.device).to_host(local._data))
        confirm(f"{what}, comparing the replicas of {spec}", group, content)


def reduced_by_ops(
    part: Tensor, spec: Spec, boxes: Boxes, assemble: Callable[[Tensor, Spec, Boxes], Tensor]
) -> Tensor:
    """The value of a Partial as a reduction of its stacked parts, for that op's gradient."""
    assert spec.mesh is not None
    partial = spec.layout.partial
    counts: Shape = tuple(spec.mesh.shape[axis] for axis, _ in partial)
    layout = Layout((*((axis,) for axis, _ in partial), *spec.layout.dims))
    stacked = spec.but(shape=counts + spec.shape, layout=layout)
    if boxes is not None:
        boxes = tuple((peer, stacked.box(peer)[: len(counts)] + box) for peer, box in boxes)
    value = assemble(expand_dims(part, range(len(counts))), stacked, boxes)
    for dim, (_, kind) in reversed(list(enumerate(partial))):
        reduce = reduction.mean if kind is ReduceType.kRedAvg else getattr(reduction, kind.value)
        value = reduce(value, dim)
    return value
