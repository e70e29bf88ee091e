"""`x[index]` and `x[index] = value`, with NumPy's rules.

An index has a basic part (integers, slices, None, the ellipsis), which is a strided slice, and
perhaps arrays of integers or bools, which then pick from that slice.
"""

import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from autodist.core.tensor import Tensor, as_tensor, from_host, needs_gradient
from autodist.layout import dtypes
from autodist.layout.split import Shape
from autodist.ops.array.creation import full
from autodist.ops.array.elementwise import astype, maximum, where
from autodist.ops.array.lookup import (
    checked_indices,
    cuts_of,
    gather,
    last_writer,
    writes_are_whole,
)
from autodist.ops.array.rearranging import broadcast_arrays, moveaxis
from autodist.ops.array.replacing import put_at
from autodist.ops.array.selecting import true_positions
from autodist.ops.array.shape import broadcast_to, reshape
from autodist.ops.array.slicing import Ranges, replace_ranges, sliced, store_ranges
from autodist.ops.array.storing import put_into, stored
from autodist.ops.array.views import write, writes_in_place
from autodist.ops.distributed.placing import reduced
from autodist.ops.rules import number_as
from autodist.plan.signature import broadcasts_to


class _Index(NamedTuple):
    """An index, parsed.

    Attributes:
        ranges: What the basic part picks along each dim.
        shape: The shape of that slice.
        arrays: Integer indices and masks.
        dims: The dims of the slice that the arrays pick along.
        axis: Where the arrays' dims go in the result: in place if adjacent, or else in front.
    """

    ranges: Ranges
    shape: Shape
    arrays: list[Tensor]
    dims: list[int]
    axis: int

    @property
    def gathered_dims(self) -> range:
        return range(self.axis, self.axis + len(self.dims))

    @property
    def scattered(self) -> bool:
        return bool(self.dims) and self.dims != [*self.gathered_dims]


def _entry(entry: Any) -> Any:
    """An entry of an index as None, the ellipsis, a slice, an int, a tensor or an array."""
    if entry is None or entry is ... or type(entry) in (slice, int):
        return entry
    if not isinstance(entry, Tensor):
        if (
            hasattr(entry, "__index__")
            and np.ndim(entry) == 0
            and np.asarray(entry).dtype.kind in "iuO"
        ):
            return operator.index(entry)
        untyped, entry = not hasattr(entry, "dtype"), np.asarray(entry)
        if untyped and not entry.size:
            return entry.astype(dtypes.int64)
    if entry.dtype.kind not in "biu":
        raise IndexError(
            f"an index holds {entry.dtype}; use integers, slices, None, ..., or arrays of "
            "integers or bools."
        )
    return entry


def _width(entry: Any) -> int:
    """How many dims an entry consumes."""
    if entry is None or entry is ...:
        return 0
    return 1 if type(entry) in (slice, int) or entry.dtype != dtypes.bool_ else entry.ndim


_BASIC = frozenset({int, type(None), type(...)})


def _parse(index: Any, shape: Shape) -> _Index:
    """An index of plain numbers is remembered, with a tuple for each slice, which has no hash."""
    given, basic = index if isinstance(index, tuple) else [index], []
    for entry in given:
        parts = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
        if not _BASIC.issuperset(map(type, parts)):
            return _parsed(list(map(_entry, given)), shape)
        basic.append(parts)
    return _parsed_basic(tuple(basic), shape)


@lru_cache(maxsize=4096)
def _parsed_basic(entries: tuple[tuple[Any, ...], ...], shape: Shape) -> _Index:
    return _parsed([slice(*parts) if parts[1:] else parts[0] for parts in entries], shape)


