"""Distinct values, bins and membership."""

import math
from typing import Any, Literal

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops.array.guards import required
from autodist.ops.array.lookup import scatter_into
from autodist.ops.array.searching import search_rows
from autodist.ops.array.selecting import beside, cut_like
from autodist.ops.hints import Number
from autodist.ops.rules import checked_int
from autodist.spellings.arguments import checked_dim
from autodist.spellings.deriving import method
from autodist.spellings.indexing import with_a_dim

__all__ = ["bincount", "bucketize", "histc", "isin", "searchsorted", "unique", "unique_consecutive"]


def _runs(
    name: str, input: Tensor, dim: int | None, in_order: bool, inverse: bool, counts: bool
) -> Any:
    """The runs of equal elements or slices, which with `in_order` are sorted first."""
    axis = 0 if dim is None else checked_dim(name, dim, input.shape)
    host = with_a_dim(input.detach()).numpy()
    slices = host.reshape(-1) if dim is None else np.moveaxis(host, axis, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    rows = rows.astype(dtypes.accumulator(rows.dtype), copy=False)
    order = np.lexsort(rows.T[::-1]) if in_order and rows.size else np.arange(len(rows))
    rows, starts = rows[order], np.ones(len(rows), bool)
    starts[1:] = (rows[1:] != rows[:-1]).any(1)
    results = [beside(input, np.moveaxis(slices[order[starts]], 0, axis))]
    if inverse:
        ids = np.empty(len(rows), dtypes.int64)
        ids[order] = starts.cumsum() - 1
        found = beside(input, ids.reshape(input.shape if dim is None else len(rows)))
        results.append(cut_like(input, found) if dim is None else found)
    if counts:
        results.append(beside(input, np.diff(np.flatnonzero(starts), append=len(rows))))
    return tuple(results) if inverse or counts else results[0]


@method
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, always sorted; if asked, in a tuple with each
    one's index among them and how often they occur. The values are read back."""
    return _runs("unique", input, dim, True, return_inverse, return_counts)


@method
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """As `unique`, but only equal neighbours are merged, and nothing is sorted."""
    return _runs("unique_consecutive", input, dim, False, return_inverse, return_counts)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a sorted vector, or in the row that has its leading indices."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(
            f'searchsorted: side is {side!r} and right is {right}; use "left" or "right", once.'
        )
    table, right = sorted_sequence, bool(right) or side == "right"
    if sorter is not None:
        table = ops.take_along_axis(table, sorter)
    if table.ndim == 1:
        found = ops.searchsorted(table, input, "right" if right else "left")
    elif isinstance(input, Tensor) and input.ndim and input.shape[:-1] == table.shape[:-1]:
        found = search_rows(table, input, right=right)
    else:
        raise ValueError(
            f"searchsorted: got shapes {table.shape} and {np.shape(input)}; the sorted sequence "
            "must be a vector, or differ from the values in its last dim alone."
        )
    return ops.astype(found, "int32") if out_int32 else found


def bucketize(
    input: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket of each value between rising `boundaries`; with `right`, a bound opens one."""
    if boundaries.ndim != 1:
        raise ValueError(f"bucketize: boundaries has shape {boundaries.shape}; expected a vector.")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@method
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in a vector, or the sum of its `weights`."""
    if weights is not None and weights.dtype != dtypes.float32:
        weights = ops.astype(weights, dtypes.float64, copy=False)
    return ops.bincount(input, weights if input.size else None, minlength)


@method
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max`, or if those are equal, over all the values."""
    bins = checked_int("histc", "bins", bins, 1)
    if not -math.inf < min <= max < math.inf:
        raise ValueError(f"histc: min is {min} and max is {max}; give finite bounds, in order.")
    wide = dtypes.accumulator(input.dtype) if dtypes.is_float(input.dtype) else dtypes.float64
    x = ops.astype(ops.reshape(input.detach(), -1), wide, copy=False)
    low: Any = min
    high: Any = max
    if min == max and x.size:
        low, high = ops.min(x), ops.max(x)
        message = "histc: the values have no finite range; give min and max."
        low, flat = required(low, ops.isfinite(high - low), message=message), low == high
        low, high = ops.where(flat, low - 1, low), ops.where(flat, high + 1, high)
    inside = (x >= low) & (x <= high)
    ids = ops.astype(ops.where(inside, (x - low) * bins / (high - low), 0), dtypes.int64)
    counts = scatter_into(bins, ops.astype(inside, dtypes.int64), ops.minimum(ids, bins - 1))
    return ops.astype(counts, input.dtype)


def isin(
    elements: Tensor | Number,
    test_elements: Tensor | Number,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    """Whether each of `elements` is among `test_elements`, or with `invert`, is not."""
    return ops.isin(elements, test_elements, invert=invert)
