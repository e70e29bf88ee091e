"""Comparisons, and questions about each element."""

import math

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.spellings.deriving import alias, in_place, method
from autodist.spellings.lifting import binary, unary
from autodist.spellings.promotion import as_floating, cast

__all__ = [
    "allclose", "eq", "equal", "ge", "greater", "greater_equal", "gt", "isclose", "isfinite",
    "isinf", "isnan", "isneginf", "isposinf", "isreal", "le", "less", "less_equal", "lt", "ne",
    "not_equal",
]  # fmt: skip

eq = in_place(binary("eq", ops.equal, "`input == other`"))
ne = in_place(binary("ne", ops.not_equal, "`input != other`"))
lt = in_place(binary("lt", ops.less, "`input < other`"))
le = in_place(binary("le", ops.less_equal, "`input <= other`"))
gt = in_place(binary("gt", ops.greater, "`input > other`"))
ge = in_place(binary("ge", ops.greater_equal, "`input >= other`"))
not_equal, less, less_equal = alias("not_equal", ne), alias("less", lt), alias("less_equal", le)
greater, greater_equal = alias("greater", gt), alias("greater_equal", ge)

isfinite = method(unary("isfinite", ops.isfinite, "Whether it is neither infinite nor NaN"))
isinf = method(unary("isinf", ops.isinf, "Whether it is infinite"))
isnan = method(unary("isnan", ops.isnan, "Whether it is NaN"))
isneginf = method(unary("isneginf", lambda x: x == -math.inf, "Whether it is minus infinity"))
isposinf = method(unary("isposinf", lambda x: x == math.inf, "Whether it is plus infinity"))
isreal = method(unary("isreal", lambda x: ops.imag(x) == 0, "Whether the imaginary part is 0"))


@method
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`, element by element."""
    x, y = as_floating(input).detach(), as_floating(other).detach()
    if x.dtype.itemsize < 4:
        x, y = cast(x, "float32"), cast(y, "float32")
    close = ops.equal(input, other)
    if rtol or atol:  # large integers that differ may be equal as floats
        gap = ops.abs(x - y)
        close = close | (ops.isfinite(gap) & (gap <= atol + rtol * ops.abs(y)))
    return close | (ops.isnan(x) & ops.isnan(y)) if equal_nan else close


@method
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. Collective."""
    return bool(ops.all(isclose(input, other, rtol, atol, equal_nan)))


@method
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all elements are equal. Collective."""
    return input.shape == other.shape and bool(ops.all(ops.equal(input, other)))
