"""Initialisers. Each fills a tensor in place as it lies, with the same values on any layout."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.ops import clip, exp, full, rand, randn
from autodist.ops.array.creation import place_of
from autodist.ops.distributed.placing import overwrite
from autodist.ops.nn.activations import rough_normal_quantile
from autodist.ops.nn.gelu import normal_cdf

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)


@no_grad()
def _fill(tensor: T, make: Callable[..., Tensor]) -> T:
    """`make(shape, **keywords)` builds the value with creation ops."""
    overwrite(tensor, make(tensor.shape, dtype=tensor.dtype, **place_of(tensor, {})))
    return tensor


def constant_(tensor: T, val: Any) -> T:
    """Fills the tensor with `val`."""
    return _fill(tensor, lambda shape, **where: full(shape, val, **where))


def zeros_(tensor: T) -> T:
    """Fills the tensor with 0."""
    return constant_(tensor, 0)


def ones_(tensor: T) -> T:
    """Fills the tensor with 1."""
    return constant_(tensor, 1)


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0) -> T:
    """Fills the tensor with uniform values between `a` and `b`."""
    return _fill(tensor, lambda shape, **where: rand(shape, **where) * (b - a) + a)


def normal_(tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    """Fills the tensor with normal values."""
    return _fill(tensor, lambda shape, **where: randn(shape, **where) * std + mean)


def trunc_normal_(
    tensor: T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> T:
    """Fills the tensor with normal values that lie between `a` and `b`."""
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: got std={std}, a={a}, b={b}; it needs std > 0 and a < b.")
    scale = -std if a > mean else std  # probabilities are precise in the lower tail only
    low, high = (math.erfc((mean - end) / scale / math.sqrt(2)) / 2 for end in (a, b))

    def make(shape: Any, dtype: Any, **where: Any) -> Tensor:
        p = clip(rand(shape, "float64", **where) * (high - low) + low, 1e-300, 1 - 2**-53)
        z = rough_normal_quantile(p)
        z = z - (normal_cdf(z) - p) * exp(z * z / 2) * math.sqrt(2 * math.pi)  # Newton's step
        return clip(z * scale + mean, a, b)

    return _fill(tensor, make)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The scale that keeps the variance through an activation. `param` is leaky ReLU's slope."""
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
    gains["leaky_relu"] = math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: {nonlinearity!r} is not one of {list(gains)}.")
    return gains[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    """From the global shape, so that a shard is scaled as the whole is."""
    if tensor.ndim < 2:
        raise ValueError(
            f"a tensor of shape {tensor.shape} has no fan-in and fan-out; use uniform_ or normal_."
        )
    outs, ins, *window = (max(length, 1) for length in tensor.shape)
    return {"fan_in": ins * math.prod(window), "fan_out": outs * math.prod(window)}


def xavier_normal_(tensor: T, gain: float = 1.0) -> T:
    """Normal values of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: T, gain: float = 1.0) -> T:
    """Uniform values with the variance of `xavier_normal_`."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ValueError(f'mode is {mode!r}; use "fan_in" or "fan_out".')
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def kaiming_normal_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Normal values of variance `gain**2 / fan`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Uniform values with the variance of `kaiming_normal_`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)