def _parsed(entries: list[Any], shape: Shape) -> _Index:
    spare, ellipses = (
        len(shape) - sum(map(_width, entries)),
        [e is ... for e in entries].count(True),
    )
    if spare < 0 or ellipses > 1:
        problem = "more than one '...'" if spare >= 0 else f"entries for {len(shape) - spare} dims"
        raise IndexError(f"the index has {problem}, and the tensor has shape {shape}.")
    ranges: list[range] = []
    result: list[int] = []
    arrays: list[Tensor] = []
    dims: list[int] = []
    picking = []  # NumPy counts integers among the arrays when it asks if those are adjacent
    for position, entry in enumerate(entries if ellipses else [*entries, ...]):
        dim = len(ranges)
        if entry is None:
            result.append(1)
        elif entry is ...:
            ranges += map(range, shape[dim : dim + spare])
            result += shape[dim : dim + spare]
        elif type(entry) is slice:
            ranges.append(range(shape[dim])[entry])
            result.append(len(ranges[-1]))
        elif type(entry) is int:
            if not -shape[dim] <= entry < shape[dim]:
                raise IndexError(f"index {entry} is out of range for dim {dim} of shape {shape}.")
            ranges.append(range(entry % shape[dim], entry % shape[dim] + 1))
            picking.append(position)
        else:
            lengths = shape[dim : dim + _width(entry)]
            arrays.append(_array(entry, lengths))
            ranges += map(range, lengths)
            dims += range(len(result), len(result) + len(lengths or [1]))
            result += lengths or [1]
            picking.append(position)
    adjacent = bool(dims) and picking[-1] - picking[0] < len(picking)
    return _Index(tuple(ranges), tuple(result), arrays, dims, dims[0] if adjacent else 0)


def _array(entry: Any, lengths: Shape) -> Tensor:
    if entry.dtype != dtypes.bool_:
        return checked_indices("index", entry, lengths[0])
    if entry.shape != lengths:
        raise IndexError(f"a mask of shape {entry.shape} does not fit dims of lengths {lengths}.")
    return as_tensor(entry) if lengths else reshape(entry, 1)


def _integers(arrays: list[Tensor]) -> list[Tensor]:
    """The arrays, with the positions that each mask selects in its place."""
    ids: list[Tensor] = []
    for array in arrays:
        ids += true_positions(array) if array.dtype == dtypes.bool_ else [array]
    try:
        np.broadcast_shapes(*(each.shape for each in ids))
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in ids)
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together.") from None
    return ids


def _selected(x: Tensor, index: _Index) -> Tensor:
    """The basic part's slice, with the dims that the arrays pick along side by side."""
    if not index.arrays or index.ranges != tuple(map(range, x.shape)):
        x = sliced(x, index.ranges)
    if x.shape != index.shape:
        x = reshape(x, index.shape)
    return moveaxis(x, index.dims, index.gathered_dims) if index.scattered else x


def getitem(x: Tensor, key: Any) -> Tensor:
    index = _parse(key, x.shape)
    selected = _selected(x, index)
    if not index.arrays:
        return selected
    return gather(
        selected, *_integers(index.arrays), axis=index.axis, pattern=(None,) * len(index.dims)
    )


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    """An assigned value, broadcast to the shape that it fills. Spare leading 1s are dropped."""
    spare = max(value.ndim - len(shape), 0)
    kept = value.shape[spare:]
    if math.prod(value.shape[:spare]) != 1 or not broadcasts_to(kept, shape):
        raise ValueError(
            f"cannot assign a value of shape {value.shape} to a selection of shape {shape}; it "
            "must broadcast to that."
        )
    value = reshape(value, kept) if spare else value
    return value if kept == shape else broadcast_to(value, shape)


def _for_arrays(old: Tensor, index: _Index, block: Shape, value: Any) -> Tensor:
    """An assigned value, in the shape of what arrays that broadcast to `block` pick from `old`."""
    if not isinstance(value, Tensor):
        value = full((), value, old.dtype, device=old.device)
    return _fitted(
        value, (*old.shape[: index.axis], *block, *old.shape[index.gathered_dims.stop :])
    )


