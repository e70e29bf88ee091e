"""Variances and covariances."""

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.hints import Axes
from autodist.spellings.arguments import checked_dims
from autodist.spellings.deriving import method
from autodist.spellings.promotion import as_floating, cast

__all__ = ["corrcoef", "cov", "std", "std_mean", "var", "var_mean"]


def _spread(
    name: str, x: Tensor, dim: Axes | None, unbiased: bool | None, correction: float | None
) -> tuple[tuple[int, ...], float]:
    """The axes and the correction. `std(x, False)` gives `unbiased` in the place of `dim`."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}: got both unbiased and correction; give one.")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    return checked_dims(name, dim, x.shape), correction


def var(
    input: Tensor,
    dim: Axes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`. The count is lessened by `correction`, by default 1."""
    axes, correction = _spread("var", input, dim, unbiased, correction)
    return ops.var(input, axes, correction=correction, keepdims=keepdim)


def std(
    input: Tensor,
    dim: Axes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    axes, correction = _spread("std", input, dim, unbiased, correction)
    return ops.std(input, axes, correction=correction, keepdims=keepdim)


def var_mean(
    input: Tensor,
    dim: Axes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    axes, correction = _spread("var_mean", input, dim, unbiased, correction)
    variance = ops.var(input, axes, correction=correction, keepdims=keepdim)
    return variance, ops.mean(input, axes, keepdims=keepdim)


def std_mean(
    input: Tensor,
    dim: Axes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    axes, correction = _spread("std_mean", input, dim, unbiased, correction)
    deviation = ops.std(input, axes, correction=correction, keepdims=keepdim)
    return deviation, ops.mean(input, axes, keepdims=keepdim)


@method
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariances of rows. `fweights` counts each column, and `aweights` weighs it."""
    if input.ndim > 2:
        raise ValueError(f"cov: shape {input.shape} has more than two dims; a variable is a row.")
    x = as_floating(input if input.ndim == 2 else ops.reshape(input, (1, input.size)))
    weights = ops.ones(x.shape[1], ops.finfo(x.dtype).dtype, device=x.device)
    for given in (fweights, aweights):
        if given is not None:
            if given.size != x.shape[1]:
                raise ValueError(f"cov: got {given.size} weights for {x.shape[1]} columns.")
            weights = weights * cast(given, weights.dtype)
    total = ops.sum(weights)
    lost = correction if aweights is None else correction * ops.sum(weights * aweights) / total
    centred = x - ops.sum(x * weights, 1, keepdims=True) / total
    products = centred @ ops.conj(centred * weights).mT
    result = cast(products / ops.clip(total - lost, 0), x.dtype)
    return ops.reshape(result, ()) if result.size == 1 else result


@method
def corrcoef(input: Tensor) -> Tensor:
    """The correlations of rows."""
    covariances = cov(input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = ops.sqrt(ops.real(ops.linalg.diagonal(covariances)))
    result = covariances / deviations[:, None] / deviations
    return result if result.dtype.kind == "c" else ops.clip(result, -1, 1)
