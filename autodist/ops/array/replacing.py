"""Replaces the elements at integer indices. Of writes to one element, the last stands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.spec import Spec
from autodist.layout.split import box_shape
from autodist.ops.array.creation import zeros_like
from autodist.ops.array.lookup import WRITES, writing_rule
from autodist.ops.array.positions import Pattern, factors_of, in_three, local_slots
from autodist.plan.signature import Signature


def _last_writers(xp: Any, slots: Array, count: int) -> Array:
    """For each of `count` slots and a spare one, the last position that names it, or -1."""
    last = xp.zeros(count + 1, np.uint64)  # CuPy has no atomic maximum of int64
    xp.maximum.at(last, slots, xp.arange(1, slots.size + 1, dtype=np.uint64))
    return last.astype(dtypes.int64) - 1


def _put_kernel(
    xp: Any, x: Array, values: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame
) -> Array:
    slots, count = local_slots(xp, ids, axis, pattern, frame)
    if not slots.size:
        return x
    last = _last_writers(xp, slots, count)[:count]
    written = in_three(values, slots.size, axis, pattern, frame)[:, xp.maximum(last, 0)]
    old = in_three(x, count, axis, pattern, frame)
    return xp.where(last[:, None] >= 0, written, old).reshape(frame.shape)


def _take_back_rule(x: Spec, *ids: Spec, axis: int, pattern: Pattern) -> Signature:
    own, picked, indices, shape = factors_of(x.shape, ids, axis, pattern)
    whole = [f for f in picked if f not in own]
    return Signature([own, *indices], [own, picked], [x.shape, shape], whole=whole)


def _take_back_kernel(
    xp: Any, x: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame
) -> tuple[Array, Array]:
    slots, count = local_slots(xp, ids, axis, pattern, frame)
    picked_shape, zero = box_shape(frame.output_boxes[1]), xp.zeros((), x.dtype)
    if not (slots.size and count):
        return x, xp.zeros(picked_shape, x.dtype)
    last, old = _last_writers(xp, slots, count), in_three(x, count, axis, pattern, frame)
    stands = (last[slots] == xp.arange(slots.size)) & (slots < count)
    taken = xp.where(stands[:, None], old[:, xp.minimum(slots, count - 1)], zero)
    rest = xp.where(last[:count, None] >= 0, zero, old)
    return rest.reshape(frame.shape), taken.reshape(picked_shape)


def _take_back_vjp(
    g: Sequence[Tensor | None],
    ids: Sequence[Tensor],
    rest_meta: Tensor,
    taken_meta: Tensor,
    axis: int,
    pattern: Pattern,
) -> Tensor:
    rest, taken = (
        zeros_like(like) if each is None else each for each, like in zip(g, (rest_meta, taken_meta))
    )
    return put_at(rest, taken, *ids, axis=axis, pattern=pattern)


put_at = Op(
    "put_at",
    "x values *ids",
    rule=writing_rule,
    kernel=_put_kernel,
    vjp={"x values": lambda g, ids, axis, pattern: _take_back(g, *ids, axis=axis, pattern=pattern)},
    complex_vjp="same",
    aside="ids",
    linear=ADDITIVE,
    exact=True,
    samples=WRITES,
)
"""`x` with `values` where `gather` would read."""
_take_back = Op(
    "take_back",
    "x *ids",
    rule=_take_back_rule,
    kernel=_take_back_kernel,
    vjp={"x": _take_back_vjp},
    complex_vjp="same",
    dtypes=lambda dtype: (dtype, dtype, dtype),
    aside="ids",
    outputs="rest taken",
    differentiable=2,
    linear=ADDITIVE,
    exact=True,
    samples=(
        Sample(Draw((2, 5, 2)), Draw((2, 3), -5, 5, "int64"), axis=1, pattern=(None,)),
        Sample(Draw((2, 3)), Draw((4, 3), -2, 2, "int64"), axis=0, pattern=(None, 1)),
    ),
)
"""The transpose of `put_at`: zeros in `x` at the indices, and what was there. Of indices that name
one element, the last takes it and the others get 0."""
