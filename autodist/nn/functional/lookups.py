"""Rows of a table by id, one by one or pooled in bags."""

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.functional.precision import widened
from autodist.ops.array.lookup import scatter_like
from autodist.ops.array.views import overwrite
from autodist.ops.distributed.placing import laid_as
from autodist.ops.hints import TensorLike
from autodist.ops.nn import embedding as table


def _uses(ids: Tensor, weight: Tensor) -> Tensor:
    """How often each row is asked for."""
    ones = ops.ones_like(ids, "int64")
    counts = scatter_like(
        ops.zeros(len(weight), "int64", device=ids.device), ones, [ids], 0, (None,)
    )
    return laid_as(counts, counts._spec.reduced)


@no_grad()
def _renorm(ids: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    rows = widened(weight)
    norms = ops.linalg.vector_norm(rows, axis=1, keepdims=True, ord=norm_type)
    too_long = (norms > max_norm) & ops.expand_dims(_uses(ids, weight) > 0, 1)
    overwrite(weight, ops.where(too_long, rows * (max_norm / (norms + 1e-7)), rows))


def embedding(
    input: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the ids in `input`. Row `padding_idx` gets no gradient.

    With `max_norm`, those rows are first shortened to that norm, in `weight` itself. With
    `scale_grad_by_freq`, a row's gradient is divided by how often the batch asks for it.
    `sparse` changes nothing: the gradient has the same values, and is dense.
    """
    ids, weight = as_tensor(input), as_tensor(weight)
    if max_norm is not None:
        _renorm(ids, weight, max_norm, norm_type)
    rows = table.embedding(ids, weight, padding_idx)
    if not (scale_grad_by_freq and rows.requires_grad):
        return rows
    rows = laid_as(rows, rows._spec.reduced)
    uses = ops.astype(ops.expand_dims(ops.take(_uses(ids, weight), ids), -1), rows.dtype)
    return rows.detach() + (rows - rows.detach()) / uses
