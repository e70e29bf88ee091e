"""A loss's mean over the targets that count, which a pipeline takes over the whole batch."""

from typing import Any

from autodist.core.context import current
from autodist.core.interpreters import primitive
from autodist.core.tensor import Tensor
from autodist.ops.array import reduction


def counted_mean(total: Tensor, counts: Any) -> Tensor:
    """`total` over the sum of `counts`, which says how much each target counts."""
    return mean_by(total, counts) if isinstance(counts, Tensor) else plain_mean(total, counts)


def loss_sum(losses: Tensor) -> Tensor:
    """The sum of a loss over its targets: a mean that divides by nothing."""
    return mean_by(reduction.sum(losses), None)


@primitive
def mean_by(total: Tensor, counts: Tensor | None) -> Tensor:
    return (current().modes.mean or plain_mean)(total, counts)


def plain_mean(total: Tensor, counts: Any) -> Tensor:
    return total if counts is None else total / reduction.sum(counts)
