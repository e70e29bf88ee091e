"""Where integer indices point, for the ops that read and write there.

The ops see a tensor as `axis` leading dims, then one dim for each entry of `pattern`, then the
rest. The index tensors broadcast to one block of dims, which takes the place of the pattern's.
An entry None says that the next index tensor picks along that dim, and an entry `j` that the dim
runs along dim `j` of the block, as in `take_along_axis`.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from autodist.backend.base import Array, Frame
from autodist.backend.indices import refuse_indices
from autodist.layout import dtypes
from autodist.layout.mesh import Axes
from autodist.layout.spec import Spec
from autodist.layout.split import Box, Shape, box_shape
from autodist.plan.signature import Dims, Factor, broadcast_dims, broadcast_shape

Pattern = tuple[int | None, ...]
Cuts = tuple[Axes, ...]


def factors_of(
    shape: Shape, ids: Sequence[Spec], axis: int, pattern: Pattern
) -> tuple[Dims, Dims, list[Dims], Shape]:
    """The factors of the indexed tensor, of what is picked and of each index; the picked shape."""
    block, end = broadcast_shape("index", *(i.shape for i in ids)), axis + len(pattern)
    own: list[Any] = [("own", dim) for dim in range(len(shape))]
    own[axis:end] = [own[dim] if j is None else j for dim, j in enumerate(pattern, axis)]
    picked = [*own[:axis], *range(len(block)), *own[end:]]
    indices: list[Dims] = [broadcast_dims(i.shape, block) for i in ids]
    return own, picked, indices, (*shape[:axis], *block, *shape[end:])


def local_positions(
    xp: Any, ids: Sequence[Array], shape: Shape, box: Box, axis: int, pattern: Pattern
) -> tuple[Array, Array | None]:
    """Where the indices point in the pattern's dims of a local part, flattened, and which of them
    point into this part at all; None if all do."""
    given, ndim = iter(ids), max(each.ndim for each in ids)
    flat: Any = None
    mine = None
    for dim, follows in enumerate(pattern, axis):
        span = box[dim]
        if follows is None:
            index = next(given)
            refuse_indices(index, shape[dim])
            index = index.astype(dtypes.int64, copy=False)
            index = xp.where(index < 0, index + shape[dim], index)
            if len(span) != shape[dim]:
                index = index - span.start
                inside = (index >= 0) & (index < len(span))
                mine = inside if mine is None else mine & inside
        else:
            index = xp.arange(len(span)).reshape(len(span), *[1] * (ndim - 1 - follows))
        flat = index if flat is None else flat * len(span) + index
    return xp.asarray(flat), None if mine is None else xp.asarray(mine)


def local_slots(
    xp: Any, ids: Sequence[Array], axis: int, pattern: Pattern, frame: Frame
) -> tuple[Array, int]:
    """Each index's slot among the local ones, and their count. Other ranks' go to one slot more."""
    box = frame.output_boxes[0]
    flat, mine = local_positions(xp, ids, frame.output_shapes[0], box, axis, pattern)
    count = math.prod(box_shape(box[axis : axis + len(pattern)]))
    return (flat if mine is None else xp.where(mine, flat, count)).reshape(-1), count


def in_three(x: Array, length: int, axis: int, pattern: Pattern, frame: Frame) -> Array:
    """`x` as (before, length, after), where the result's dims around the pattern's are merged."""
    before, after = math.prod(frame.shape[:axis]), math.prod(frame.shape[axis + len(pattern) :])
    return x.reshape(before, length, after)


def as_rows(values: Array, count: int, axis: int, pattern: Pattern, frame: Frame) -> Array:
    """`values` with one row for each of `count` indices: (count, before, after)."""
    return in_three(values, count, axis, pattern, frame).transpose(1, 0, 2)


def sending(
    rows: Sequence[Spec], factors: Sequence[Dims], own: Dims, cuts: Cuts, nbytes: int
) -> dict[str, Any]:
    """The `whole` and `prefer` of an op that writes `rows` into a tensor of `nbytes`.

    `rows` are the values and indices, with their `factors`, and `own` are the tensor's.
    Where the rows are cut along the indices, either they are gathered, or each rank writes its
    own into a dense Partial result. The lighter of the two travels.
    """
    spread: dict[Factor, Axes] = {}
    for spec, dims in zip(rows, factors):
        for factor, axes in zip(dims, spec.layout.dims):
            if factor is not None and factor not in own:
                spread[factor] = spread.get(factor, ()) + axes
    if sum(spec.nbytes for spec in rows) < nbytes:
        return {"whole": list(spread), "prefer": dict(zip(own, cuts))}
    busy = {axis for axes in spread.values() for axis in axes}
    free = [tuple(axis for axis in axes if axis not in busy) for axes in cuts]
    return {"prefer": dict(zip(own, free))}


@cache
def along(axis: int, ndim: int) -> Pattern:
    """The pattern in which indices pick along one dim and follow all the others."""
    return tuple(None if dim == axis else dim for dim in range(ndim))
