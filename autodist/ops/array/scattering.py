"""Writes values at integer indices, replacing what is there or combining with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.placement import ReduceType
from autodist.layout.spec import Spec
from autodist.ops.array.creation import arange, full_like, ones_like
from autodist.ops.array.elementwise import astype, isnan, maximum, where
from autodist.ops.array.lookup import (
    added,
    cuts_of,
    gather,
    scatter_like,
    with_added,
    writes_are_whole,
)
from autodist.ops.array.piecewise import floor_divide
from autodist.ops.array.positions import (
    Cuts,
    Pattern,
    along,
    as_rows,
    factors_of,
    local_slots,
    sending,
)
from autodist.ops.array.reduction_ops import extreme
from autodist.ops.array.replacing import put_at
from autodist.ops.array.shape import broadcast_like, reshape
from autodist.ops.distributed.placing import laid_as, reduced
from autodist.ops.rules import ORDERED
from autodist.plan.signature import Signature

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


class Places(NamedTuple):
    """Some elements of a tensor, perhaps repeated, named as `gather` names them."""

    ids: Sequence[Tensor]
    axis: int
    pattern: Pattern

    def read(self, x: Tensor) -> Tensor:
        return reduced(gather(x, *self.ids, axis=self.axis, pattern=self.pattern))

    def totals(self, like: Tensor, values: Tensor) -> Tensor:
        """Zeros in the shape of `like`, with `values` added at these places."""
        return scatter_like(like, values, self.ids, self.axis, self.pattern)

    def hits(self, like: Tensor) -> Tensor:
        """How often each element of `like` is named, in a shape that broadcasts to its own."""
        (ids,), dims = self.ids, slice(self.axis, self.axis + len(self.pattern))
        shape, cuts = like.shape[dims], cuts_of(like, [ids])[dims]
        counts = added(ones_like(ids, dtypes.int64), [ids], 0, self.pattern, shape, cuts)
        return reshape(reduced(counts), shape + (1,) * len(like.shape[dims.stop :]))


def _combine_at(xp: Any, combine: Any, out: Array, slots: Array, rows: Array) -> None:
    """`combine.at(out, slots, rows)`. The last slot of `out` is spare."""
    if xp is np:
        width = math.prod(rows.shape[1:])  # NumPy is several times faster into one dim than two
        elements = slots[:, None] * width + np.arange(width)
        combine.at(out.reshape(-1), elements.reshape(-1), rows.reshape(-1))
    elif slots.size:
        # CuPy has atomics for few dtypes and none for products, so equal slots are scanned.
        order = xp.argsort(slots)
        slots, rows, stride = slots[order], rows[order], 1
        while stride < slots.size:
            same = (slots[stride:] == slots[:-stride]).reshape(-1, *[1] * (rows.ndim - 1))
            rows[stride:] = xp.where(same, combine(rows[:-stride], rows[stride:]), rows[stride:])
            stride *= 2
        last = xp.ones(slots.size, bool)
        last[:-1] = slots[1:] != slots[:-1]
        out[xp.where(last, slots, len(out) - 1)] = rows


def _folded(
    xp: Any,
    combine: Any,
    identity: Any,
    values: Array,
    ids: Sequence[Array],
    axis: int,
    pattern: Pattern,
    frame: Frame,
) -> Array:
    """The local part of the result, if it began as `identity` everywhere."""
    slots, count = local_slots(xp, ids, axis, pattern, frame)
    rows = as_rows(values, slots.size, axis, pattern, frame)
    _, before, after = rows.shape
    row = () if before * after == 1 else (before * after,)
    out = xp.full((count + 1, *row), identity, values.dtype)
    _combine_at(xp, combine, out, slots, rows.reshape(slots.size, *row))
    return out[:count].reshape(count, before, after).transpose(1, 0, 2).reshape(frame.shape)


def _extremum_rule(
    x: Spec, values: Spec, *ids: Spec, axis: int, pattern: Pattern, largest: bool
) -> Signature:
    own, picked, indices, _ = factors_of(x.shape, ids, axis, pattern)
    inputs, nbytes = [picked, *indices], math.prod(x.shape) * x.dtype.itemsize
    choice = sending([values, *ids], inputs, own, x.layout.dims, nbytes)
    kind = ReduceType.kRedMax if largest else ReduceType.kRedMin
    return Signature([own, *inputs], [own], reduce=kind, **choice)


def _extremum_kernel(
    xp: Any,
    x: Array,
    values: Array,
    *ids: Array,
    axis: int,
    pattern: Pattern,
    largest: bool,
    frame: Frame,
) -> Array:
    combine, loser = xp.maximum if largest else xp.minimum, extreme(x.dtype, not largest)
    return combine(x, _folded(xp, combine, loser, values, ids, axis, pattern, frame))


def _extremum_vjp(
    g: Tensor,
    x: Tensor,
    values: Tensor,
    ids: Sequence[Tensor],
    out: Tensor,
    axis: int,
    pattern: Pattern,
) -> tuple[Tensor, Tensor]:
    """Ties share the gradient evenly."""
    places, out = Places(ids, axis, pattern), reduced(out.detach())
    kept, won = (x == out) | isnan(x), (values == places.read(out)) | isnan(values)
    share = g / (places.totals(x, astype(won, dtypes.accumulator(g.dtype))) + kept)
    return where(kept, share, 0), where(won, places.read(share), 0)


_IDS = Draw((4, 3), -5, 5, "int64")
_extremum = Op(
    "scatter_extremum",
    "x values *ids",
    rule=_extremum_rule,
    kernel=_extremum_kernel,
    vjp={"x values": _extremum_vjp},
    dtypes=ORDERED.guarding("scatter_extremum"),
    aside="ids",
    samples=(
        Sample(Draw((5, 3)), Draw((4, 3)), _IDS, axis=0, pattern=(None, 1), largest=True),
        Sample(Draw((2, 60)), Draw((2, 4, 3)), _IDS, axis=1, pattern=(None,), largest=False),
    ),
)


def _product_rule(
    values: Spec, *ids: Spec, axis: int, pattern: Pattern, shape: tuple[int, ...], cuts: Cuts
) -> Signature:
    own, picked, indices, _ = factors_of(shape, ids, axis, pattern)
    inputs, nbytes = [picked, *indices], math.prod(shape) * values.dtype.itemsize
    choice = sending([values, *ids], inputs, own, cuts, nbytes)
    kind = ReduceType.kRedAll if values.dtype == dtypes.bool_ else ReduceType.kRedProd
    return Signature(inputs, [own], [shape], reduce=kind, **choice)


def _product_kernel(
    xp: Any, values: Array, *ids: Array, axis: int, pattern: Pattern, frame: Frame
) -> Array:
    return _folded(xp, xp.multiply, 1, values, ids, axis, pattern, frame)


def _products(like: Tensor, places: Places, values: Tensor) -> Tensor:
    """Ones in the shape of `like`, multiplied by `values` at the places."""
    ids, axis, pattern = places
    cuts = cuts_of(like, [values, *ids])
    return _product(values, *ids, axis=axis, pattern=pattern, shape=like.shape, cuts=cuts)


def _product_vjp(
    g: Tensor, values: Tensor, ids: Sequence[Tensor], axis: int, pattern: Pattern
) -> Tensor:
    """The product of the other values in each place. Zeros are set apart and counted."""
    places, zero = Places(ids, axis, pattern), values == 0

    def elsewhere(terms: Tensor) -> Tensor:
        return places.read(places.totals(g, terms)) - terms

    safe, zeros = where(zero, 1, values), elsewhere(astype(zero, dtypes.int64))
    # With one zero elsewhere the product is 0, but its slope in that value is not.
    apart = where(zeros == 0, 1, where(zeros == 1, elsewhere(where(zero, values, 0)), 0))
    return places.read(g * _products(g, places, safe)) / safe * apart


_product = Op(
    "scatter_product",
    "values *ids",
    rule=_product_rule,
    kernel=_product_kernel,
    vjp={"values": _product_vjp},
    aside="ids",
    samples=(
        Sample(Draw((4, 3)), _IDS, axis=0, pattern=(None, 1), shape=(5, 3), cuts=()),
        Sample(Draw((2, 4, 3)), _IDS, axis=1, pattern=(None,), shape=(2, 60), cuts=()),
    ),
)


def _identity(reduce: str, dtype: DType) -> Any:
    value = extreme(dtype, reduce == "amin") if reduce in ("amax", "amin") else reduce == "prod"
    return bool(value) if dtype == dtypes.bool_ else value


def combined(
    x: Tensor, places: Places, values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """`x` with `values` folded in at the places, by one of `REDUCTIONS`.

    Without `include_self`, an element that is named starts afresh. `values` has the dtype of `x`
    and the shape that `places.read(x)` has.
    """
    if reduce == "mean" or not include_self:
        hits = places.hits(x)
    if not include_self:
        x = where(hits > 0, _identity(reduce, x.dtype), x)
    if reduce == "prod":
        return x * _products(x, places, values)
    if reduce in ("amax", "amin"):
        ids, axis, pattern = places
        best = _extremum(x, values, *ids, axis=axis, pattern=pattern, largest=reduce == "amax")
        was_cut = any(cuts_of(x, [best]))
        return laid_as(best, x._spec.reduced) if best._spec.layout.partial and was_cut else best
    if reduce == "sum":
        return with_added(x, values, *places)
    wide = astype(values, dtypes.accumulator(x.dtype), copy=False)
    total, count = with_added(x, wide, *places), hits + 1 if include_self else maximum(hits, 1)
    mean = total / count if dtypes.is_inexact(x.dtype) else floor_divide(total, count)
    return astype(mean, x.dtype, copy=False)


def replaced_along(x: Tensor, axis: int, ids: Tensor, values: Tensor) -> Tensor:
    """`x` with `values` at `ids` along `axis`. Of writes to one element, the last stands."""
    places, length = Places([ids], 0, along(axis, x.ndim)), ids.shape[axis]
    if writes_are_whole(x, values, *places):
        return put_at(x, values, ids, axis=0, pattern=places.pattern)
    if not length:
        return x + places.totals(x, values)
    turns = arange(length, dtype=dtypes.int64, device=ids.device)
    turns = broadcast_like(reshape(turns, (length, *[1] * (x.ndim - axis - 1))), ids)
    last = reduced(combined(full_like(x, -1, dtypes.int64), places, turns, "amax"))
    written = gather(values, maximum(last, 0), axis=0, pattern=places.pattern)
    return where(last >= 0, written, x)
