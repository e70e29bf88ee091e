"""Losses element by element. Half precision is widened, so a loss is at least float32."""

import math
import warnings
from itertools import dropwhile

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.precision import widened
from autodist.nn.functional.reducing import apply_reduction, checked_reduction
from autodist.ops.array.counting import counted_mean
from autodist.ops.hints import TensorLike
from autodist.ops.nn import losses as fused
from autodist.plan.signature import broadcast_shape

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "gaussian_nll_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
]


def _pair(
    name: str, input: TensorLike, target: TensorLike, *, exact: bool = False
) -> tuple[Tensor, Tensor]:
    """Unless `exact`, one of the two may be repeated as a whole along leading dims. Any other
    broadcast, such as of (n, 1) with (n,), is nearly always a mistake."""
    x, y = widened(input), widened(target)
    if x.shape == y.shape:
        return x, y
    short, long = sorted((tuple(dropwhile(lambda n: n == 1, t.shape)) for t in (x, y)), key=len)
    shapes = f"{name}: the input has shape {x.shape} and the target {y.shape}"
    if exact or long[len(long) - len(short) :] != short:
        raise ValueError(f"{shapes}; make them equal, with reshape or broadcast_to.")
    if x.size != y.size:
        warnings.warn(f"{shapes}, so one is repeated; make them equal.", stacklevel=3)
    x, y = ops.broadcast_arrays(x, y)
    return x, y


def _weighted(name: str, losses: Tensor, weight: TensorLike | None, reduction: str) -> Tensor:
    """With `weight`, the mean divides by the weights' sum."""
    if weight is None:
        return apply_reduction(losses, reduction)
    if (weight := widened(weight)).shape != losses.shape:
        raise ValueError(f"{name}: weight has shape {weight.shape}; give {losses.shape}.")
    if reduction == "mean":
        return counted_mean(ops.sum(losses * weight), weight)
    return apply_reduction(losses * weight, reduction)


def mse_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: TensorLike | None = None,
) -> Tensor:
    """The squared difference. `reduction` is "mean" over the global count, "sum" or "none".

    In every loss, `size_average=False` is an older way to say "sum", and `reduce=False` "none".
    """
    reduction = checked_reduction("mse_loss", reduction, size_average, reduce)
    x, y = _pair("mse_loss", input, target)
    return _weighted("mse_loss", fused.squared_error(x, y), weight, reduction)


def l1_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: TensorLike | None = None,
) -> Tensor:
    """The absolute difference."""
    reduction = checked_reduction("l1_loss", reduction, size_average, reduce)
    x, y = _pair("l1_loss", input, target)
    return _weighted("l1_loss", abs(x - y), weight, reduction)


def _huber(name: str, x: Tensor, y: Tensor, delta: float) -> Tensor:
    if not delta > 0:
        raise ValueError(f"{name}: the threshold is {delta}; give a positive one.")
    return fused.huber(x, y, delta)


def huber_loss(
    input: TensorLike,
    target: TensorLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: TensorLike | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and linear beyond."""
    x, y = _pair("huber_loss", input, target)
    losses = _weighted("huber_loss", _huber("huber_loss", x, y, delta), weight, "none")
    return apply_reduction(losses, checked_reduction("huber_loss", reduction))


def smooth_l1_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` divided by its threshold `beta`; with 0, `l1_loss`."""
    name = "smooth_l1_loss"
    reduction = checked_reduction(name, reduction, size_average, reduce)
    x, y = _pair(name, input, target)
    losses = _huber(name, x, y, beta) if beta else abs(x - y)
    return apply_reduction(losses if beta in (0, 1) else losses / beta, reduction)


def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss of probabilities. Logarithms stop at -100, and outside [0, 1] the loss is NaN."""
    reduction = checked_reduction("binary_cross_entropy", reduction, size_average, reduce)
    p, y = _pair("binary_cross_entropy", input, target, exact=True)
    losses = fused.probability_loss(p, y)
    return apply_reduction(losses if weight is None else losses * as_tensor(weight), reduction)


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow."""
    name = "binary_cross_entropy_with_logits"
    reduction = checked_reduction(name, reduction, size_average, reduce)
    x, y = _pair(name, input, target, exact=True)
    if pos_weight is None:
        losses = fused.logit_loss(x, y)
    else:
        losses = ops.multiply(y, pos_weight) * ops.logaddexp(-x, 0) + (1 - y) * ops.logaddexp(x, 0)
    return apply_reduction(losses if weight is None else losses * as_tensor(weight), reduction)


def kl_div(
    input: TensorLike,
    target: TensorLike,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, for log-probabilities `input`.

    The divergence per row is `reduction="batchmean"`, which divides the sum by the length of dim 0.
    """
    reduction = checked_reduction("kl_div", reduction, size_average, reduce, also=("batchmean",))
    x, y = _pair("kl_div", input, target)
    losses = ops.exp(y) * (y - x) if log_target else y * (ops.log(ops.where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return ops.sum(losses) / (*as_tensor(input).shape, 1)[0]
    return apply_reduction(losses, reduction)


def poisson_nll_loss(
    input: TensorLike,
    target: TensorLike,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss of counts `target` at the rate `exp(input)`, or without `log_input` at `input`.

    `full` adds Stirling's approximation of `log(target!)`.
    """
    reduction = checked_reduction("poisson_nll_loss", reduction, size_average, reduce)
    x, y = widened(input), widened(target)
    losses = ops.exp(x) - y * x if log_input else x - y * ops.log(x + eps)
    if full:
        count = ops.where(y <= 1, 1, y)
        stirling = count * ops.log(count) - count + 0.5 * ops.log(2 * math.pi * count)
        losses = losses + ops.where(y <= 1, 0, stirling)
    return apply_reduction(losses, reduction)


def gaussian_nll_loss(
    input: TensorLike,
    target: TensorLike,
    var: TensorLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The loss of `target` under a normal distribution with mean `input` and variance `var`.

    `var` may lack the last dim. It counts as at least `eps`, and where it is negative the loss is
    NaN. `full` adds the constant term.
    """
    name, x, y = "gaussian_nll_loss", widened(input), widened(target)
    if isinstance(var, int | float):
        var = ops.full_like(x, var)
    var = widened(var)
    if x.ndim and var.shape == x.shape[:-1]:
        var = ops.expand_dims(var, -1)
    if var.ndim != x.ndim or broadcast_shape(name, var.shape, x.shape) != x.shape:
        raise ValueError(
            f"{name}: var has shape {var.shape} and the input {x.shape}; give it that shape, "
            "perhaps with dims of 1 or without the last dim."
        )
    fixed = var.detach()
    # The floor leaves the slope alone, so that a variance that is too small can still grow.
    var = ops.where(fixed < 0, math.nan, ops.clip(fixed, eps)) + (var - fixed)
    losses = 0.5 * (ops.log(var) + ops.square(x - y) / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return apply_reduction(losses, checked_reduction(name, reduction))
