"""The parts of complex numbers."""

from typing import Any

from autodist.backend.base import Array, Frame
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.layout.dtypes import promote
from autodist.ops.array.elementwise import flat
from autodist.ops.rules import PAIRS, binary, floating, magnitude, unary

_SAMPLES = (Sample(Draw((5, 3))), Sample(Draw((5, 3), dtype="complex128")))

real = unary("real", vjp=lambda g: g, complex_vjp="same", dtypes=magnitude, samples=_SAMPLES)
imag = unary(
    "imag", vjp=flat, complex_vjp={"x": lambda g: g * 1j}, dtypes=magnitude, samples=_SAMPLES
)
conj = unary(
    "conj",
    vjp=lambda g: g,
    complex_vjp={"x": lambda g: conj(g)},
    linear=ADDITIVE,
    samples=_SAMPLES,
)


def _joined(xp: Any, x: Array, y: Array, frame: Frame) -> Array:
    """Real parts are copied, since the real part of `y * 1j` is NaN where `y` is infinite."""
    if xp.result_type(x, y).kind == "c":
        return x + y * 1j
    out = xp.empty(frame.shape, frame.dtype)
    out.real[...], out.imag[...] = x, y
    return out


from_parts = binary(
    "from_parts",
    kernel=_joined,
    vjp={"x": lambda g: g, "y": lambda g: g * -1j},
    complex_vjp="same",
    dtypes=lambda dtype: (floating(dtype)[0], promote([dtype, complex])),
    samples=PAIRS[:2],
)
"""The complex numbers with these parts."""
