"""Batch and group normalisation. Their statistics are global, however the input is cut."""

from collections.abc import Sequence
from typing import Any

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.precision import rounded_once, widened
from autodist.ops.distributed.placing import overwrite
from autodist.transforms.recompute import replaying


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the mean and the variance."""
    mean = widened(ops.mean(x, axes, keepdims=True))
    centred = x - mean
    return centred, mean, widened(ops.mean(ops.square(centred), axes, keepdims=True))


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


@rounded_once
def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Brings each channel of (batch, channels, ...) to mean 0 and variance 1, then scales it.

    With `training` it uses the whole batch's statistics, and moves the running ones towards them
    in place. Otherwise it uses the running ones.
    """
    vectors = _by_channel("batch_norm", input, running_mean, running_var, weight, bias)
    mean, variance, weight, bias = vectors
    if training:
        count = input.size // max(input.shape[1], 1)
        if count < 2:
            raise ValueError(
                f"batch_norm: shape {input.shape} has {count} values for each channel, and "
                "training needs more; use a larger batch, or eval()."
            )
        centred, mean, variance = _moments(input, [0, *range(2, input.ndim)])
        with no_grad():
            unbiased = variance * (count / (count - 1))
            for running, now in ((running_mean, mean), (running_var, unbiased)):
                if running is not None and not replaying():
                    overwrite(
                        running, widened(running) * (1 - momentum) + now.reshape(-1) * momentum
                    )
    elif mean is None or variance is None:
        raise ValueError("batch_norm: give running_mean and running_var, or pass training=True.")
    else:
        centred = input - mean
    scale = (variance + eps) ** -0.5
    y = centred * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


@rounded_once
def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Brings each group of channels of each sample to mean 0 and variance 1, then scales it."""
    weight, bias = _by_channel("group_norm", input, weight, bias)
    batch, channels, *rest = input.shape
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"group_norm: {channels} channels do not divide into {num_groups} groups.")
    grouped = ops.reshape(input, (batch, num_groups, channels // num_groups, *rest))
    centred, _, variance = _moments(grouped, range(2, grouped.ndim))
    y = ops.reshape(centred * (variance + eps) ** -0.5, input.shape, copy=True)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
