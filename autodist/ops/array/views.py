"""Writing in place."""

from collections.abc import Callable

from autodist.core.tensor import Tensor
from autodist.ops.distributed.placing import assign


def write(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives `x` the value `change(x)` in place, and returns it."""
    return assign(x, change(x))
