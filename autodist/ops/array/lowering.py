"""What `autocast` does to the operands of a matrix product."""

from collections.abc import Sequence
from typing import Any

from autodist.core.context import current
from autodist.core.tensor import as_tensor
from autodist.layout import dtypes
from autodist.ops.array.elementwise import astype


def lowered(*operands: Any) -> Sequence[Any]:
    """The operands of a matrix product, with float32 ones cast down inside `autocast`."""
    dtype = current().autocast
    if dtype is None:
        return operands
    tensors = [x if x is None else as_tensor(x) for x in operands]
    return [astype(x, dtype) if x is not None and x.dtype == dtypes.float32 else x for x in tensors]
