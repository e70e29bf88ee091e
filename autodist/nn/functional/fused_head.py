"""A classifier's last layer together with its loss, so that the logits need not be kept."""

import math
from dataclasses import dataclass
from functools import partial

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.nn.functional.classification import cross_entropy, target_weights
from autodist.nn.functional.reducing import apply_reduction, checked_reduction
from autodist.ops.array.counting import counted_mean
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.linalg.contraction import linear
from autodist.spellings.arguments import not_built
from autodist.transforms.recompute import recompute


@dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """Has `linear_cross_entropy` take a few rows at a time, and recompute their logits.

    Attributes:
        batch_chunk_size: The rows in a chunk.
        chunking_method: Without that, "aspect_ratio:n" makes a chunk's logits about 1/n as large
            as the input; "auto" is n = 1, and None one chunk.
        allow_retain_graph: Changes nothing: the graph can always be retained.
        acc_policy, acc_dtype: Only their defaults. Losses add up in float32 at least.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if self.acc_policy != "auto" or self.acc_dtype is not None:
            raise not_built("LinearCrossEntropyOptions", "choosing acc_policy or acc_dtype")
        method, _, factor = (self.chunking_method or "auto").partition(":")
        known = method in ("auto", "aspect_ratio") and (factor or "1").isdigit() and factor != "0"
        if not known or (self.batch_chunk_size is not None and self.batch_chunk_size < 1):
            raise ValueError(
                f'{self}: give a positive batch_chunk_size, or "auto", "aspect_ratio:n" or None.'
            )


def _chunk_rows(options: LinearCrossEntropyOptions, x: Tensor, classes: int) -> int:
    if options.batch_chunk_size or options.chunking_method is None:
        return options.batch_chunk_size or len(x)
    factor = int(options.chunking_method.partition(":")[2] or 1)
    return max(math.ceil(x.size / (classes * factor)), 1)


def linear_cross_entropy(
    input: TensorLike,
    linear_weight: TensorLike,
    target: TensorLike,
    *,
    linear_bias: TensorLike | None = None,
    weight: TensorLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`.

    `input` is (batch, width) or (width,), and `linear_weight` is (classes, ..., width). With
    `options`, the tape keeps no logits.
    """
    name = "linear_cross_entropy"
    x, matrix, target = as_tensor(input), as_tensor(linear_weight), as_tensor(target)
    if x.ndim not in (1, 2) or matrix.ndim < 2 or (x.ndim == 1 and matrix.ndim > 2):
        raise ValueError(
            f"{name}: got shapes {x.shape} and {matrix.shape}; expected (batch, width) and "
            "(classes, ..., width), or (width,) and (classes, width)."
        )
    classes = matrix.shape[:-1]
    matrix = ops.reshape(matrix, (math.prod(classes), matrix.shape[-1]))
    bias = None if linear_bias is None else ops.reshape(linear_bias, len(matrix))
    ignored = -100 if ignore_index is None else ignore_index
    loss = partial(
        cross_entropy, weight=weight, ignore_index=ignored, label_smoothing=label_smoothing
    )

    def head(x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, how: str) -> Tensor:
        logits = ops.reshape(linear(x, matrix, bias), (*x.shape[:-1], *classes))
        return loss(logits, target, reduction=how)

    if options is None or x.ndim == 1 or not len(x):
        return head(x, matrix, bias, target, checked_reduction(name, reduction))
    rows = _chunk_rows(options, x, len(matrix))
    bounds = list(range(rows, len(x), rows))
    chunks = zip(ops.split(x, bounds), ops.split(target, bounds))
    losses = ops.concat([recompute(head, part, matrix, bias, ids, "none") for part, ids in chunks])
    if checked_reduction(name, reduction) != "mean" or dtypes.is_float(target.dtype):
        return apply_reduction(losses, reduction)
    if weight is None:
        return counted_mean(ops.sum(losses), target != ignored)
    weight = ops.astype(weight, losses.dtype, copy=False)
    return counted_mean(ops.sum(losses), target_weights(weight, target, ignored))
