"""What other libraries need in order to compute with our tensors. None of them is imported."""

from collections.abc import Sequence

from autodist import ops
from autodist.clients import einops_backend
from autodist.clients.importing import when_imported
from autodist.core.tensor import Tensor, as_tensor
from autodist.ops.hints import TensorLike

when_imported("einops._backends", einops_backend.register)


def transpose(x: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """`permute_dims` under NumPy's name, which opt_einsum looks for. By default it reverses."""
    x = as_tensor(x)
    return ops.permute_dims(x, range(x.ndim)[::-1] if axes is None else axes)
