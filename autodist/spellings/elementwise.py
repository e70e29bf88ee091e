"""Functions of one tensor, element by element."""

import math
from typing import NamedTuple

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array import libm
from autodist.ops.array.complex_parts import from_parts
from autodist.ops.array.views import as_view
from autodist.ops.hints import TensorLike
from autodist.ops.nn import activations
from autodist.spellings.deriving import alias, in_place, method
from autodist.spellings.lifting import unary
from autodist.spellings.promotion import as_floating, cast, widening_halves

__all__ = [
    "abs",
    "absolute",
    "acos",
    "acosh",
    "angle",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "bitwise_not",
    "ceil",
    "complex",
    "conj",
    "conj_physical",
    "cos",
    "cosh",
    "deg2rad",
    "exp",
    "exp2",
    "expm1",
    "fix",
    "floor",
    "frac",
    "frexp",
    "imag",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_not",
    "nan_to_num",
    "neg",
    "negative",
    "polar",
    "positive",
    "rad2deg",
    "real",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "sgn",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
    "view_as_complex",
    "view_as_real",
]  # fmt: skip


def _signs(x: Tensor) -> Tensor:
    if x.dtype == dtypes.bool_:
        return x.clone()
    return ops.where(ops.isnan(x), 0, ops.sign(x)) if dtypes.is_float(x.dtype) else ops.sign(x)


@widening_halves
def _sinc(x: Tensor) -> Tensor:
    turn = as_floating(x) * math.pi
    safe = ops.where(turn == 0, 1, turn)
    at_zero = ops.where(turn == 0, turn, 0)  # the parabola has the right slopes there
    return ops.where(turn == 0, 1 - at_zero * at_zero / 6, ops.sin(safe) / safe)


def _angle(x: Tensor) -> Tensor:
    x = as_floating(x)
    if x.dtype.kind == "c":
        return ops.atan2(ops.imag(x), ops.real(x))
    return ops.where(x < 0, math.pi, ops.abs(ops.sign(x)) * 0)


abs = in_place(unary("abs", ops.abs, "The magnitude"))
acos = in_place(unary("acos", ops.acos, "The inverse cosine"))
acosh = in_place(unary("acosh", ops.acosh, "The inverse hyperbolic cosine"))
angle = method(unary("angle", _angle, "The phase in radians"))
asin = in_place(unary("asin", ops.asin, "The inverse sine"))
asinh = in_place(unary("asinh", ops.asinh, "The inverse hyperbolic sine"))
atan = in_place(unary("atan", ops.atan, "The inverse tangent"))
atanh = in_place(unary("atanh", ops.atanh, "The inverse hyperbolic tangent"))
bitwise_not = in_place(unary("bitwise_not", ops.bitwise_invert, "The bits inverted"))
ceil = in_place(unary("ceil", ops.ceil, "Rounds up"))
conj = method(unary("conj", ops.conj, "The complex conjugate"))
conj_physical = in_place(unary("conj_physical", ops.conj, "The complex conjugate"))
cos = in_place(unary("cos", ops.cos, "The cosine"))
cosh = in_place(unary("cosh", ops.cosh, "The hyperbolic cosine"))
deg2rad = in_place(unary("deg2rad", lambda x: x * (math.pi / 180), "Degrees as radians"))
exp = in_place(unary("exp", ops.exp, "The exponential"))
exp2 = in_place(unary("exp2", lambda x: 2.0 ** as_floating(x), "Powers of 2"))
expm1 = in_place(unary("expm1", ops.expm1, "`exp(input) - 1`, accurate near 0"))
floor = in_place(unary("floor", ops.floor, "Rounds down"))
frac = in_place(unary("frac", lambda x: x - ops.trunc(x), "The part after the point"))
log = in_place(unary("log", ops.log, "The natural logarithm"))
log10 = in_place(unary("log10", ops.log10, "The logarithm to base 10"))
log1p = in_place(unary("log1p", ops.log1p, "`log(1 + input)`, accurate near 0"))
log2 = in_place(unary("log2", ops.log2, "The logarithm to base 2"))
logical_not = in_place(unary("logical_not", ops.logical_not, "Whether it is zero"))
neg = in_place(unary("neg", ops.negative, "`-input`"))
positive = method(unary("positive", ops.positive, "`+input`"))
rad2deg = in_place(unary("rad2deg", lambda x: x * (180 / math.pi), "Radians as degrees"))
reciprocal = in_place(unary("reciprocal", ops.reciprocal, "`1 / input`"))
relu = in_place(unary("relu", activations.relu, "`max(input, 0)`"))
rsqrt = in_place(unary("rsqrt", libm.rsqrt, "`1 / sqrt(input)`"))
sgn = in_place(unary("sgn", _signs, "`input / abs(input)`, and 0 at 0"))
sigmoid = in_place(unary("sigmoid", activations.sigmoid, "`1 / (1 + exp(-input))`"))
sign = in_place(unary("sign", _signs, "-1, 0 or 1"))
signbit = method(unary("signbit", ops.signbit, "Whether the sign bit is set"))
sin = in_place(unary("sin", ops.sin, "The sine"))
sinc = in_place(unary("sinc", _sinc, "`sin(pi * input) / (pi * input)`"))
sinh = in_place(unary("sinh", ops.sinh, "The hyperbolic sine"))
sqrt = in_place(unary("sqrt", ops.sqrt, "The square root"))
square = in_place(unary("square", lambda x: ops.square(x * 1 if x.dtype == bool else x), "Squares"))
tan = in_place(unary("tan", ops.tan, "The tangent"))
tanh = in_place(unary("tanh", ops.tanh, "The hyperbolic tangent"))
trunc = in_place(unary("trunc", ops.trunc, "Rounds towards 0"))

