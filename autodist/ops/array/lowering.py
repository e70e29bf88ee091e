"""What `autocast` does to the operands of a matrix product."""

from collections.abc import Hashable, Sequence
from typing import Any

from autodist.core.context import current
from autodist.core.op import ANY_REDUCTION, Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.rules import elementwise

# The layers that read one tensor each have a cast of their own on the tape, so that its gradient
# adds up in float32, but all the casts have one buffer.
lower = elementwise(
    "lower",
    kernel=lambda xp, x, dtype: x.astype(dtype),
    vjp=lambda g: g,
    dtypes=lambda source, dtype: (source, dtype),
    linear=ANY_REDUCTION,
    exact=True,
    shared=True,
    samples=(Sample(Draw((5, 3), dtype="float32"), dtype=dtypes.float64),),
)


def lowering_key(x: Tensor, dtype: dtypes.DType) -> Hashable:
    """Under what `Modes.lowered` holds a cast of `x`."""
    return x._node, x._fingerprint, x._spec, dtype


def lowered(*operands: Any) -> Sequence[Any]:
    """The operands of a matrix product, with float32 ones cast down inside `autocast`."""
    modes = current().modes
    if modes.autocast is None:
        return operands

    def cast(x: Tensor) -> Tensor:
        if x.dtype != dtypes.float32:
            return x
        ready = modes.lowered.get(lowering_key(x, modes.autocast))
        return lower(x, dtype=modes.autocast) if ready is None else ready

    return [x if x is None else cast(as_tensor(x)) for x in operands]
