"""Modules for the losses over classes."""

import math

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.nn import functional as F
from autodist.nn.functional.dims import dim_or_axis
from autodist.nn.functional.fused_head import LinearCrossEntropyOptions
from autodist.nn.layers import Linear
from autodist.nn.losses.base import _Loss
from autodist.ops.hints import DTypeLike, TensorLike


class CrossEntropyLoss(_Loss):
    """See `functional.cross_entropy`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        axis: int | None = None,
        dim: int | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep("weight", weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.axis = dim_or_axis("CrossEntropyLoss", dim, axis, None)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            axis=self.axis,
            reduction=self.reduction,
        )


class NLLLoss(_Loss):
    """See `functional.nll_loss`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        axis: int | None = None,
        dim: int | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep("weight", weight)
        self.ignore_index = ignore_index
        self.axis = dim_or_axis("NLLLoss", dim, axis, None)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.nll_loss(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            axis=self.axis,
            reduction=self.reduction,
        )


class CTCLoss(_Loss):
    """See `functional.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike,
        target_lengths: TensorLike,
    ) -> Tensor:
        return F.ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            blank=self.blank,
            zero_infinity=self.zero_infinity,
            reduction=self.reduction,
        )


class LinearCrossEntropyLoss(_Loss):
    """A Linear, named `linear`, and its loss. See `functional.linear_cross_entropy`."""

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        reduction: str = "mean",
        weight: TensorLike | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep("weight", weight)
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.linear = Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        shape = (self.num_classes, *self.out_features, self.linear.in_features)
        return F.linear_cross_entropy(
            input,
            ops.reshape(self.linear.weight, shape),
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )
