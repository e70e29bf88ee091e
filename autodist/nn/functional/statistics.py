"""Normalisations over a batch, a sample or a few channels. Their statistics are global, however
the input is cut."""

import math
from collections.abc import Sequence
from typing import Any

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.functional.precision import widened
from autodist.ops.array.views import overwrite, write
from autodist.ops.distributed.placing import clone, reduced
from autodist.ops.hints import Axes, TensorLike
from autodist.ops.nn.channel_norms import channel_moments, channel_norm, normalised, weighted_sum
from autodist.ops.nn.pools import window_sum
from autodist.ops.rules import checked_int, floating


def _by_channel(name: str, x: Tensor, *vectors: Any) -> list[Any]:
    """Each vector as a tensor, checked to have one number for each channel of `x`."""
    tensors = [each if each is None else as_tensor(each) for each in vectors]
    shapes = [each.shape for each in tensors if each is not None]
    if x.ndim < 2 or any(shape != x.shape[1:2] for shape in shapes):
        raise ValueError(
            f"{name}: the input has shape {x.shape}, and the parameters and statistics {shapes}; "
            "expected (batch, channels, ...) and (channels,)."
        )
    return tensors


def _track(running: Any, now: Tensor, momentum: Tensor | float, correction: float = 1) -> None:
    """Moves a running statistic towards `now * correction`, averaged over any samples."""
    if running is not None:
        now = ops.mean(now, 0) if now.ndim > 1 else now
        overwrite(running, weighted_sum(widened(running), 1 - momentum, now, momentum * correction))


def _normalised(
    name: str,
    x: Tensor,
    vectors: Sequence[TensorLike | None],
    own: bool,
    momentum: Tensor | float,
    eps: float,
) -> Tensor:
    """With the input's `own` statistics, or else with the running ones."""
    mean, variance, weight, bias = _by_channel(name, x, *vectors)
    x, pooled = reduced(x), name == "batch_norm" or not own
    if own:
        count = math.prod(x.shape[2:]) * (x.shape[0] if pooled else 1)
        if count == 1:
            advice = "a larger batch, or eval()" if pooled else "more than one spatial element"
            raise ValueError(
                f"{name}: shape {x.shape} has 1 value for each channel, and a variance needs more; "
                f"use {advice}."
            )
        mean, variance = channel_moments(x, pooled, 1)
        if x.size:
            with no_grad():
                _track(vectors[0], mean, momentum)
                _track(vectors[1], variance, momentum, count / (count - 1))
    elif mean is None or variance is None:
        option = "training" if name == "batch_norm" else "use_input_stats"
        raise ValueError(f"{name}: give running_mean and running_var, or pass {option}=True.")
    elif mean.requires_grad or variance.requires_grad:
        y = normalised(widened(x), weight, bias, widened(mean), widened(variance), eps, True, 1)
        return ops.astype(y, floating(x.dtype)[0], copy=False)
    return channel_norm(x, weight, bias, mean, variance, eps, pooled=pooled, members=1, own=own)


def batch_norm(
    input: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each channel of (batch, channels, ...) to mean 0 and variance 1, then scales it.

    With `training` it uses the whole batch's statistics, and moves the running ones towards them
    in place, unless the batch is empty. Otherwise it uses the running ones.
    """
    x, vectors = as_tensor(input), (running_mean, running_var, weight, bias)
    if x.shape == (0,):
        return ops.astype(x, floating(x.dtype)[0])
    return _normalised("batch_norm", x, vectors, bool(training), momentum, eps)


def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` of each sample by itself. The running statistics follow the samples' mean."""
    x, vectors = as_tensor(input), (running_mean, running_var, weight, bias)
    return _normalised("instance_norm", x, vectors, bool(use_input_stats), momentum, eps)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each group of channels of each sample to mean 0 and variance 1, then scales it."""
    x = reduced(as_tensor(input))
    affine = _by_channel("group_norm", x, weight, bias)
    batch, channels, *rest = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"group_norm: {channels} channels do not divide into {num_groups} groups.")
    members = channels // num_groups
    if members and not x._spec.layout.dims[1]:
        moments = channel_moments(x, False, members)
        return channel_norm(x, *affine, *moments, eps, pooled=False, members=members, own=True)
    grouped = ops.reshape(x, (batch, num_groups, members, *rest))
    affine = [each if each is None else ops.reshape(each, (num_groups, members)) for each in affine]
    moments = channel_moments(grouped, False, None)
    y = channel_norm(grouped, *affine, *moments, eps, pooled=False, members=None, own=True)
    return ops.reshape(y, x.shape, copy=True)


def local_response_norm(
    input: TensorLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square of `size` nearby channels."""
    name, input = "local_response_norm", as_tensor(input)
    if input.ndim < 3:
        raise ValueError(f"{name}: got shape {input.shape}; expected (batch, channels, *rows).")
    size, channels = checked_int(name, "size", size, 1), input.shape[1]
    if not input.size:
        return clone(input)
    across = (channels, size, 1, 1, size // 2, channels)
    sweeps = (across, *[(length, 1, 1, 1, 0, length) for length in input.shape[2:]])
    x = widened(input)
    y = x / (window_sum(ops.square(x), sweeps=sweeps) * (alpha / size) + k) ** beta
    return ops.astype(y, floating(input.dtype)[0], copy=False)


def normalize(
    input: TensorLike,
    p: float = 2.0,
    dim: Axes | None = None,
    eps: float = 1e-12,
    out: Tensor | None = None,
    *,
    axis: Axes | None = None,
) -> Tensor:
    """`x` divided by its `p`-norm along `dim`, by default 1, or by `eps` if that is larger."""
    axes = dim_or_axis("normalize", dim, axis, 1)
    input = as_tensor(input)
    x = widened(input) if input.ndim else ops.reshape(widened(input), 1)
    norms = ops.linalg.vector_norm(x, axis=axes, keepdims=True, ord=p)
    y = ops.astype(x / ops.clip(norms, eps), floating(input.dtype)[0], copy=False)
    y = y if input.ndim else ops.reshape(y, (), copy=True)
    return y if out is None else write(out, lambda _: y)
