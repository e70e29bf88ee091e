"""Reads and adds at integer indices. A dim that is indexed may stay cut: each rank answers for the
positions that it owns, and the result is a Partial sum. `positions.py` explains `pattern`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.backend.indices import refuse_indices
from autodist.core.dispatch import Op
from autodist.core.host_data import host_array
from autodist.core.op import ADDITIVE, ANY_REDUCTION, Draw, Sample
from autodist.core.tensor import Tensor, as_tensor, from_host
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.placement import ReduceType
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.array.elementwise import astype
from autodist.ops.array.positions import (
    Cuts,
    Pattern,
    along,
    as_rows,
    factors_of,
    local_positions,
    local_slots,
    sending,
)
from autodist.ops.array.shape import broadcast_to, reshape
from autodist.ops.array.slicing import put_ranges, take_ranges
from autodist.ops.distributed.placing import reduced
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.rules import WHOLE, checked_axis, checked_int
from autodist.plan.signature import Signature, broadcast_shape


def checked_indices(name: str, indices: Any, length: int, least: int | None = None) -> Tensor:
    """Indices as a tensor. Host data is checked at once, so that every rank raises."""
    if isinstance(indices, Tensor):
        WHOLE.require(f"{name} (indices)", indices.dtype)
        return indices
    array = np.asarray(indices)
    ids = from_host(array, None if array.size else dtypes.int64)
    WHOLE.require(f"{name} (indices)", ids.dtype)
    refuse_indices(array, length, least)
    return ids


def _adding(dtype: DType) -> ReduceType:
    return ReduceType.kRedAny if dtype == dtypes.bool_ else ReduceType.kRedSum


def _gather_rule(x: Spec, *ids: Spec, axis: int, pattern: Pattern) -> Signature:
    own, picked, indices, shape = factors_of(x.shape, ids, axis, pattern)
    # Reducing a result that outgrows `x` would cost more than gathering `x`.
    whole = [f for f in own if f not in picked] if math.prod(shape) > math.prod(x.shape) else []
    return Signature([own, *indices], [picked], whole=whole, reduce=_adding(x.dtype))


def _scatter_rule(
    values: Spec, *ids: Spec, axis: int, pattern: Pattern, shape: Shape, cuts: Cuts
) -> Signature:
    own, picked, indices, _ = factors_of(shape, ids, axis, pattern)
    inputs, nbytes = [picked, *indices], math.prod(shape) * values.dtype.itemsize
    choice = sending([values, *ids], inputs, own, cuts, nbytes)
    return Signature(inputs, [own], [shape], reduce=_adding(values.dtype), **choice)


def _gather_kernel(
    xp: Any, x: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame, wraps: bool = True
) -> Array:
    if not wraps:
        refuse_indices(ids[0], frame.input_shapes[0][axis + pattern.index(None)], 0)
    flat, mine = local_positions(
        xp, ids, frame.input_shapes[0], frame.input_boxes[0], axis, pattern
    )
    end, lead = axis + len(pattern), (slice(None),) * axis
    if not x.size:
        return xp.full(frame.shape, -0.0, x.dtype)
    x = x.reshape(*x.shape[:axis], -1, *x.shape[end:])
    if mine is None:
        return x[(*lead, flat)]
    # Adding -0.0 changes no number, whereas adding 0.0 changes -0.0.
    nothing, mask = (
        xp.full((), -0.0, x.dtype),
        mine.reshape(mine.shape + (1,) * (x.ndim - axis - 1)),
    )
    return xp.where(mask, x[(*lead, xp.where(mine, flat, 0))], nothing)


def _row_sums(xp: Any, slots: Array, rows: Array, count: int) -> Array:
    """For each of `count` slots, the sum of its rows in their order."""
    # NumPy adds at indices several times faster into one dim than into two.
    row = () if rows.shape[1] == 1 else rows.shape[1:]
    out = xp.zeros((count, *row), rows.dtype)
    xp.add.at(out, slots, rows.reshape(slots.size, *row))
    return out


def _scatter_kernel(
    xp: Any, values: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame
) -> Array:
    slots, count = local_slots(xp, ids, axis, pattern, frame)
    rows = as_rows(values, slots.size, axis, pattern, frame)
    _, before, after = rows.shape
    out = _row_sums(xp, slots, rows.reshape(slots.size, before * after), count + 1)
    return out[:count].reshape(count, before, after).transpose(1, 0, 2).reshape(frame.shape)


_IDS = Draw((2, 3), -5, 5, "int64")
gather = Op(
    "gather",
    "x *ids",
    rule=_gather_rule,
    kernel=_gather_kernel,
    vjp={"x": lambda g, ids, x_meta, axis, pattern: scatter_like(x_meta, g, ids, axis, pattern)},
    complex_vjp="same",
    aside="ids",
    linear=ANY_REDUCTION,
    exact=True,
    samples=(
        Sample(Draw((2, 7, 3)), _IDS, axis=1, pattern=(None,)),
        Sample(Draw((5, 5, 2)), _IDS, Draw((3,), 0, 5, "int32"), axis=0, pattern=(None, None)),
        Sample(Draw((2, 5)), _IDS, axis=0, pattern=(0, None)),
        Sample(Draw((5, 2)), Draw((3,), 0, 5, "int64"), axis=0, pattern=(None,), wraps=False),
        Sample(Draw((2, 2)), Draw((), 0, 2, "int64"), axis=0, pattern=(None,)),
    ),
)
"""Unless it `wraps`, it has one index tensor, in which a negative index is out of range."""
_scatter = Op(
    "scatter",
    "values *ids",
    rule=_scatter_rule,
    kernel=_scatter_kernel,
    vjp={"values": lambda g, ids, axis, pattern: gather(g, *ids, axis=axis, pattern=pattern)},
    complex_vjp="same",
    aside="ids",
    linear=ADDITIVE,
    samples=(
        Sample(Draw((2, 2, 3, 2)), _IDS, axis=1, pattern=(None,), shape=(2, 5, 2), cuts=()),
        Sample(Draw((2, 3)), _IDS, axis=0, pattern=(None, 1), shape=(5, 3), cuts=()),
    ),
)


def cuts_of(like: Tensor, others: Sequence[Tensor]) -> Cuts:
    """The cuts of `like`, for the result of an op on `others` if that is on the same mesh."""
    meshes = {other._spec.mesh for other in others} - {None}
    return like._spec.layout.dims if meshes == {like._spec.mesh} else ()


def added(
    values: Tensor, ids: Sequence[Tensor], axis: int, pattern: Pattern, shape: Shape, cuts: Cuts
) -> Tensor:
    """Zeros of `shape`, cut so if that sends least, with `values` added at the indices."""
    # Partial values are reduced before they are spread over something larger.
    if values._spec.layout.partial and values.size < math.prod(shape):
        values = reduced(values)
    return _scatter(values, *ids, axis=axis, pattern=pattern, shape=shape, cuts=cuts)


def scatter_like(
    like: Tensor, values: Tensor, ids: Sequence[Tensor], axis: int, pattern: Pattern
) -> Tensor:
    """Zeros in the shape and cuts of `like`, with `values` added where `gather` would read."""
    return added(values, ids, axis, pattern, like.shape, cuts_of(like, [values, *ids]))


def scatter_into(length: int, values: Tensor, ids: Tensor) -> Tensor:
    """A vector of zeros, with `values` added at `ids`."""
    return added(values, [ids], 0, (None,), (length,), ())


def writing_rule(x: Spec, values: Spec, *ids: Spec, axis: int, pattern: Pattern) -> Signature:
    """For an op that writes into `x`. Each rank needs all the values that may land in its part."""
    own, picked, indices, _ = factors_of(x.shape, ids, axis, pattern)
    return Signature([own, picked, *indices], [own], whole=[f for f in picked if f not in own])


def writes_are_whole(
    x: Tensor, values: Tensor, ids: Sequence[Tensor], axis: int, pattern: Pattern
) -> bool:
    """Whether every rank has all the values and indices that `writing_rule` asks of it."""
    if values._spec.layout.partial:
        return False
    if all(each._spec.mesh is None for each in (values, *ids)):
        return True
    block = values.ndim - x.ndim + len(pattern)
    for tensor, first in ((values, axis), *((each, each.ndim - block) for each in ids)):
        for dim, axes in enumerate(tensor._spec.layout.dims, -first):
            if axes and 0 <= dim < block and dim not in pattern:
                return False
    return True


def _add_at_kernel(
    xp: Any, x: Array, values: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame
) -> Array:
    return x + _scatter_kernel(xp, values, *ids, axis=axis, pattern=pattern, frame=frame)


WRITES = (
    Sample(Draw((2, 5, 2)), Draw((2, 2, 3, 2)), _IDS, axis=1, pattern=(None,)),
    Sample(Draw((5, 3)), Draw((2, 3)), _IDS, axis=0, pattern=(None, 1)),
    Sample(
        Draw((5, 5)), Draw((2, 3)), _IDS, Draw((3,), 0, 5, "int32"), axis=0, pattern=(None,) * 2
    ),
)
add_at = Op(
    "add_at",
    "x values *ids",
    rule=writing_rule,
    kernel=_add_at_kernel,
    vjp={
        "x": lambda g: g,
        "values": lambda g, ids, axis, pattern: gather(g, *ids, axis=axis, pattern=pattern),
    },
    complex_vjp="same",
    aside="ids",
    linear=ADDITIVE,
    samples=WRITES,
)


def with_added(
    x: Tensor, values: Tensor, ids: Sequence[Tensor], axis: int, pattern: Pattern
) -> Tensor:
    """`x` with `values` added where `gather` would read."""
    if writes_are_whole(x, values, ids, axis, pattern):
        return add_at(x, values, *ids, axis=axis, pattern=pattern)
    return x + scatter_like(x, values, ids, axis, pattern)


def _last_rule(*ids: Spec, shape: Shape, cuts: Cuts) -> Signature:
    own, _, indices, _ = factors_of(shape, ids, 0, (None,) * len(ids))
    choice = sending(ids, indices, own, cuts, math.prod(shape) * dtypes.int64.itemsize)
    return Signature(indices, [own], [shape], reduce=ReduceType.kRedMax, **choice)


def _last_kernel(xp: Any, *ids: Array, frame: Frame) -> Array:
    slots, count = local_slots(xp, ids, 0, (None,) * len(ids), frame)
    order = xp.zeros((), np.uint64)
    for length, span in zip(frame.input_shapes[0], frame.input_boxes[0]):
        order = order[..., None] * length + xp.arange(span.start, span.stop, dtype=np.uint64)
    out = xp.zeros(count + 1, np.uint64)  # CuPy has no atomic maximum of int64
    xp.maximum.at(out, slots, order.reshape(-1) + 1)
    return out[:count].astype(dtypes.int64).reshape(frame.shape) - 1


last_writer = Op(
    "last_writer",
    "*ids",
    rule=_last_rule,
    kernel=_last_kernel,
    dtypes=lambda dtype: (dtype, dtypes.int64),
    aside="ids",
    samples=(Sample(_IDS, _IDS, shape=(5, 5), cuts=()), Sample(_IDS, shape=(5,), cuts=())),
)
"""For each position in `shape`, the last flat position in `ids` that points at it, or -1. The
index tensors have one shape."""


def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`; with None, the elements of `x` flattened.

    >>> import autodist as ad
    >>> ad.take([[1, 2, 3], [4, 5, 6]], [2, 0], axis=1).tolist()
    [[3, 1], [6, 4]]
    """
    x = as_tensor(x)
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = checked_axis("take", axis, x.shape)
    return gather(x, checked_indices("take", indices, x.shape[axis]), axis=axis, pattern=(None,))


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int = -1) -> Tensor:
    """The elements of `x` at `indices` along `axis`. The other dims broadcast."""
    name, x = "take_along_axis", as_tensor(x)
    axis = checked_axis(name, axis, x.shape)
    ids = checked_indices(name, indices, x.shape[axis])
    if ids.ndim != x.ndim:
        raise ValueError(f"{name}: shapes {x.shape} and {ids.shape} must have as many dims.")
    others = broadcast_shape(name, *((*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, ids)))

    def stretched(t: Tensor) -> Tensor:
        shape = (*others[:axis], t.shape[axis], *others[axis + 1 :])
        return t if t.shape == shape else broadcast_to(t, shape)

    return gather(stretched(x), stretched(ids), axis=0, pattern=along(axis, x.ndim))


