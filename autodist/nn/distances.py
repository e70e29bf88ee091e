"""Distances and similarities as modules."""

from autodist.core.tensor import Tensor
from autodist.nn import functional
from autodist.nn.module import Module
from autodist.ops.hints import TensorLike


class CosineSimilarity(Module):
    """See `functional.cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8, *, axis: int | None = None) -> None:
        self.dim, self.eps = dim if axis is None else axis, eps

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        return functional.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """See `functional.pairwise_distance`."""

    def __init__(
        self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False, *, keepdims: bool = False
    ) -> None:
        self.norm, self.eps, self.keepdim = p, eps, keepdim or keepdims

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        return functional.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
