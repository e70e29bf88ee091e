"""The dropouts as layers. `inplace` is accepted and leaves the input alone."""

from autodist.core.tensor import Tensor
from autodist.nn import functional as F
from autodist.nn.module import Module
from autodist.ops.array.random import checked_probability
from autodist.ops.hints import TensorLike

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _Dropout(Module):
    inplace = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = checked_probability(type(self).__name__, p), inplace

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Dropout(_Dropout):
    """`functional.dropout` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.dropout(input, self.p, self.training)


class Dropout1d(_Dropout):
    """`functional.dropout1d` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.dropout1d(input, self.p, self.training)


class Dropout2d(_Dropout):
    """`functional.dropout2d` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.dropout2d(input, self.p, self.training)


class Dropout3d(_Dropout):
    """`functional.dropout3d` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.dropout3d(input, self.p, self.training)


class AlphaDropout(_Dropout):
    """`functional.alpha_dropout` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)


class FeatureAlphaDropout(_Dropout):
    """`functional.feature_alpha_dropout` while training, and nothing otherwise."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.feature_alpha_dropout(input, self.p, self.training)
