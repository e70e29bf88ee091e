"""Logical operators and shifts, element by element."""

from typing import TYPE_CHECKING

from autodist.core.op import Sample
from autodist.layout.dtypes import DType, bool_
from autodist.ops.rules import BOOLS, INTEGERS, LOGIC, WHOLE, binary, unary

if TYPE_CHECKING:
    from autodist.ops.rules import BinaryOp


def _truths(dtype: DType) -> tuple[DType, DType]:
    return bool_, bool_


def _shift(name: str) -> "BinaryOp":
    return binary(f"bitwise_{name}", kernel=name, takes=WHOLE, samples=(INTEGERS,))


logical_and = binary("logical_and", dtypes=_truths, samples=LOGIC)
logical_or = binary("logical_or", dtypes=_truths, samples=LOGIC)
logical_xor = binary("logical_xor", dtypes=_truths, samples=LOGIC)
logical_not = unary("logical_not", dtypes=_truths, samples=(Sample(BOOLS),))
bitwise_left_shift = _shift("left_shift")
bitwise_right_shift = _shift("right_shift")
