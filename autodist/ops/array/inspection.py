"""The array API's constants, and its questions about dtypes and devices."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from autodist.backend import current_accelerator, resolve_device
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.ops.hints import DTypeLike, ShapeLike, TensorLike
from autodist.ops.rules import checked_shape, exact_int, real_dtype
from autodist.plan.signature import broadcast_shape

__array_api_version__ = "2024.12"
e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
newaxis = None

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return dtypes.as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray) else value)


def _letter(dtype: DType) -> str:
    return "f" if dtypes.is_float(dtype) else dtype.kind  # NumPy does not know bfloat16's kind


def finfo(type: DTypeLike | Tensor | np.ndarray, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of a tensor's. A complex one has its parts'."""
    if not dtypes.is_inexact(dtype := real_dtype(_dtype_of(type))):
        raise TypeError(f"finfo: {dtype} is not a floating-point dtype; use iinfo for integers.")
    info = ml_dtypes.finfo(dtype)
    return FloatInfo(
        info.bits,
        float(info.eps),
        float(info.max),
        float(info.min),
        float(info.smallest_normal),
        dtype,
    )


def iinfo(type: DTypeLike | Tensor | np.ndarray, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    if not dtypes.is_integer(dtype := _dtype_of(type)):
        raise TypeError(f"iinfo: {dtype} is not an integer dtype; use finfo for floats.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is a given dtype or of a kind, such as "integral", or any in a tuple."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtype == dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: kind is {kind!r}; use a dtype or one of {list(_KINDS)}.")
    return _letter(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: DTypeLike | TensorLike) -> DType:
    """The dtype in which these tensors, dtypes and Python numbers would be added."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: give at least one tensor or dtype.")
    given = map(exact_int, arrays_and_dtypes)
    return dtypes.promote(
        type(each) if type(each) in dtypes.PYTHON_DEFAULTS else _dtype_of(each) for each in given
    )


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    """The shape that tensors of these shapes broadcast to."""
    name = "broadcast_shapes"
    return broadcast_shape(name, *(checked_shape(name, shape) for shape in shapes))


def can_cast(from_: DTypeLike | Tensor | np.ndarray, to: DTypeLike, /) -> bool:
    """Whether promotion within one family (bool, integer, floating) can turn `from_` into `to`."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    letters = {_letter(source), _letter(target)}
    if not any(letters <= set(family) for family in ("b", "iu", "fc")):
        return False
    try:
        return dtypes.promote([source, target]) == target
    except TypeError:
        return False


class __array_namespace_info__:
    """What this namespace supports, as the array API's inspection asks it."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return resolve_device(None)

    def devices(self) -> list[str]:
        """The devices that hold values; "meta" holds none."""
        return ["cpu", *filter(None, [current_accelerator()])]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        resolve_device(device)
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name. As it asks, float16 and bfloat16 are left out."""
        resolve_device(device)
        standard = [each for each in dtypes.SUPPORTED if dtypes.accumulator(each) == each]
        return {each.name: each for each in standard if kind is None or isdtype(each, kind)}
