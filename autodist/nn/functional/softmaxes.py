"""Activations along one dim, which may be given as `dim` or as `axis`."""

from collections.abc import Callable

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.nn.functional.activations import sigmoid
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.functional.precision import rounded_once, widened
from autodist.ops.array.creation import place_of
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.rules import checked_axis, floating


def _along(
    function: Callable[[Tensor, int], Tensor], input: TensorLike, dim: int, dtype: DTypeLike | None
) -> Tensor:
    x = as_tensor(input) if dtype is None else ops.astype(input, dtype, copy=False)
    if x.ndim:
        return function(x, dim)
    return ops.reshape(function(ops.reshape(x, 1), dim), (), copy=True)


def softmax(
    input: TensorLike,
    axis: int | None = None,
    _stacklevel: int = 3,
    dtype: DTypeLike | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`, by default the last. `dtype` casts `x` first."""
    return _along(ops.softmax, input, dim_or_axis("softmax", dim, axis, -1), dtype)


def log_softmax(
    input: TensorLike,
    axis: int | None = None,
    _stacklevel: int = 3,
    dtype: DTypeLike | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """The logarithm of `softmax`, computed without overflow."""
    return _along(ops.log_softmax, input, dim_or_axis("log_softmax", dim, axis, -1), dtype)


def softmin(
    input: TensorLike,
    axis: int | None = None,
    _stacklevel: int = 3,
    dtype: DTypeLike | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """`softmax(-x)`."""
    return _along(ops.softmax, -as_tensor(input), dim_or_axis("softmin", dim, axis, -1), dtype)


def gumbel_softmax(
    logits: TensorLike,
    tau: float = 1,
    hard: bool = False,
    eps: float = 1e-10,
    axis: int | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """A soft sample of the classes along `dim`, at temperature `tau`. `eps` is unused.

    With `hard` the sample is one-hot, and has the soft one's gradient.
    """
    logits = as_tensor(logits)
    x = widened(logits)
    dim = checked_axis("gumbel_softmax", dim_or_axis("gumbel_softmax", dim, axis, -1), x.shape)
    tiny = 2.0**-53 if x.dtype == dtypes.float64 else 2.0**-24
    draws = ops.maximum(ops.rand(x.shape, x.dtype, **place_of(x, {})), tiny)
    sample = ops.softmax((x - ops.log(-ops.log(draws))) / tau, dim)
    if hard:
        classes = ops.arange(x.shape[dim], device=x.device)
        classes = ops.reshape(classes, (-1, *[1] * (x.ndim - 1 - dim)))
        sample = (sample - sample.detach()) + (classes == ops.argmax(sample, dim, keepdims=True))
    return ops.astype(sample, floating(logits.dtype)[0], copy=False)


@rounded_once
def glu(input: Tensor, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """The first half along `dim`, by default the last, times the sigmoid of the second."""
    dim = dim_or_axis("glu", dim, axis, -1)
    if input.shape[checked_axis("glu", dim, input.shape)] % 2:
        raise ValueError(f"glu: dim {dim} of shape {input.shape} is odd; it must be even.")
    values, gates = ops.split(input, 2, axis=dim)
    return values * sigmoid(gates)
