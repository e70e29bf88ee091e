"""The gamma function's logarithm and derivatives, Hurwitz's zeta, and modified Bessel functions.

NumPy has none of them, so the kernels sum series, in float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autodist.backend.base import Array
from autodist.core.op import Draw, Sample
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.ops.array.elementwise import sign
from autodist.ops.rules import ORDERED, POSITIVE, binary, elementwise, floating, fused_on_gpu, unary

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B2, B4 and so on."""
_SHIFT = 10
"""Recurrences carry an argument this far, to where the asymptotic series reach float64."""
_NEGATIVE = (Sample(Draw((4,), -1.8, -1.2)),)


def in_double(dtype: DType) -> Sequence[DType]:
    return dtypes.float64, floating(dtype)[1]


def horner(coefficients: Sequence[float], x: Any) -> Any:
    """The polynomial with these coefficients, from the constant up."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _lgamma_kernel(xp: Any, x: Array) -> Array:
    x = xp.asarray(x)
    size = xp.abs(x)
    small = size < _SHIFT
    factors = math.prod(xp.where(small, size + k, 1.0) for k in range(_SHIFT))
    z = xp.where(small, size + _SHIFT, size)
    stirling = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    value = (z - 0.5) * xp.log(z) - z + math.log(2 * math.pi) / 2 + horner(stirling, z**-2) / z
    value = xp.where((size == 1) | (size == 2), 0.0, value - xp.log(factors))
    sine = xp.abs(xp.sin(math.pi * (x - xp.rint(x))))
    mirrored = math.log(math.pi) - xp.log(sine) - xp.log(size) - value
    return xp.where(xp.isinf(x), math.inf, xp.where(x < 0, mirrored, value))


def _digamma_kernel(xp: Any, x: Array) -> Array:
    x = xp.asarray(x)
    start = xp.where(x < 0, 1 - x, x)
    z = start + _SHIFT
    series = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = xp.log(z) - 0.5 / z - horner(series, z**-2) / (z * z) - 1 / start
    value = value - sum(1 / (start + k) for k in range(1, _SHIFT))
    offset = x - xp.rint(x)
    mirrored = xp.where(offset == 0, math.nan, value - math.pi / xp.tan(math.pi * offset))
    return xp.where(x < 0, mirrored, value)


def _euler_maclaurin(xp: Any, s: Array, q: Array) -> Array:
    """Zeta for a positive `q`."""
    z = q + _SHIFT
    power = z**-s
    total = sum((q + k) ** -s for k in range(_SHIFT)) + z ** (1 - s) / (s - 1) + power / 2
    term = s * power / z
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + xp.where(power == 0, 0.0, term * (bernoulli / math.factorial(2 * k)))
        term = term * ((s + 2 * k - 1) / z) * ((s + 2 * k) / z)
    return total


def _zeta_kernel(xp: Any, s: Any, q: Any) -> Array:
    s, q = xp.asarray(s, dtypes.float64), xp.asarray(q, dtypes.float64)
    first = xp.where(q > 0, q, q - xp.floor(q))
    # The terms at negative bases are a difference of two more zetas.
    below = _euler_maclaurin(xp, s, xp.ceil(q) - q) - _euler_maclaurin(xp, s, 1 - q)
    value = _euler_maclaurin(xp, s, first) + xp.where(q > 0, 0.0, xp.power(-1.0, s) * below)
    value = xp.where(first == 0, math.inf, value)
    return xp.where(s == 1, math.inf, xp.where(s < 1, math.nan, value))


lgamma = unary(
    "lgamma",
    kernel=_lgamma_kernel,
    vjp=lambda g, x: _lgamma_grad(g, x),
    takes=ORDERED,
    dtypes=in_double,
    samples=POSITIVE + _NEGATIVE,
)
digamma = unary(
    "digamma",
    kernel=_digamma_kernel,
    vjp=lambda g, x: _digamma_grad(g, x),
    takes=ORDERED,
    dtypes=in_double,
    samples=POSITIVE + _NEGATIVE,
)
zeta = binary(
    "zeta",
    kernel=_zeta_kernel,
    vjp={"y": lambda g, x, y: _zeta_grad(g, y, x)},
    takes=ORDERED,
    dtypes=in_double,
    samples=(Sample(2.5, Draw((5, 3), 0.5, 3)), Sample(3, Draw((4,), -1.8, -1.2))),
)
_lgamma_grad = fused_on_gpu(
    "lgamma_grad",
    "upstream x",
    lambda g, x: g * digamma(x),
    lambda xp, g, x: g * _digamma_kernel(xp, x),
)
_digamma_grad = fused_on_gpu(
    "digamma_grad",
    "upstream x",
    lambda g, x: g * zeta(2, x),
    lambda xp, g, x: g * _zeta_kernel(xp, 2, x),
)
_zeta_grad = fused_on_gpu(
    "zeta_grad",
    "upstream y x",
    lambda g, y, x: -g * x * zeta(x + 1, y),
    lambda xp, g, y, x: -g * x * _zeta_kernel(xp, x + 1, y),
    settings=[2.5],
)


def _bessel_kernel(xp: Any, x: Array, order: int, scaled: bool) -> Array:
    x = xp.asarray(x)
    size = xp.abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)]
    near = horner(powers, size * size / 4) * (size / 2) ** order * xp.exp(-size)
    tail = [1.0]
    for k in range(1, 24):
        tail.append(tail[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = horner(tail, 1 / size) / xp.sqrt(2 * math.pi * size)
    value = xp.where(size < 20, near, far)
    value = value if scaled else value * xp.exp(size)
    return xp.copysign(value, x) if order % 2 else value


def _bessel_slope(
    function: Callable[..., Any], sign: Callable[..., Any], g: Any, x: Any, *rest: Any
) -> Any:
    out, order, scaled = rest
    below, above = (function(x, order=each, scaled=scaled) for each in (abs(order - 1), order + 1))
    slope = (below + above) / 2
    return g * (slope - sign(x) * out if scaled else slope)


bessel = elementwise(
    "bessel_i",
    kernel=_bessel_kernel,
    vjp=lambda g, x, out, order, scaled: _bessel_grad(g, x, out, order, scaled),
    takes=ORDERED,
    dtypes=in_double,
    samples=(
        Sample(Draw((5, 3), -3, 3), order=0, scaled=False),
        Sample(Draw((5,), 15, 30), order=1, scaled=True),
    ),
)
"""The modified Bessel function of the first kind; if `scaled`, times `exp(-abs(x))`."""
_bessel_grad = fused_on_gpu(
    "bessel_i_grad",
    "upstream x y order scaled",
    partial(_bessel_slope, bessel, sign),
    lambda xp, *arrays: _bessel_slope(partial(_bessel_kernel, xp), xp.sign, *arrays),
    settings=[1, True],
)
