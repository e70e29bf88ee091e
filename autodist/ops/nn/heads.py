"""Keys and values that several query heads or samples share.

Attention takes them as they are where it can, so that no copy is made or sent.
"""

from functools import partial
from typing import Any

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.array.reduction_ops import sum_over
from autodist.ops.array.shape import reshape
from autodist.ops.distributed.placing import reduced
from autodist.plan.signature import Signature, broadcast_dims


def _group_size(shape: Shape, batch: Shape) -> int:
    """How many query heads share each head, if that is more than broadcasting."""
    return batch[-1] // shape[-3] if len(shape) > 2 and shape[-3] > 1 else 1


def _sources(group: int, heads: range) -> range:
    return range(heads.start // group, -(-heads.stop // group)) if heads else range(0)


def _rule(x: Spec, batch: Shape) -> Signature:
    dims, group = broadcast_dims(x.shape[:-2], batch), _group_size(x.shape, batch)
    windows = {}
    if group != 1:
        dims[-1] = len(batch) - 1
        windows[0, x.ndim - 3] = partial(_sources, group)
    out = [*range(len(batch)), "key", None]
    return Signature([[*dims, "key", None]], [out], [batch + x.shape[-2:]], windows=windows)


def _kernel(xp: Any, x: Array, batch: Shape, frame: Frame) -> Array:
    group = _group_size(frame.input_shapes[0], batch)
    if group != 1:
        heads, first = frame.output_boxes[0][-3], frame.input_boxes[0][-3].start
        x = xp.take(x, xp.arange(heads.start, heads.stop) // max(group, 1) - first, axis=-3)
    return xp.broadcast_to(x, frame.shape)


def _vjp(g: Tensor, x_meta: Tensor, batch: Shape) -> Tensor:
    group = _group_size(x_meta.shape, batch)
    if group == 1:
        return g
    grouped = reshape(g, (*batch[:-1], x_meta.shape[-3], group, *g.shape[-2:]))
    return sum_over(grouped, axes=(len(batch),), keepdims=False)


_share = Op(
    "share_heads",
    "x",
    rule=_rule,
    kernel=_kernel,
    vjp={"x": _vjp},
    linear=ADDITIVE,
    exact=True,
    forwards=True,
    samples=(
        Sample(Draw((1, 2, 3, 2)), batch=(2, 6)),
        Sample(Draw((2, 1, 3, 2)), batch=(2, 3)),
        Sample(Draw((3, 2)), batch=(2,)),
    ),
)


def shared_heads(x: Tensor, batch: Shape) -> Tensor:
    """(..., heads, length, width) stretched to the leading dims `batch`, each head repeated for
    its group of query heads."""
    return x if x.shape[:-2] == batch else _share(reduced(x), batch=batch)


def summed_over_copies(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of its `shared_heads` with as many dims."""
    grad = _vjp(grad, x, grad.shape[:-2])
    stretched = tuple(dim for dim, length in enumerate(x.shape) if length != grad.shape[dim])
    return sum_over(grad, axes=stretched, keepdims=True) if stretched else grad