absolute, negative, fix = alias("absolute", abs), alias("negative", neg), alias("fix", trunc)
arccos, arcsin, arctan = alias("arccos", acos), alias("arcsin", asin), alias("arctan", atan)
arccosh, arcsinh = alias("arccosh", acosh), alias("arcsinh", asinh)
arctanh = alias("arctanh", atanh)


@in_place
def round(input: TensorLike, decimals: int = 0) -> Tensor:
    """Rounds to so many decimals. Ties go to the even neighbour."""
    return ops.round(input, decimals)


@in_place
def nan_to_num(
    input: TensorLike,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    """Replaces NaNs and infinities, by default with 0 and the dtype's limits."""
    x = as_tensor(input)
    if not dtypes.is_inexact(x.dtype):
        return x.clone()
    if x.dtype.kind == "c":
        real, imag = (nan_to_num(part(x), nan, posinf, neginf) for part in (ops.real, ops.imag))
        return from_parts(real, imag)
    largest = ops.finfo(x.dtype).max
    kept = ops.where(x == math.inf, largest if posinf is None else posinf, x)
    kept = ops.where(x == -math.inf, -largest if neginf is None else neginf, kept)
    return ops.where(ops.isnan(x), nan or 0.0, kept)


class Parts(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@method
def frexp(input: Tensor) -> Parts:
    """A mantissa of magnitude in [0.5, 1) and an int32 exponent of 2, whose product is `input`."""
    exponent = libm.binary_exponent(input)
    half = exponent // 2  # one power could overflow
    scales = [2.0 ** cast(-each, dtypes.float64) for each in (half, exponent - half)]
    return Parts(cast(input * scales[0] * scales[1], input.dtype), exponent)


def real(input: Tensor) -> Tensor:
    """The real part."""
    return as_view(ops.real(input)) if input.dtype.kind == "c" else input


def imag(input: Tensor) -> Tensor:
    """The imaginary part of a complex tensor."""
    if input.dtype.kind != "c":
        raise TypeError(f"imag: a tensor of {input.dtype} has no imaginary part.")
    return as_view(ops.imag(input))


def complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex numbers with these parts."""
    return from_parts(real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these magnitudes and phases."""
    return complex(abs * ops.cos(angle), abs * ops.sin(angle))


def view_as_real(input: Tensor) -> Tensor:
    """The real and imaginary parts along a new last dim. Read-only."""
    return as_view(ops.stack([real(input), imag(input)], axis=-1))


def view_as_complex(input: Tensor) -> Tensor:
    """Each pair along the last dim as one complex number. Read-only."""
    if input.shape[-1:] != (2,):
        raise ValueError(f"view_as_complex: shape {input.shape} must end in a dim of length 2.")
    return as_view(complex(input[..., 0], input[..., 1]))
