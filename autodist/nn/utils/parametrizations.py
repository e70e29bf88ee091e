"""Weight and spectral normalisation as parametrizations, PyTorch's newer spelling of them."""

from typing import TypeVar

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.nn.module import Module
from autodist.nn.utils import computed, norms
from autodist.nn.utils.parametrize import is_parametrized, register_parametrization
from autodist.ops.array.views import overwrite
from autodist.ops.rules import checked_axis

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return norms.with_lengths(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norms.lengths(weight, self.dim), weight


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Trains the length and the direction of each slice of a weight along `dim` apart.

    They are `original0` and `original1` of `module.parametrizations[name]`.
    """
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    @no_grad()
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.eps = norms.checked_iterations(n_power_iterations), eps
        self.dim = checked_axis("spectral_norm", dim, weight.shape)
        if weight.ndim > 1:
            matrix = norms.as_matrix(weight, self.dim)
            for name, length in zip(("_u", "_v"), matrix.shape):
                self.register_buffer(name, norms.random_unit(length, weight, eps))
            self._iterate(weight, 16)

    @property
    def _mixes_rows(self) -> bool:
        return self.training

    @no_grad()
    def _iterate(self, weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
        left, right = norms.iterated(norms.as_matrix(weight, self.dim), self._v, count, self.eps)
        overwrite(self._u, left)
        overwrite(self._v, right)
        return left, right

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return ops.astype(norms.unit(weight, self.eps), weight.dtype, copy=False)
        vectors = (
            self._iterate(weight, self.n_power_iterations) if self.training else (self._u, self._v)
        )
        return norms.over_largest_singular_value(weight, self.dim, *vectors)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divides a weight by its largest singular value, as a matrix whose rows run along `dim`.

    In training, each read of the weight improves the estimate by the power method.
    """
    chained = is_parametrized(module, name)
    weight = (
        getattr(module, name)
        if chained
        else computed.stored_tensor("spectral_norm", module, name, buffers=True)
    )
    dim = norms.output_dim(module) if dim is None else dim
    norm = _SpectralNorm(weight, n_power_iterations, dim, eps)
    return register_parametrization(module, name, norm, unsafe=True)
