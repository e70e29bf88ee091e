"""Connectionist temporal classification. Each rank runs the recursion for its own sequences."""

import math

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.batching import cut_by_batch, cut_like
from autodist.nn.functional.precision import widened
from autodist.nn.functional.reducing import apply_reduction, checked_reduction
from autodist.ops.hints import TensorLike

_NEVER = -1e30
"""Stands for the logarithm of 0, whose slopes would be NaN."""


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-probability of all alignments of each target to (time, batch, classes).

    `targets` is (batch, longest), or all of them end to end. "mean" first divides each loss by its
    target's length. A target that cannot be aligned has an infinite loss, or with `zero_infinity`
    0, and a length out of range gives NaN. As in PyTorch, the gradient is right only once it has
    passed through the `log_softmax` that made `log_probs`.
    """
    checked_reduction("ctc_loss", reduction)
    x = widened(log_probs)
    if x.ndim not in (2, 3) or not 0 <= blank < x.shape[-1]:
        raise ValueError(
            f"ctc_loss: log_probs has shape {x.shape} and blank is {blank}; expected (time, batch, "
            "classes) or (time, classes), and one of the classes."
        )
    batched = x.ndim == 3
    x = cut_by_batch(x if batched else ops.expand_dims(x, 1), batch=1, time=0)
    frames, lengths = (_for_each_sequence(each, x) for each in (input_lengths, target_lengths))
    labels = cut_like(
        _padded(ops.asarray(targets, device=x.device), target_lengths, lengths), 0, x, [1]
    )
    valid = (frames >= 0) & (frames <= len(x)) & (lengths >= 0) & (lengths <= labels.shape[1])

    losses = -_log_likelihood(x, labels, frames, lengths, blank)
    # PyTorch's gradient has this term, which is constant for rows that sum to 1.
    heard = ops.expand_dims(ops.arange(len(x), device=x.device), 1) < frames
    mass = ops.sum(ops.where(heard, ops.sum(ops.exp(x), 2), 0), 0)
    losses = losses + (mass - mass.detach())
    losses = ops.where(losses > -_NEVER / 2, 0.0 if zero_infinity else math.inf, losses)
    losses = ops.where(valid, losses, math.nan)
    if reduction == "mean":
        losses = losses / ops.astype(ops.clip(lengths, 1), x.dtype)
    return apply_reduction(losses if batched else ops.reshape(losses, ()), reduction)


def _for_each_sequence(lengths: TensorLike, x: Tensor) -> Tensor:
    given = ops.asarray(lengths, "int64", device=x.device)
    if given.size != x.shape[1]:
        raise ValueError(f"ctc_loss: got {given.size} lengths; give one for each of {x.shape[1]}.")
    return cut_like(ops.reshape(given, given.size), 0, x, [1])


def _padded(targets: Tensor, given_lengths: TensorLike, lengths: Tensor) -> Tensor:
    """The targets as (batch, longest). For joined ones that shape depends on the lengths."""
    targets, count = ops.astype(targets, "int64", copy=False), len(lengths)
    if targets.ndim == 2 and len(targets) == count:
        return targets
    if targets.ndim != 1:
        raise ValueError(
            f"ctc_loss: targets has shape {targets.shape}; give ({count}, longest), or a vector."
        )
    if count == 1:
        return ops.expand_dims(targets, 0)
    known = as_tensor(given_lengths).numpy()
    if known.sum() != targets.size:
        raise ValueError(
            f"ctc_loss: got {targets.size} labels, but lengths that sum to {known.sum()}."
        )
    starts = ops.expand_dims(ops.cumulative_sum(lengths) - lengths, 1)
    places = starts + ops.arange(int(known.max(initial=0)), device=lengths.device)
    return ops.take(targets, ops.clip(places, 0, max(targets.size - 1, 0)), 0)


def _shifted(x: Tensor, count: int, fill: float) -> Tensor:
    return ops.pad(x, [(0, 0), (count, 0)], constant_values=fill)[:, : x.shape[1]]


def _log_likelihood(
    x: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward recursion, over states that put a blank before and after each label."""
    count, longest = labels.shape
    place = ops.arange(2 * longest + 1, device=x.device)
    last, frames = ops.expand_dims(2 * lengths, 1), ops.expand_dims(frames, 1)
    pairs = ops.stack([ops.full_like(labels, blank), labels], axis=2)
    states = ops.pad(ops.reshape(pairs, (count, 2 * longest)), [(0, 0), (0, 1)])
    states = ops.where(place < last, states, blank)
    may_skip = states != _shifted(states, 2, -1)
    scores = ops.clip(ops.take_along_axis(x, ops.expand_dims(states, 0), 2), _NEVER)

    reached = ops.where(place == 0, ops.zeros_like(states, x.dtype), _NEVER)
    for time, score in enumerate(ops.unstack(cut_like(scores, 1, x, [1]))):
        skipping = ops.where(may_skip, _shifted(reached, 2, _NEVER), _NEVER)
        ways = ops.stack([reached, _shifted(reached, 1, _NEVER), skipping])
        reached = ops.where(time < frames, ops.logsumexp(ways, 0) + score, reached)
    return ops.logsumexp(ops.where((place == last) | (place == last - 1), reached, _NEVER), 1)
