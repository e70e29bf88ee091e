"""Initialisers. Each fills a tensor in place as it lies, with the same values on any layout."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.ops import clip, exp, full, rand, randn
from autodist.ops.array.creation import place_of
from autodist.ops.array.views import overwrite
from autodist.ops.nn.activations import rough_normal_quantile
from autodist.ops.nn.gelu import normal_cdf
from autodist.spellings.sampling_streams import Generator, drawing_from

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)


@no_grad()
def _fill(tensor: T, make: Callable[..., Tensor], generator: Generator | None = None) -> T:
    """`make(shape, **keywords)` builds the value with creation ops."""
    with drawing_from(generator):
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


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> T:
    """Fills the tensor with uniform values between `a` and `b`."""
    return _fill(tensor, lambda shape, **where: rand(shape, **where) * (b - a) + a, generator)


def normal_(
    tensor: T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> T:
    """Fills the tensor with normal values."""
    return _fill(tensor, lambda shape, **where: randn(shape, **where) * std + mean, generator)


def trunc_normal_(
    tensor: T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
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

    return _fill(tensor, make, generator)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The scale that keeps the variance through an activation. `param` is leaky ReLU's slope."""
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0)
    gains |= {f"conv_transpose{dims}d": 1.0 for dims in (1, 2, 3)}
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


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """PyTorch keeps this name private, but models call it."""
    fans = _fans(tensor)
    return fans["fan_in"], fans["fan_out"]


def xavier_normal_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Normal values of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor).values())), generator)


def xavier_uniform_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Uniform values with the variance of `xavier_normal_`."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound, generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ValueError(f'mode is {mode!r}; use "fan_in" or "fan_out".')
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def kaiming_normal_(
    tensor: T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Normal values of variance `gain**2 / fan`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_uniform_(
    tensor: T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Uniform values with the variance of `kaiming_normal_`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def _require_dims(name: str, tensor: Tensor, least: int, most: float) -> None:
    if not least <= tensor.ndim <= most:
        wanted = "a matrix" if most == 2 else f"one with at least {least} dims"
        raise ValueError(f"{name}: the tensor has shape {tensor.shape}; give {wanted}.")


def _positions(tensor: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, shaped to broadcast."""
    shape = [length if each == dim else 1 for each, length in enumerate(tensor.shape)]
    return ops.reshape(ops.arange(tensor.shape[dim], device=tensor.device), shape)


def eye_(tensor: T) -> T:
    """Fills a matrix with 1 on its diagonal, and 0 elsewhere."""
    _require_dims("eye_", tensor, 2, 2)
    return _fill(tensor, lambda shape, **where: ops.eye(*shape, **where))


def dirac_(tensor: T, groups: int = 1) -> T:
    """Makes a convolution's weight pass on as many channels of each group as it can."""
    _require_dims("dirac_", tensor, 3, math.inf)
    if groups < 1 or len(tensor) % groups:
        raise ValueError(f"dirac_: {len(tensor)} channels do not divide into {groups} groups.")

    def make(shape: Any, **where: Any) -> Tensor:
        marks = [_positions(tensor, 0) % (shape[0] // groups) == _positions(tensor, 1)]
        marks += [_positions(tensor, dim) == shape[dim] // 2 for dim in range(2, len(shape))]
        values = ops.ones(shape, **where)
        for mark in marks:
            values = ops.where(mark, values, 0)
        return values

    return _fill(tensor, make)


def orthogonal_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Makes the rows orthonormal, or else the columns, with the later dims taken as one.

    Each rank factorises the whole matrix.
    """
    _require_dims("orthogonal_", tensor, 2, math.inf)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])

    def make(shape: Any, dtype: Any, **where: Any) -> Tensor:
        tall = max(rows, columns), min(rows, columns)
        q, r = ops.linalg.qr(randn(tall, dtypes.accumulator(dtype), device=tensor.device))
        q = q * ops.where(ops.linalg.diagonal(r) < 0, -1, 1) * gain  # so that all are as likely
        return ops.reshape(q.mT if rows < columns else q, shape)

    return _fill(tensor, make, generator) if tensor.size else tensor


def sparse_(tensor: T, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> T:
    """Fills a matrix with normal values, and the share `sparsity` of each column with 0."""
    _require_dims("sparse_", tensor, 2, 2)

    def make(shape: Any, dtype: Any, **where: Any) -> Tensor:
        shuffled = ops.argsort(rand(shape, "float64", **where), 0)
        zeroed = shuffled < math.ceil(sparsity * shape[0])
        return ops.where(zeroed, 0, randn(shape, dtype, **where) * std)

    return _fill(tensor, make, generator)
