"""Normalisations over a batch, a sample or a few channels. Their statistics are global, however
the input is cut."""

import math
from collections.abc import Sequence
from typing import Any

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.precision import rounded_once, widened
from autodist.ops.array.reduction import reduced
from autodist.ops.array.views import overwrite, write
from autodist.ops.distributed.placing import clone
from autodist.ops.hints import Axes, TensorLike
from autodist.ops.nn.pools import window_sum
from autodist.ops.rules import checked_int, floating


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the mean and the variance. Of nothing, both are 0."""
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    mean = reduced(ops.sum(x, axes, keepdims=True) / count)
    centred = x - mean
    return centred, mean, reduced(ops.sum(ops.square(centred), axes, keepdims=True) / count)


def _by_channel(name: str, x: Tensor, *vectors: Any) -> list[Any]:
    """Each vector, shaped to broadcast along dim 1 of `x`."""
    shapes = [as_tensor(each).shape for each in vectors if each is not None]
    if x.ndim < 2 or any(shape != x.shape[1:2] for shape in shapes):
        raise ValueError(
            f"{name}: the input has shape {x.shape}, and the parameters and statistics {shapes}; "
            "expected (batch, channels, ...) and (channels,)."
        )
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [each if each is None else ops.reshape(widened(each), shape) for each in vectors]


def _scaled(
    centred: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    scale = (variance + eps) ** -0.5 if centred.size else ops.ones_like(variance)
    y = centred * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


def _track(running: Any, now: Tensor, momentum: Tensor | float) -> None:
    """Moves a running statistic towards `now`, averaged over its first dim."""
    if running is not None:
        now = ops.mean(now, 0) if now.shape[0] > 1 else now
        overwrite(running, widened(running) * (1 - momentum) + now.reshape(-1) * momentum)


def _normalised(
    name: str,
    x: Tensor,
    vectors: Sequence[TensorLike | None],
    axes: Sequence[int] | None,
    momentum: Tensor | float,
    eps: float,
) -> Tensor:
    """With the statistics over `axes`, or with the running ones if that is None."""
    mean, variance, weight, bias = _by_channel(name, x, *vectors)
    if axes is None:
        if mean is None or variance is None:
            option = "training" if name == "batch_norm" else "use_input_stats"
            raise ValueError(f"{name}: give running_mean and running_var, or pass {option}=True.")
        return _scaled(x - mean, variance, eps, weight, bias)
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        advice = "a larger batch, or eval()" if 0 in axes else "more than one spatial element"
        raise ValueError(
            f"{name}: shape {x.shape} has 1 value for each channel, and a variance needs more; "
            f"use {advice}."
        )
    centred, mean, variance = _moments(x, axes)
    if x.size:
        with no_grad():
            _track(vectors[0], mean, momentum)
            _track(vectors[1], variance * (count / (count - 1)), momentum)
    return _scaled(centred, variance, eps, weight, bias)


@rounded_once
def batch_norm(
    input: Tensor,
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
    if input.shape == (0,):
        return clone(input)
    axes = [0, *range(2, input.ndim)] if training else None
    vectors = running_mean, running_var, weight, bias
    return _normalised("batch_norm", input, vectors, axes, momentum, eps)


@rounded_once
def instance_norm(
    input: Tensor,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` of each sample by itself. The running statistics follow the samples' mean."""
    axes = range(2, input.ndim) if use_input_stats else None
    vectors = running_mean, running_var, weight, bias
    return _normalised("instance_norm", input, vectors, axes, momentum, eps)


@rounded_once
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each group of channels of each sample to mean 0 and variance 1, then scales it."""
    scale, shift = _by_channel("group_norm", input, weight, bias)
    batch, channels, *rest = input.shape
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"group_norm: {channels} channels do not divide into {num_groups} groups.")
    grouped = ops.reshape(input, (batch, num_groups, channels // num_groups, *rest))
    centred, _, variance = _moments(grouped, range(2, grouped.ndim))
    y = ops.reshape(_scaled(centred, variance, eps, None, None), input.shape, copy=True)
    y = y if scale is None else y * scale
    return y if shift is None else y + shift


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
    if dim is not None and axis is not None:
        raise TypeError(f"normalize: got both dim={dim} and axis={axis}; give one.")
    axes = next(each for each in (dim, axis, 1) if each is not None)
    input = as_tensor(input)
    x = widened(input) if input.ndim else ops.reshape(widened(input), 1)
    norms = ops.linalg.vector_norm(x, axis=axes, keepdims=True, ord=p)
    y = ops.astype(x / ops.clip(norms, eps), floating(input.dtype)[0], copy=False)
    y = y if input.ndim else ops.reshape(y, (), copy=True)
    return y if out is None else write(out, lambda _: y)
