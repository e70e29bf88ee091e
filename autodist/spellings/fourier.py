"""The Fourier transforms with PyTorch's arguments."""

from collections.abc import Callable, Sequence
from typing import Unpack

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.fft.functions import along_one, transform
from autodist.ops.hints import DTypeLike
from autodist.spellings.deriving import named
from autodist.spellings.options import Options, where_of
from autodist.spellings.promotion import dtype_of

Dims = int | Sequence[int] | None
Transform = Callable[..., Tensor]


def _family(kind: str, what: str) -> tuple[Transform, Transform, Transform]:
    """A transform along one dim, along two, and along any."""

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return along_one(kind, input, n, dim, norm or "backward")

    def two(input: Tensor, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
        return transform(kind, input, _listed(s), dim, norm or "backward", f"{kind}2")

    def many(input: Tensor, s: Dims = None, dim: Dims = None, norm: str | None = None) -> Tensor:
        return transform(kind, input, _listed(s), dim, norm or "backward", f"{kind}n")

    return (
        named(one, kind, f"{what} along `dim`, of a signal of length `n`."),
        named(two, f"{kind}2", f"{what} along two dims, of a signal with the lengths `s`."),
        named(many, f"{kind}n", f"{what} along `dim`, by default the last `len(s)` dims or all."),
    )


def _listed(s: Dims) -> Sequence[int] | None:
    return [s] if isinstance(s, int) else s


fft, fft2, fftn = _family("fft", "The Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "The inverse Fourier transform")
rfft, rfft2, rfftn = _family("rfft", "Half the spectrum of real values")
irfft, irfft2, irfftn = _family("irfft", "The real values with this half spectrum")
hfft, hfft2, hfftn = _family("hfft", "The real spectrum of Hermitian values")
ihfft, ihfft2, ihfftn = _family("ihfft", "Half the Hermitian values with this real spectrum")


def fftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor:
    """The frequencies in the `fft` of `n` samples that are `d` apart."""
    return ops.fft.fftfreq(n, d=d, dtype=dtype_of(dtype), **where_of("fftfreq", options))


def rfftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor:
    """As `fftfreq`, for the `n // 2 + 1` terms of `rfft`."""
    return ops.fft.rfftfreq(n, d=d, dtype=dtype_of(dtype), **where_of("rfftfreq", options))


def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Rolls the zero frequency to the middle of `dim`, by default of every dim."""
    return ops.fft.fftshift(input, axes=dim)


def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return ops.fft.ifftshift(input, axes=dim)
