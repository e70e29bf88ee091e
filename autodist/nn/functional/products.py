"""A product that is linear in each of two inputs."""

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.ops.hints import TensorLike


def bilinear(
    input1: TensorLike, input2: TensorLike, weight: TensorLike, bias: TensorLike | None = None
) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each k, with `weight` of (out, in1, in2)."""
    x, y, weight = as_tensor(input1), as_tensor(input2), as_tensor(weight)
    widths = x.shape[-1:] + y.shape[-1:]
    if weight.ndim != 3 or weight.shape[1:] != widths or x.shape[:-1] != y.shape[:-1]:
        raise ValueError(
            f"bilinear: got shapes {x.shape}, {y.shape} and {weight.shape}; expected (..., in1), "
            "(..., in2) and (out, in1, in2)."
        )
    product = ops.einsum("...oj,...j->...o", ops.einsum("...i,oij->...oj", x, weight), y)
    return product if bias is None else product + ops.astype(bias, product.dtype, copy=False)
