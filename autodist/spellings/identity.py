"""What in-place forms need to know of a tensor's identity."""

from autodist.core.context import current
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor


def rebind(x: Tensor, value: Tensor) -> Tensor:
    """Gives `x` the shape, layout and place on the tape of `value`, and returns it."""
    taping = current().modes.grad_enabled
    if x._node is not None and (isinstance(x._node, Leaf) or not taping):
        raise RuntimeError(
            "this tensor needs a gradient, so its shape cannot change in place; use the form "
            "without the underscore."
        )
    x._become(value)
    return x._join(value._node)
