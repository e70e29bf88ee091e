"""Losses that ask for a margin between scores or distances."""

from collections.abc import Callable
from functools import partial

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.classification import class_weights
from autodist.nn.functional.distances import pairwise_distance
from autodist.nn.functional.precision import widened
from autodist.nn.functional.reducing import apply_reduction, checked_reduction
from autodist.ops.hints import TensorLike

__all__ = [
    "cosine_embedding_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


def _hinge(x: Tensor) -> Tensor:
    """`max(x, 0)`, with slope 1 at 0."""
    return ops.where(x < 0, 0, x)


def _alike(name: str, *values: TensorLike) -> list[Tensor]:
    tensors = [widened(each) for each in values]
    if len({x.ndim for x in tensors}) > 1:
        shapes = [x.shape for x in tensors]
        raise ValueError(f"{name}: got shapes {shapes}; they must have as many dims.")
    return tensors


def margin_ranking_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 or -1."""
    reduction = checked_reduction("margin_ranking_loss", reduction, size_average, reduce)
    first, second, sign = _alike("margin_ranking_loss", input1, input2, target)
    return apply_reduction(_hinge(margin - sign * (first - second)), reduction)


def hinge_embedding_loss(
    input: TensorLike,
    target: TensorLike,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    reduction = checked_reduction("hinge_embedding_loss", reduction, size_average, reduce)
    x, sign = widened(input), as_tensor(target)
    losses = ops.where(sign == 1, 0, _hinge(margin - x)) + ops.where(sign == -1, 0, x)
    return apply_reduction(losses, reduction)


def cosine_embedding_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For each pair of rows, `1 - cos` if its target is 1, and `max(0, cos - margin)` if -1."""
    name = "cosine_embedding_loss"
    reduction = checked_reduction(name, reduction, size_average, reduce)
    (x, y), sign = _alike(name, input1, input2), as_tensor(target)
    if sign.ndim > 1 or x.ndim != sign.ndim + 1:
        raise ValueError(
            f"{name}: the inputs have shape {x.shape} and the target {sign.shape}; expected "
            "(batch, width) and (batch,), or (width,) and ()."
        )
    squares = (ops.sum(x * x, -1) + 1e-12) * (ops.sum(y * y, -1) + 1e-12)
    cos = ops.sum(x * y, -1) / ops.sqrt(squares)
    losses = ops.where(sign == 1, 1 - cos, ops.where(sign == -1, _hinge(cos - margin), 0))
    return apply_reduction(losses, reduction)


def triplet_margin_with_distance_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    With `swap`, the negative's distance is to the nearer of the other two.
    """
    name, distance = "triplet_margin_loss", distance_function or pairwise_distance
    if margin <= 0:
        raise ValueError(f"{name}: margin is {margin}; give a positive one.")
    anchor, positive, negative = _alike(name, anchor, positive, negative)
    far = distance(anchor, negative)
    if swap:
        far = ops.minimum(far, distance(positive, negative))
    losses = _hinge(margin + distance(anchor, positive) - far)
    return apply_reduction(losses, checked_reduction(name, reduction))


def triplet_margin_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the `p`-norm as the distance."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=partial(pairwise_distance, p=p, eps=eps),
        margin=margin,
        swap=swap,
        reduction=checked_reduction("triplet_margin_loss", reduction, size_average, reduce),
    )


def soft_margin_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1."""
    reduction = checked_reduction("soft_margin_loss", reduction, size_average, reduce)
    x = widened(input)
    sign = ops.broadcast_to(widened(target), x.shape)
    return apply_reduction(ops.logaddexp(-sign * x, 0), reduction)


def multilabel_soft_margin_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For each row, the mean over the last dim of the binary cross-entropy of its logits."""
    reduction = checked_reduction("multilabel_soft_margin_loss", reduction, size_average, reduce)
    x, y = widened(input), widened(target)
    losses = y * ops.logaddexp(-x, 0) + (1 - y) * ops.logaddexp(x, 0)
    losses = losses if weight is None else losses * as_tensor(weight)
    return apply_reduction(ops.mean(losses, -1), reduction)


def _as_rows(name: str, input: TensorLike) -> Tensor:
    if (x := widened(input)).ndim > 2:
        raise ValueError(f"{name}: the input has shape {x.shape}; expected (batch, classes).")
    return x if x.ndim == 2 else ops.reshape(x, (1, x.size))


def multi_margin_loss(
    input: TensorLike,
    target: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For each row, `max(0, margin - x[target] + x[i]) ** p`, summed over the other classes `i`
    and divided by the number of classes."""
    name = "multi_margin_loss"
    reduction = checked_reduction(name, reduction, size_average, reduce)
    x, target = _as_rows(name, input), as_tensor(target)
    if p not in (1, 2) or target.ndim > 1 or target.size != len(x):
        raise ValueError(
            f"{name}: got p={p} and a target of shape {target.shape}; give p of 1 or 2, and one "
            f"class id for each of {len(x)} rows."
        )
    ids = ops.reshape(target, len(x))
    right = ops.one_hot(ids, x.shape[1], dtype=bool)
    shortfall = margin - ops.take_along_axis(x, ops.expand_dims(ids, 1)) + x
    losses = ops.mean(ops.where(right | (shortfall <= 0), 0, shortfall) ** p, 1)
    if (weight := class_weights(name, weight, x)) is not None:
        losses = losses * ops.take(weight, ids)
    return apply_reduction(losses if target.ndim else ops.reshape(losses, ()), reduction)


def multilabel_margin_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For each row, `max(0, 1 - x[j] + x[i])`, summed over its classes `j` and the others `i`, and
    divided by the number of classes. A row of `target` lists its classes, and ends at a -1."""
    name, shape = "multilabel_margin_loss", as_tensor(input).shape
    reduction = checked_reduction(name, reduction, size_average, reduce)
    x, target = _as_rows(name, input), as_tensor(target)
    if target.shape != shape and not target.size == x.size == 1:
        raise ValueError(f"{name}: the target has shape {target.shape}; give the input's, {shape}.")
    ids = ops.reshape(target, x.shape)
    listed = ops.cumulative_sum(ids == -1, axis=1) == 0
    ids, listed = ops.where(listed, ids, 0), ops.expand_dims(listed, 2)
    right = ops.any(ops.one_hot(ids, x.shape[1], dtype=bool) & listed, 1, keepdims=True)
    shortfall = 1 - ops.expand_dims(ops.take_along_axis(x, ids), 2) + ops.expand_dims(x, 1)
    terms = ops.where(right | ~listed | (shortfall <= 0), 0, shortfall)
    return apply_reduction(ops.reshape(ops.sum(terms, (1, 2)) / x.shape[1], shape[:-1]), reduction)
