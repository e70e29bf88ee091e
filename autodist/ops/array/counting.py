"""A loss's mean over the targets that count, which a pipeline takes over the whole batch."""

from typing import Any

from autodist.core.context import current
from autodist.core.interpreters import primitive
from autodist.core.tensor import Tensor
from autodist.ops.array import reduction


def counted_mean(total: Tensor, counts: Any) -> Tensor:
    """`total` over the sum of `counts`, which says how much each target counts."""
    return mean_by(total, counts) if isinstance(counts, Tensor) else plain_mean(total, counts)


@primitive
def mean_by(total: Tensor, counts: Tensor) -> Tensor:
    return (current().modes.mean or plain_mean)(total, counts)


def plain_mean(total: Tensor, counts: Any) -> Tensor:
    return total / reduction.sum(counts)
