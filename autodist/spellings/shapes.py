"""Views of a tensor in another shape or order of dims."""

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.spellings.arguments import checked_dim
from autodist.spellings.deriving import alias, method

__all__ = ["swapaxes", "transpose"]


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dims swapped."""
    first, second = (checked_dim("transpose", dim, input.shape) for dim in (dim0, dim1))
    swap = {first: second, second: first}
    return ops.permute_dims(input, [swap.get(dim, dim) for dim in range(input.ndim)])


swapaxes = alias("swapaxes", transpose)