def _written(old: Tensor, index: _Index, value: Any) -> Tensor:
    """`old` with `value` where the arrays point. Of writes to one element, the last stands."""
    axis, end = index.axis, index.gathered_dims.stop
    before, picked, after = old.shape[:axis], old.shape[axis:end], old.shape[end:]
    first, *others = index.arrays
    if not others and first.dtype == dtypes.bool_ and np.ndim(value) <= len(after):
        # Every selected position gets the same, so the mask need not be read back.
        written, value = first, _fitted(value, after) if isinstance(value, Tensor) else value
    else:
        ids = broadcast_arrays(*_integers(index.arrays))
        values, pattern = _for_arrays(old, index, ids[0].shape, value), (None,) * len(picked)
        if writes_are_whole(old, values, ids, axis, pattern):
            return put_at(old, values, *ids, axis=axis, pattern=pattern)
        writer = reduced(last_writer(*ids, shape=picked, cuts=cuts_of(old, ids)[axis:end]))
        written = writer >= 0
        if isinstance(value, Tensor):
            value = reshape(values, (*before, ids[0].size, *after))
            value = (
                gather(value, maximum(writer, 0), axis=axis, pattern=(None,))
                if ids[0].size
                else old
            )
    return where(reshape(written, picked + (1,) * len(after)), value, old)


def setitem(x: Tensor, key: Any, value: Any) -> None:
    if isinstance(value, Tensor | int | float) and writes_in_place(x, value):
        index = _parse(key, x.shape)
        if (block := _as_block(index, x.shape)) is not None:
            return store_ranges(x, _for_block(_assigned(x, value), block), block.ranges)
        if _stored_at_arrays(x, index, _assigned(x, value)):
            return
    write(x, lambda x: _with_item(x, key, value))


def _stored_at_arrays(x: Tensor, index: _Index, value: Any) -> bool:
    """Writes in place, if the index is nothing but adjacent integer arrays and whole dims."""
    whole = index.shape == x.shape and index.ranges == tuple(map(range, x.shape))
    if not whole or index.scattered or any(each.dtype == dtypes.bool_ for each in index.arrays):
        return False
    ids = broadcast_arrays(*_integers(index.arrays))
    values = _for_arrays(x, index, ids[0].shape, value)
    return stored(put_into, x, values, ids, index.axis, (None,) * len(ids))


def _as_block(index: _Index, shape: Shape) -> _Index | None:
    """The same selection with no arrays, as for the positions at which a cache is written."""
    if not index.arrays:
        return index
    ids, dim = index.arrays[0], index.dims[0]
    is_known = ids._spec.mesh is None and ids._spec.device == "cpu" and not ids._spec.hollow
    if len(index.arrays) > 1 or index.shape != shape or not (is_known and ids.ndim == 1):
        return None
    places = ids.tolist() if ids.dtype.kind == "i" and index.axis == dim else None
    picked = index.ranges[dim][places[0] : places[-1] + 1] if places and places[0] >= 0 else None
    if picked is None or list(picked) != places:
        return None
    ranges = (*index.ranges[:dim], picked, *index.ranges[dim + 1 :])
    return _Index(ranges, tuple(map(len, ranges)), [], [], 0)


def _assigned(x: Tensor, value: Any) -> Any:
    """`value` as a tensor or a number of the dtype of `x`."""
    if isinstance(value, Tensor) or needs_gradient(value):
        return astype(value, x.dtype, copy=False)
    if isinstance(value, int | float | complex | np.generic):
        return number_as("item assignment", value, x.dtype)
    return from_host(value, x.dtype)


def _for_block(value: Any, index: _Index) -> Any:
    if not isinstance(value, Tensor):
        return value
    value, block = _fitted(value, index.shape), tuple(map(len, index.ranges))
    return value if value.shape == block else reshape(value, block)


def _with_item(x: Tensor, key: Any, value: Any) -> Tensor:
    index, value = _parse(key, x.shape), _assigned(x, value)
    if index.arrays:
        value = _written(_selected(x, index), index, value)
        if index.scattered:
            value = moveaxis(value, index.gathered_dims, index.dims)
    value = _for_block(value, index)
    if index.arrays and index.ranges == tuple(map(range, x.shape)):
        return value
    return replace_ranges(x, value, ranges=index.ranges)
