"""Functions of several tensors, element by element."""

import math
from typing import Any, Literal, overload

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array import libm
from autodist.ops.array.piecewise import pythons_floor_divide
from autodist.ops.hints import Number, TensorLike
from autodist.spellings.deriving import alias, in_place, method, named
from autodist.spellings.lifting import binary
from autodist.spellings.promotion import cast, common_dtype, promoted, widening_halves

__all__ = [
    "add", "addcdiv", "addcmul", "arctan2", "atan2", "bitwise_and", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "clamp", "clamp_max", "clamp_min", "clip",
    "copysign", "div", "divide", "float_power", "floor_divide", "fmax", "fmin", "fmod", "gcd",
    "heaviside", "hypot", "lcm", "ldexp", "lerp", "logaddexp", "logaddexp2", "logical_and",
    "logical_or", "logical_xor", "maximum", "minimum", "mul", "multiply", "nextafter", "pow",
    "remainder", "rsub", "sub", "subtract", "true_divide", "where",
]  # fmt: skip


def _scaled(x: Any, factor: Number) -> Any:
    return x if factor == 1 else x * factor


@in_place
def add(input: TensorLike, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    input, other = promoted(input, other)
    if alpha == 1:
        return ops.add(input, other)
    dtype = common_dtype(input, other)
    if dtypes.is_inexact(dtype):
        return ops.add(input, _scaled(cast(other, dtype) if _is_data(other) else other, alpha))
    if isinstance(alpha, float | complex):
        raise TypeError(f"add: alpha is {alpha}, which does not fit {dtype}; cast the tensors.")
    if dtype.kind == "u":  # `sub` gives a negative one, which wraps around as the sum does
        alpha %= 256**dtype.itemsize
    return cast(ops.add(input, ops.multiply(cast(other, dtype), alpha)), dtype)


def _is_data(x: Any) -> bool:
    return not isinstance(x, int | float | complex)


@in_place
def sub(input: TensorLike, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return ops.subtract(*promoted(input, other)) if alpha == 1 else add(input, other, alpha=-alpha)


def rsub(input: TensorLike, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@in_place
def div(
    input: TensorLike, other: TensorLike, *, rounding_mode: Literal["trunc", "floor"] | None = None
) -> Tensor:
    """`input / other`, rounded towards 0 with "trunc" and down with "floor"."""
    x, y = promoted(input, other)
    if rounding_mode is None:
        return ops.divide(x, y)
    if rounding_mode == "floor":
        return pythons_floor_divide(x, y)
    if rounding_mode != "trunc":
        raise ValueError(f'div: rounding_mode is {rounding_mode!r}; use "trunc", "floor" or None.')
    if dtypes.is_inexact(common_dtype(x, y)):
        return ops.trunc(ops.divide(x, y))
    return ops.floor_divide(x - libm.fmod(x, y), y)


@in_place
def pow(input: TensorLike, exponent: TensorLike) -> Tensor:
    """`input ** exponent`. Among integers, a negative exponent in a tensor rounds towards 0."""
    x, y = promoted(input, exponent)
    if not isinstance(y, Tensor) or y.dtype.kind != "i" or dtypes.is_inexact(common_dtype(x, y)):
        return ops.pow(x, y)
    power = ops.pow(x, ops.where(y < 0, y % 2, y))
    return ops.where((y < 0) & ops.not_equal(x, 1) & ops.not_equal(x, -1), 0, power)


@in_place
def float_power(input: TensorLike, exponent: TensorLike) -> Tensor:
    """`input ** exponent`, in double precision."""
    wide = dtypes.complex128 if common_dtype(input, exponent).kind == "c" else dtypes.float64
    return ops.pow(*(cast(x, wide) if _is_data(x) else x for x in (input, exponent)))


def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(ops.isnan(y) | (x >= y), x, y)


def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(ops.isnan(y) | (x <= y), x, y)


@widening_halves
def _logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    return ops.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@widening_halves
def _ldexp(x: Tensor, y: Tensor) -> Tensor:
    return x * 2.0 ** cast(y, common_dtype(x, y, 1.0))


atan2 = in_place(binary("atan2", ops.atan2, "The angle of the point (`other`, `input`)"))
bitwise_and = in_place(binary("bitwise_and", ops.bitwise_and, "`input & other`"))
bitwise_or = in_place(binary("bitwise_or", ops.bitwise_or, "`input | other`"))
bitwise_xor = in_place(binary("bitwise_xor", ops.bitwise_xor, "`input ^ other`"))
bitwise_left_shift = in_place(binary("bitwise_left_shift", ops.bitwise_left_shift, "`<<`"))
bitwise_right_shift = in_place(binary("bitwise_right_shift", ops.bitwise_right_shift, "`>>`"))
copysign = in_place(binary("copysign", ops.copysign, "`input` with the sign of `other`"))
floor_divide = in_place(binary("floor_divide", pythons_floor_divide, "`input // other`"))
fmax = method(binary("fmax", _fmax, "The larger, passing over NaNs"))
fmin = method(binary("fmin", _fmin, "The smaller, passing over NaNs"))
fmod = in_place(binary("fmod", libm.fmod, "The remainder with the sign of `input`"))
gcd = in_place(binary("gcd", libm.gcd, "The greatest common divisor"))
hypot = in_place(binary("hypot", ops.hypot, "`sqrt(input**2 + other**2)`"))
lcm = in_place(binary("lcm", libm.lcm, "The least common multiple"))
ldexp = in_place(binary("ldexp", _ldexp, "`input * 2**other`"))
logaddexp = method(binary("logaddexp", ops.logaddexp, "`log(exp(input) + exp(other))`"))
logaddexp2 = method(binary("logaddexp2", _logaddexp2, "`log2(2**input + 2**other)`"))
logical_and = in_place(binary("logical_and", ops.logical_and, "Whether both are true"))
logical_or = in_place(binary("logical_or", ops.logical_or, "Whether either is true"))
logical_xor = in_place(binary("logical_xor", ops.logical_xor, "Whether just one is true"))
maximum = method(binary("maximum", ops.maximum, "The larger"))
minimum = method(binary("minimum", ops.minimum, "The smaller"))
mul = in_place(binary("mul", ops.multiply, "`input * other`"))
nextafter = in_place(binary("nextafter", ops.nextafter, "The next float towards `other`"))
remainder = in_place(binary("remainder", ops.remainder, "`input % other`"))
true_divide = in_place(binary("true_divide", ops.divide, "`input / other`"))

subtract, multiply, divide = alias("subtract", sub), alias("multiply", mul), alias("divide", div)
arctan2 = alias("arctan2", atan2)


@in_place
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at it."""
    return ops.where(input == 0, values, cast(input > 0, input.dtype))


@in_place
@widening_halves
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    x, first, second = promoted(input, tensor1, tensor2)
    dtype = common_dtype(x, first, second)
    return cast(x + _scaled(cast(first, dtype), value) * second, dtype)


@in_place
@widening_halves
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    x, first, second = promoted(input, tensor1, tensor2)
    return x + _scaled(cast(first, common_dtype(x, first, second)), value) / second


@in_place
@widening_halves
def lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """`input + weight * (end - input)`, which is exact at both ends."""
    start, stop, share = promoted(input, end, weight)
    gap = stop - start
    if isinstance(share, Tensor):
        return ops.where(ops.abs(share) < 0.5, start + share * gap, stop - (1 - share) * gap)
    return start + share * gap if abs(share) < 0.5 else stop - (1 - share) * gap


@in_place
def clamp(
    input: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None
) -> Tensor:
    """`input` held between the bounds. Where they cross, `max` wins."""
    if min is None and max is None:
        raise ValueError("clamp: min and max are both None; give at least one.")
    x = as_tensor(input)
    if dtypes.is_float(x.dtype) and {type(min), type(max)} <= {int, float, type(None)}:
        return ops.clip(x, min, max)
    x, low, high = promoted(x, min, max)
    return ops.clip(cast(x, common_dtype(x, low, high)), low, high)


@in_place
def clamp_min(input: TensorLike, min: TensorLike) -> Tensor:
    """`input`, raised to `min` where it is less."""
    return clamp(input, min, None)


@in_place
def clamp_max(input: TensorLike, max: TensorLike) -> Tensor:
    """`input`, lowered to `max` where it is more."""
    return clamp(input, None, max)


clip = alias("clip", clamp)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: TensorLike, other: TensorLike) -> Tensor: ...
def where(
    condition: Tensor, input: TensorLike | None = None, other: TensorLike | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere; alone, the indices where it holds."""
    if input is None and other is None:
        return tuple(ops.nonzero(condition if condition.ndim else ops.reshape(condition, 1)))
    if input is None or other is None:
        raise TypeError("where: give both input and other, or neither.")
    return ops.where(condition, *promoted(input, other))


def _where_method(input: Tensor, condition: Tensor, other: TensorLike) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, input, other)


method(named(_where_method, "where"))
