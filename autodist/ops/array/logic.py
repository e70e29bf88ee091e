"""Logical operators and shifts, element by element."""

from autodist.core.dispatch import Op
from autodist.core.op import Sample
from autodist.layout.dtypes import bool_
from autodist.ops.rules import BOOLS, INTEGERS, LOGIC, WHOLE, elementwise


def _logical(name: str, operands: str = "x y") -> Op:
    samples = (Sample(BOOLS),) if operands == "x" else LOGIC
    return elementwise(name, operands, dtypes=lambda dtype: (bool_, bool_), samples=samples)


def _shift(name: str) -> Op:
    return elementwise(f"bitwise_{name}", "x y", kernel=name, takes=WHOLE, samples=(INTEGERS,))


logical_and = _logical("logical_and")
logical_or = _logical("logical_or")
logical_xor = _logical("logical_xor")
logical_not = _logical("logical_not", "x")
bitwise_left_shift = _shift("left_shift")
bitwise_right_shift = _shift("right_shift")
