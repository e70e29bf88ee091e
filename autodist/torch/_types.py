"""PyTorch's names for dtypes, devices and the types of tensors."""

import builtins
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np

from autodist import ops
from autodist.backend import resolve_device
from autodist.core import tensor as _core
from autodist.layout.dtypes import DType, as_dtype
from autodist.ops.hints import DTypeLike
from autodist.spellings.arguments import not_built
from autodist.spellings.conversions import TYPE_NAMES
from autodist.spellings.factories import constructed
from autodist.spellings.facts import Device
from autodist.spellings.promotion import dtype_of

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
    "Tensor",
    "bfloat16",
    "bool",
    "cdouble",
    "cfloat",
    "channels_last",
    "channels_last_3d",
    "complex64",
    "complex128",
    "contiguous_format",
    "device",
    "double",
    "dtype",
    "finfo",
    "float",
    "float16",
    "float32",
    "float64",
    "get_default_device",
    "get_default_dtype",
    "half",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "legacy_contiguous_format",
    "long",
    "preserve_format",
    "set_default_dtype",
    "short",
    "strided",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]  # fmt: skip

dtype = np.dtype
device = Device
bool = as_dtype("bool")
int8, int16, int32, int64 = (as_dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (as_dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (as_dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16, complex64, complex128 = map(as_dtype, ("bfloat16", "complex64", "complex128"))
short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128

# No function can tell how elements are stored, so these change nothing.
strided = "strided"
contiguous_format, preserve_format = "contiguous_format", "preserve_format"
channels_last, channels_last_3d = "channels_last", "channels_last_3d"
legacy_contiguous_format = contiguous_format


class _TensorType(type):
    """Calling such a type makes an ordinary tensor, and ordinary tensors are its instances."""

    _dtype: DType | None

    def __call__(cls, *data: Any, device: str | None = None) -> _core.Tensor:
        if "_dtype" not in vars(cls):
            raise not_built(cls.__name__, "a subclass of Tensor", "keep a tensor in an attribute")
        return constructed(float32 if cls._dtype is None else cls._dtype, data, device)

    def __instancecheck__(cls, value: object) -> builtins.bool:
        if "_dtype" not in vars(cls) or not isinstance(value, _core.Tensor):
            return False
        return cls._dtype is None or cls._dtype == value.dtype

    def __subclasscheck__(cls, other: type) -> builtins.bool:
        is_any = vars(cls).get("_dtype", "") is None
        return issubclass(other, _core.Tensor) if is_any else super().__subclasscheck__(other)


def _tensor_type(kind: str) -> Any:
    name = TYPE_NAMES.get(kind)
    doc = f"Makes a {name or 'float32'} tensor from data, or zeros from lengths."
    members: dict[str, Any] = {"__slots__": (), "__doc__": doc, "__module__": "autodist.torch"}
    members["_dtype"] = name and as_dtype(name)
    return _TensorType(f"{kind}Tensor", (_core.Tensor,), members)


if TYPE_CHECKING:
    Tensor = _core.Tensor
    BFloat16Tensor = _core.Tensor
    BoolTensor = _core.Tensor
    ByteTensor = _core.Tensor
    CharTensor = _core.Tensor
    DoubleTensor = _core.Tensor
    FloatTensor = _core.Tensor
    HalfTensor = _core.Tensor
    IntTensor = _core.Tensor
    LongTensor = _core.Tensor
    ShortTensor = _core.Tensor
else:
    globals().update({f"{kind}Tensor": _tensor_type(kind) for kind in ("", *TYPE_NAMES)})


class FloatInfo(NamedTuple):
    bits: builtins.int
    eps: builtins.float
    max: builtins.float
    min: builtins.float
    smallest_normal: builtins.float
    dtype: DType
    tiny: builtins.float
    resolution: builtins.float


def finfo(type: DTypeLike | None = None) -> FloatInfo:
    """The limits of a floating-point dtype, by default float32."""
    info = ops.finfo(dtype_of(type))
    return FloatInfo(*info, info.smallest_normal, 10.0 ** -ml_dtypes.finfo(info.dtype).precision)


def get_default_dtype() -> DType:
    """Always float32."""
    return float32


def set_default_dtype(d: DTypeLike) -> None:
    """Only float32 is supported."""
    if dtype_of(d) != float32:
        raise not_built("set_default_dtype", f"{d}", "pass dtype=, or call module.to(dtype)")


def get_default_device() -> Device:
    """The device in AUTODIST_DEVICE, else the GPU if there is one, else the CPU."""
    return Device(resolve_device(None))
