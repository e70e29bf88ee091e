"""The layers of a transformer. Arguments, shapes and initial distributions follow PyTorch."""

from functools import partial
from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.nn import functional, init
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.ops.rules import checked_shape


def drawn_parameter(*shape: int, fan_in: int, dtype: Any, device: str | None) -> Parameter:
    """A weight or bias with PyTorch's default values."""
    bound = max(fan_in, 1) ** -0.5
    return init.uniform_(Parameter(ops.zeros(shape, dtype, device=device)), -bound, bound)


class Linear(Module):
    """`input @ weight.T + bias`, with `weight` of shape (out_features, in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        drawn = partial(drawn_parameter, fan_in=in_features, dtype=dtype, device=device)
        self.weight = drawn(out_features, in_features)
        self.bias = drawn(out_features) if bias else None

    def forward(self, input: Any) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    """A table of `num_embeddings` rows. Row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        weight = ops.randn((num_embeddings, embedding_dim), dtype, device=device)
        if padding_idx is not None:
            weight[padding_idx] = 0
        self.weight = Parameter(weight)

    def forward(self, input: Any) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class LayerNorm(Module):
    """See `functional.layer_norm`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        shape = self.normalized_shape = checked_shape("LayerNorm", normalized_shape)
        self.eps = eps
        scaled, shifted = elementwise_affine, elementwise_affine and bias
        self.weight = Parameter(ops.ones(shape, dtype, device=device)) if scaled else None
        self.bias = Parameter(ops.zeros(shape, dtype, device=device)) if shifted else None

    def forward(self, input: Any) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """See `functional.rms_norm`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        shape = self.normalized_shape = checked_shape("RMSNorm", normalized_shape)
        self.eps = eps
        self.weight = (
            Parameter(ops.ones(shape, dtype, device=device)) if elementwise_affine else None
        )

    def forward(self, input: Any) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class GELU(Module):
    """See `functional.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Any) -> Tensor:
        return functional.gelu(input, self.approximate)


class Identity(Module):
    """Returns its input."""

    def forward(self, input: Any) -> Any:
        return input