def scatter_add(x: TensorLike, axis: int, indices: TensorLike, values: TensorLike, /) -> Tensor:
    """`x` with `values` added at `indices` along `axis`, as PyTorch's function of this name does.

    For `axis=0`, `out[indices[i, j], j] += values[i, j]`. Repeated indices add up. `values` may
    be a scalar.

    >>> import autodist as ad
    >>> ad.scatter_add([0, 0, 0], 0, [2, 0, 2], [1, 10, 100]).tolist()
    [10, 0, 101]
    """
    x = as_tensor(x)
    axis = checked_axis("scatter_add", axis, x.shape)
    ids = checked_indices("scatter_add", indices, x.shape[axis])
    if not isinstance(values, Tensor):
        fits = dtypes.kind(host_array(values).dtype) <= dtypes.kind(x.dtype)
        values = from_host(values, x.dtype if fits else None)
    values = values if values.ndim else broadcast_to(values, ids.shape)
    if not x.ndim == ids.ndim == values.ndim or any(
        n > values.shape[dim] or (dim != axis and n > x.shape[dim])
        for dim, n in enumerate(ids.shape)
    ):
        raise ValueError(
            f"scatter_add: got shapes {x.shape}, {ids.shape} and {values.shape}; they need as many "
            "dims, and the indices must be no longer than the values or, off the axis, than x."
        )
    if values.shape != ids.shape:
        values = take_ranges(values, ranges=tuple(map(range, ids.shape)))
    shape = (*ids.shape[:axis], x.shape[axis], *ids.shape[axis + 1 :])
    values = astype(values, dtypes.promote([x.dtype, values.dtype]), copy=False)
    if shape == x.shape:
        return with_added(x, values, [ids], 0, along(axis, x.ndim))
    cuts = cuts_of(x, [values, ids])
    sums = added(values, [ids], 0, along(axis, x.ndim), shape, cuts)
    return x + put_ranges(sums, ranges=tuple(map(range, shape)), shape=x.shape)


