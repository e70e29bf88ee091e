"""Dropout of elements or of whole channels. Masks are the same on any layout.

`inplace` is accepted and leaves the input alone.
"""

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from autodist.nn.functional.precision import rounded_once
from autodist.ops.array import random
from autodist.ops.array.random import checked_probability
from autodist.ops.hints import TensorLike


def _factors(x: Tensor, lead: int, p: float) -> Tensor:
    """0 or `1 / (1 - p)` for each position in the first `lead` dims of `x`."""
    if lead == x.ndim:
        return dropout(ops.ones_like(x), p)
    shape = (*x.shape[:lead], *[1] * (x.ndim - lead))
    return dropout(ops.ones(shape, x.dtype, device=x.device), p)


@rounded_once
def _dropped(x: Tensor, lead: int, p: float) -> Tensor:
    return x * _factors(x, lead, p)


def _channel_dropout(name: str, x: Tensor, lead: int, p: float, training: bool) -> Tensor:
    p = checked_probability(name, p)
    if x.ndim < lead:
        raise ValueError(f"{name}: got shape {x.shape}; expected (batch, channels, ...).")
    return _dropped(x, lead, p) if training and p else x


def dropout(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zeroes each element with probability `p` and scales up the rest. The mask is not saved."""
    return random.dropout(input, p, training)


def dropout1d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (batch, channels, length) or (channels, length)."""
    x = as_tensor(input)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"dropout1d: got shape {x.shape}; expected (batch, channels, length), with or without "
            "the batch."
        )
    return _channel_dropout("dropout1d", x, x.ndim - 1, p, training)


def dropout2d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (batch, channels, ...). Dim 0 is always the batch."""
    return _channel_dropout("dropout2d", as_tensor(input), 2, p, training)


def dropout3d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (batch, channels, depth, height, width), batch optional."""
    x = as_tensor(input)
    return _channel_dropout("dropout3d", x, 2 if x.ndim == 5 else 1, p, training)


@rounded_once
def _saturated(x: Tensor, lead: int, p: float) -> Tensor:
    """Dropped elements take SELU's lowest value, and an affine map restores the moments."""
    kept = ops.astype(_factors(x, lead, p), dtypes.bool_)
    if p == 1:
        return x * 0
    lowest = -SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * lowest**2)) ** -0.5
    return (ops.where(kept, x, lowest) - p * lowest) * scale


def alpha_dropout(
    input: TensorLike, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """A dropout that keeps mean 0 and variance 1, for networks of `selu`."""
    x, p = as_tensor(input), checked_probability("alpha_dropout", p)
    return _saturated(x, x.ndim, p) if training and p else x


def feature_alpha_dropout(
    input: TensorLike, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels of (batch, channels, ...)."""
    x, p = as_tensor(input), checked_probability("feature_alpha_dropout", p)
    if not (training and p):
        return x
    if x.ndim < 2:
        raise ValueError(
            f"feature_alpha_dropout: got shape {x.shape}; expected (batch, channels, ...)."
        )
    return _saturated(x, 2, p)
