"""Layer and RMS normalisation: one op, centred or not, with a fused backward op."""

import math
from collections.abc import Sequence
from typing import Any

from autodist.backend.base import Array
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.spec import Spec
from autodist.ops.array.shape import reshape
from autodist.ops.hints import ShapeLike, TensorLike
from autodist.ops.rules import checked_shape, floating
from autodist.plan.signature import Signature


def _standardised(x: Any, eps: float, centred: bool) -> Any:
    """Normalised rows, and what they were scaled by, for arrays and tensors alike."""
    width = x.shape[-1] or math.nan
    if centred:
        x = x - x.sum(-1, keepdims=True) / width
    scale = ((x * x).sum(-1, keepdims=True) / width + eps) ** -0.5
    return x * scale, scale


def _norm_kernel(
    xp: Any, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> Array:
    out, _ = _standardised(x, eps, centred)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def _norm_slopes(upstream: Any, x: Any, weight: Any, eps: float, centred: bool) -> tuple[Any, Any]:
    unit, scale = _standardised(x, eps, centred)
    g, width = upstream if weight is None else upstream * weight, x.shape[-1] or math.nan
    along = unit * ((g * unit).sum(-1, keepdims=True) / width)
    if centred:
        g = g - g.sum(-1, keepdims=True) / width
    return (g - along) * scale, (upstream * unit).sum(tuple(range(x.ndim - 1)))


def _norm_rule(x: Spec, weight: Spec | None, bias: Spec | None, eps: None) -> Signature:
    dims = [*range(x.ndim - 1), "width"]
    return Signature([dims, ["width"], ["width"], []], [dims], whole=["width"])


def _norm_grad_rule(upstream: Spec, x: Spec, weight: Spec | None, eps: None) -> Signature:
    dims = [*range(x.ndim - 1), "width"]
    return Signature([dims, dims, ["width"], []], [dims, ["width"]], whole=["width"])


def _slope_dtypes(dtype: DType) -> Sequence[DType]:
    return dtype, dtype, dtypes.accumulator(dtype)


_X, _ROW = Draw((3, 2, 5)), Draw((5,))
# Backward works out the row statistics again: the row is in cache then, and nothing is saved.
_norm = Op(
    "norm",
    "x weight bias eps",
    rule=_norm_rule,
    kernel=_norm_kernel,
    vjp={
        "x weight": lambda g, x, weight, eps, centred: _norm_grad(
            g, x, weight, eps, centred=centred
        ),
        "bias": lambda g: g,
    },
    dtypes=floating,
    aside="eps",
    samples=(
        Sample(_X, _ROW, _ROW, 1e-5, centred=True),
        Sample(_ROW, None, None, 1e-5, centred=True),
        Sample(_X, _ROW, None, 1e-3, centred=False),
    ),
)
_norm_grad = Op(
    "norm_grad",
    "upstream x weight eps",
    rule=_norm_grad_rule,
    kernel=lambda xp, g, x, weight, eps, centred: _norm_slopes(g, x, weight, eps, centred),
    expansion=_norm_slopes,
    dtypes=_slope_dtypes,
    aside="eps",
    outputs="x_grad weight_grad",
    samples=(Sample(_X, _X, _ROW, 1e-5, centred=True), Sample(_X, _X, None, 1e-3, centred=False)),
)


def _normalise(
    name: str, x: Any, shape: Any, weight: Any, bias: Any, eps: float, centred: bool
) -> Tensor:
    x, shape = as_tensor(x), checked_shape(name, shape)
    affine = [each if each is None else as_tensor(each) for each in (weight, bias)]
    others = [each.shape for each in affine if each is not None]
    if not shape or any(each != shape for each in (x.shape[-len(shape) :], *others)):
        raise ValueError(
            f"{name}: normalized_shape is {shape}, so the input's shape {x.shape} must end with "
            f"it, and weight and bias, here {others}, must have it."
        )
    if len(shape) == 1:
        return _norm(x, *affine, eps, centred=centred)
    rows = reshape(x, (*x.shape[: -len(shape)], math.prod(shape)))
    flat = [each if each is None else reshape(each, -1) for each in affine]
    return reshape(_norm(rows, *flat, eps, centred=centred), x.shape, copy=True)


def layer_norm(
    input: TensorLike,
    normalized_shape: ShapeLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings the last dims to mean 0 and variance 1, then scales and shifts them."""
    return _normalise("layer_norm", input, normalized_shape, weight, bias, eps, True)


def rms_norm(
    input: TensorLike,
    normalized_shape: ShapeLike,
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Brings the last dims to a mean square of 1, then scales them.

    `eps` defaults to the machine epsilon of the dtype that the op computes in.
    """
    x = as_tensor(input)
    if eps is None:
        eps = 2.0**-52 if x.dtype == dtypes.float64 else 2.0**-23
    return _normalise("rms_norm", x, normalized_shape, weight, None, eps, False)
