"""Rows of a table by id, one by one or pooled in bags."""

import math

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.batching import cut_like
from autodist.nn.functional.precision import widened
from autodist.ops.array.guards import required
from autodist.ops.array.lookup import scatter_like
from autodist.ops.array.scattering import Places, combined
from autodist.ops.array.views import overwrite
from autodist.ops.distributed.placing import reduced
from autodist.ops.hints import TensorLike
from autodist.ops.nn import embedding as table
from autodist.ops.rules import WHOLE


def _uses(ids: Tensor, weight: Tensor) -> Tensor:
    """How often each row is asked for."""
    ones = ops.ones_like(ids, "int64")
    counts = scatter_like(
        ops.zeros(len(weight), "int64", device=ids.device), ones, [ids], 0, (None,)
    )
    return reduced(counts)


@no_grad()
def _shorten_used_rows(ids: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    rows = widened(weight)
    norms = ops.linalg.vector_norm(rows, axis=1, keepdims=True, ord=norm_type)
    too_long = (norms > max_norm) & ops.expand_dims(_uses(ids, weight) > 0, 1)
    overwrite(weight, ops.where(too_long, rows * (max_norm / (norms + 1e-7)), rows))


def embedding(
    input: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the ids in `input`. Row `padding_idx` gets no gradient.

    With `max_norm`, those rows are first shortened to that norm, in `weight` itself. With
    `scale_grad_by_freq`, a row's gradient is divided by how often the batch asks for it.
    `sparse` changes nothing: the gradient has the same values, and is dense.
    """
    ids, weight = as_tensor(input), as_tensor(weight)
    if max_norm is not None:
        _shorten_used_rows(ids, weight, max_norm, norm_type)
    rows = table.embedding(ids, weight, padding_idx)
    if not (scale_grad_by_freq and rows.requires_grad):
        return rows
    rows = reduced(rows)
    uses = ops.astype(ops.expand_dims(ops.take(_uses(ids, weight), ids), -1), rows.dtype)
    return rows.detach() + (rows - rows.detach()) / uses


def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight` in each bag of ids.

    The bags are the rows of a matrix of ids, or the runs of a vector that start at `offsets`; with
    `include_last_offset` the last offset is the end. Id `padding_idx` is left out, and an empty bag
    gives zeros. `per_sample_weights` scales each row of a sum. See `embedding` for the rest.
    """
    ids, weight = as_tensor(input), as_tensor(weight)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f'embedding_bag: mode is {mode!r}; use "sum", "mean" or "max".')
    starts = None if offsets is None else ops.asarray(offsets, device=ids.device)
    if ids.ndim != (2 if starts is None else 1) or (starts is not None and starts.ndim != 1):
        raise ValueError(
            f"embedding_bag: the ids have shape {ids.shape}; give a matrix of them and no "
            "offsets, or a vector of them and a vector of offsets."
        )
    rows = widened(embedding(ids, weight, None, max_norm, norm_type, scale_grad_by_freq))
    if per_sample_weights is not None:
        if mode != "sum" or (scales := as_tensor(per_sample_weights)).shape != ids.shape:
            raise ValueError(
                f'embedding_bag: per_sample_weights needs mode="sum", and the shape {ids.shape}.'
            )
        rows = rows * ops.expand_dims(scales, -1)
    counted = ops.ones_like(ids, bool)
    if padding_idx is not None:
        if not -len(weight) <= padding_idx < len(weight):
            raise IndexError(f"embedding_bag: padding_idx {padding_idx} is not a row of the table.")
        counted = ids != padding_idx % len(weight)
    if starts is None:
        pooled = _pooled_rows(rows, ops.expand_dims(counted, 2), mode)
    else:
        pooled = _pooled_runs(rows, counted, starts, len(starts) - include_last_offset, mode)
    return ops.astype(pooled, weight.dtype, copy=False)


def _pooled_rows(rows: Tensor, counted: Tensor, mode: str) -> Tensor:
    if mode == "max" and rows.shape[1]:
        first = ops.argmax(ops.where(counted, rows.detach(), -math.inf), 1, keepdims=True)
        # Padding ties with rows of -inf, and must not win.
        first = ops.maximum(first, ops.argmax(counted, 1, keepdims=True))
        return ops.squeeze(ops.take_along_axis(ops.where(counted, rows, 0), first, 1), 1)
    totals = ops.sum(ops.where(counted, rows, 0), 1)
    return totals if mode == "sum" else totals / ops.clip(ops.sum(counted, 1, dtype=rows.dtype), 1)


def _checked_offsets(starts: Tensor, length: int) -> Tensor:
    WHOLE.require("embedding_bag (offsets)", starts.dtype)
    starts = cut_like(ops.astype(starts, "int64"), 0, starts, [])
    ends = ops.pad(starts[1:], (0, 1), constant_values=length)
    message = f"embedding_bag: offsets must start at 0, never fall, and not exceed {length}."
    return required(starts, (starts <= ends) & (starts[:1] == 0), message=message)


def _pooled_runs(rows: Tensor, counted: Tensor, starts: Tensor, count: int, mode: str) -> Tensor:
    """The result is cut as `starts` is, or else as the ids are."""
    model = starts if starts.process_mesh is not None else counted
    blank = cut_like(
        ops.zeros((count, rows.shape[1]), rows.dtype, device=rows.device), 0, model, [0]
    )
    if not (count and len(rows)):
        return blank + ops.sum(rows[:0], 0)
    positions = cut_like(ops.arange(len(rows), device=rows.device), 0, counted, [0])
    bags = ops.searchsorted(_checked_offsets(starts, len(rows)), positions, "right") - 1
    counted = ops.expand_dims(counted & (bags < count), 1)
    places = Places([ops.clip(bags, 0, count - 1)], 0, (None,))
    if mode == "max":
        # Of equal maxima the first gets the gradient.
        values = ops.where(counted, rows.detach(), -math.inf)
        tops = places.read(combined(blank - math.inf, places, values, "amax"))
        is_top = (values == tops) | ops.isnan(values)
        winners = ops.where(counted & is_top, ops.expand_dims(positions, 1), len(rows))
        firsts = combined(ops.full_like(blank, len(rows), "int64"), places, winners, "amin")
        counted = places.read(firsts) == ops.expand_dims(positions, 1)
    totals = cut_like(places.totals(blank, ops.where(counted, rows, 0)), 0, blank, [0])
    if mode != "mean":
        return totals
    sizes = places.totals(blank[:, :1], ops.astype(counted, rows.dtype))
    return totals / ops.clip(sizes, 1)