def _one_hot_kernel(xp: Any, ids: Array, count: int, frame: Frame) -> Array:
    refuse_indices(ids, count, 0)
    out = xp.zeros(ids.size * count, frame.dtype)
    out[xp.arange(ids.size) * count + ids.reshape(-1).astype(dtypes.int64, copy=False)] = 1
    return out.reshape(frame.shape)


_one_hot = Op(
    "one_hot",
    "ids",
    rule=lambda ids, count: Signature(
        [range(ids.ndim)], [[*range(ids.ndim), None]], [(*ids.shape, count)]
    ),
    kernel=_one_hot_kernel,
    dtypes=lambda source, dtype: (source, dtype),
    samples=(Sample(Draw((5, 3), 0, 4, "int64"), count=4, dtype=dtypes.float64),),
)


def one_hot(x: TensorLike, /, num_classes: int = -1, *, dtype: DTypeLike = dtypes.int64) -> Tensor:
    """A new last dim of `num_classes`, holding 1 at each id in `x` and 0 elsewhere.

    With -1 the number of classes is read from the data: the largest id, plus one.
    """
    count = checked_int("one_hot", "num_classes", num_classes, -1)
    if count < 0:
        count = int(as_tensor(x).max().item()) + 1
    ids = checked_indices("one_hot", x, count, 0)
    return _one_hot(ids, count=count, dtype=dtypes.as_dtype(dtype))
