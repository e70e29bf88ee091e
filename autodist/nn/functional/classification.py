"""Losses over classes. A cut vocabulary is never gathered."""

from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.functional.precision import widened
from autodist.nn.functional.reducing import checked_reduction
from autodist.ops.array.counting import counted_mean, loss_sum
from autodist.ops.hints import TensorLike
from autodist.ops.nn.activations import piecewise_linear
from autodist.ops.nn.cross_entropy import row_losses
from autodist.ops.nn.embedding import embedding
from autodist.ops.nn.likelihood import nll
from autodist.ops.rules import checked_axis


def _checked_classes(name: str, x: Tensor, axis: int | None, target: Tensor | None) -> int:
    axis = checked_axis(name, min(1, x.ndim - 1) if axis is None else axis, x.shape)
    expected = x.shape[:axis] + x.shape[axis + 1 :]
    if target is not None and target.shape != expected:
        fix = "pass axis=-1" if target.shape == x.shape[:-1] else "give one class id for each row"
        raise ValueError(
            f"{name}: with input of shape {x.shape} and classes along axis {axis}, the target must "
            f"have shape {expected}, not {target.shape}; {fix}."
        )
    return axis


def _classes_last(name: str, x: Tensor, axis: int | None, target: Tensor | None = None) -> Tensor:
    axis = _checked_classes(name, x, axis, target)
    rows = [dim for dim in range(x.ndim) if dim != axis]
    return x if axis == x.ndim - 1 else ops.permute_dims(x, [*rows, axis])


def _unbatched(x: Tensor, target: Tensor) -> Tensor:
    """The target of a lone row may be a vector of one id."""
    return ops.reshape(target, ()) if x.ndim == 1 and target.shape == (1,) else target


def class_weights(name: str, weight: Any, x: Tensor, axis: int = -1) -> Tensor | None:
    """`weight`, checked to have one number for each class along `axis` of `x`."""
    if weight is None:
        return None
    if (weight := as_tensor(weight)).shape != (count := x.shape[axis],):
        raise ValueError(
            f"{name}: weight has shape {weight.shape}; give one for each of {count} classes."
        )
    return ops.astype(weight, dtypes.accumulator(x.dtype), copy=False)


def target_weights(weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Each target's weight, or 0 if it is ignored. Unlike `take`, this refuses negative ids."""
    ignored = target == ignore_index
    weights = embedding(ops.where(ignored, 0, target), ops.expand_dims(weight, 1))
    return ops.where(ignored, 0, ops.squeeze(weights, -1))


def _surprise(logits: Tensor, weight: Tensor | None) -> Tensor:
    """Each class's weighted `-log(p)`."""
    x = widened(logits)
    surprise = ops.logsumexp(x, -1, keepdims=True) - x
    return surprise if weight is None else surprise * weight


def _reduce(losses: Tensor, reduction: str, counts: Any) -> Tensor:
    if reduction == "none":
        return losses
    return loss_sum(losses) if reduction == "sum" else counted_mean(ops.sum(losses), counts)


def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    axis: int | None = None,
    dim: int | None = None,
) -> Tensor:
    """The loss of logits `input` against class ids, or against probabilities of its own shape.

    As in PyTorch the classes lie along axis 1; pass `axis=-1` for (batch, length, vocabulary).
    `reduction` is "mean" over the targets that are not `ignore_index`, each counting as its
    class's `weight`, or "sum" or "none".

    >>> import autodist as ad
    >>> round(ad.nn.functional.cross_entropy(ad.zeros((2, 4)), [3, -100]).item(), 3)
    1.386
    """
    name, x, target, share = "cross_entropy", as_tensor(input), as_tensor(target), label_smoothing
    reduction = checked_reduction(name, reduction, size_average, reduce)
    axis = dim_or_axis(name, dim, axis, None)
    if not 0 <= share <= 1:
        raise ValueError(f"{name}: label_smoothing is {share}; it must lie between 0 and 1.")
    soft = target.shape == x.shape and dtypes.is_float(target.dtype)
    target = target if soft else _unbatched(x, target)
    logits = _classes_last(name, x, axis, None if soft else target)
    weight = class_weights(name, weight, logits)
    if soft:
        wanted = widened(_classes_last(name, target, axis))
        wanted = wanted * (1 - share) + share / logits.shape[-1] if share else wanted
        losses = ops.sum(wanted * _surprise(logits, weight), -1)
        return _reduce(losses, reduction, losses.size)
    losses = row_losses(logits, target, ignore_index)
    if weight is None:
        counts = target != ignore_index if reduction == "mean" else None
    else:
        counts = target_weights(weight, target, ignore_index)
        losses = losses * counts
    if share:
        spread = ops.where(target == ignore_index, 0, ops.mean(_surprise(logits, weight), -1))
        losses = losses * (1 - share) + spread * share
    return _reduce(losses, reduction, counts)


def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    axis: int | None = None,
    dim: int | None = None,
) -> Tensor:
    """`cross_entropy` for an `input` that holds log-probabilities already."""
    name, target = "nll_loss", as_tensor(target)
    reduction = checked_reduction(name, reduction, size_average, reduce)
    axis = dim_or_axis(name, dim, axis, None)
    x = widened(input)
    target = _unbatched(x, target)
    axis = _checked_classes(name, x, axis, target)
    losses = piecewise_linear(nll(x, target, ignore_index, axis=axis))
    if (weight := class_weights(name, weight, x, axis)) is None:
        return _reduce(losses, reduction, target != ignore_index if reduction == "mean" else None)
    counts = target_weights(weight, target, ignore_index)
    return _reduce(losses * counts, reduction, counts)
