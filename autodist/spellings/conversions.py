"""Casts, moves between devices, copies, and the writes that have no plain form."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.ops.array.conversion import to_device
from autodist.ops.array.shape import broadcast_like
from autodist.ops.array.views import is_view, rebind, write
from autodist.ops.distributed import placing
from autodist.ops.hints import DTypeLike, Number, TensorLike
from autodist.spellings import shapes
from autodist.spellings.deriving import alias, attribute, method, named
from autodist.spellings.elementwise import imag, real
from autodist.spellings.modes import is_grad_enabled
from autodist.spellings.options import device_name
from autodist.spellings.promotion import dtype_of
from autodist.spellings.strides import is_row_major

__all__ = ["clone", "detach", "fill", "resolve_conj", "resolve_neg"]

TYPE_NAMES = {
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Short": "int16",
}
"""The dtype of `torch.FloatTensor` and of `x.float()`, and so on."""
_ALL_TYPE_NAMES = {**TYPE_NAMES, "ComplexFloat": "complex64", "ComplexDouble": "complex128"}


def _converted(x: Tensor, dtype: DTypeLike | None, device: Any = None) -> Tensor:
    target = dtype_of(dtype, x.dtype)
    if x.dtype.kind == "c" and target.kind not in "cb":
        x = ops.real(x)
    x, name = ops.astype(x, target, copy=False), device_name(device)
    return x if name is None or name == x.device else to_device(x, name)


@method
def to(
    input: Tensor,
    *where: Tensor | DTypeLike | int | None,
    device: str | int | None = None,
    dtype: DTypeLike | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: str | None = None,
) -> Tensor:
    """This tensor with another dtype or device, or both, or those of another tensor.

    It is the tensor itself if nothing changes, unless `copy` is set. The layout is kept.
    """
    flags = [each for each in where if isinstance(each, bool)]
    for each in where:
        if isinstance(each, Tensor):
            dtype, device = each.dtype, each.device
        elif isinstance(each, np.dtype | type) or (isinstance(each, str) and each in np.sctypeDict):
            dtype = each
        elif each is not None and not isinstance(each, bool):
            device = each
    result = _converted(input, dtype, device)
    return placing.clone(input) if result is input and (copy or any(flags[1:])) else result


def _caster(name: str, dtype: dtypes.DType) -> Callable[..., Tensor]:
    def function(input: Tensor, memory_format: str | None = None) -> Tensor:
        return input if input._spec.dtype == dtype else _converted(input, dtype)

    return named(function, name, f"This tensor as {dtype}; itself if it is so already.")


for _name, _dtype in {**TYPE_NAMES, "CFloat": "complex64", "CDouble": "complex128"}.items():
    method(_caster(_name.lower(), dtypes.as_dtype(_dtype)))


def _type(input: Tensor, dtype: DTypeLike | None = None, non_blocking: bool = False) -> Any:
    """This tensor as `dtype`; without one, a name such as "torch.FloatTensor"."""
    prefix = "torch.cuda." if input.device == "cuda" else "torch."
    if dtype is None:
        names = [name for name, each in _ALL_TYPE_NAMES.items() if each == input.dtype.name]
        return f"{prefix}{names[0] if names else input.dtype.name.title()}Tensor"
    if isinstance(dtype, str) and dtype.endswith("Tensor"):
        dtype = _ALL_TYPE_NAMES[dtype.rpartition(".")[2].removesuffix("Tensor")]
    return _converted(input, getattr(dtype, "_dtype", dtype))


method(named(_type, "type"))


@method
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype and device of `other`."""
    return _converted(input, other.dtype, other.device)


@method
def cpu(input: Tensor, memory_format: str | None = None) -> Tensor:
    """This tensor in the host's memory, in the same layout."""
    return _converted(input, None, "cpu")


@method
def cuda(input: Tensor, device: str | int | None = None, non_blocking: bool = False) -> Tensor:
    """This tensor on each rank's GPU, in the same layout."""
    return _converted(input, None, "cuda")


@method
def clone(input: Tensor, *, memory_format: str | None = None) -> Tensor:
    """A tensor of its own with the same value and layout. Differentiable."""
    return placing.clone(input)


def detach(input: Tensor) -> Tensor:
    """A view of the same value, cut off from the tape."""
    return input.detach()


@method
def contiguous(input: Tensor, memory_format: str | None = None) -> Tensor:
    """This tensor if `is_contiguous`, and otherwise a clone."""
    return input if is_row_major(input) else placing.clone(input)


@method
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since conjugates and negations are never put off."""
    return input


resolve_neg = alias("resolve_neg", resolve_conj)
alias("pin_memory", resolve_conj)
attribute(real)
attribute(imag)


@attribute
def mH(input: Tensor) -> Tensor:
    """The conjugate, with the last two dims swapped."""
    return shapes.adjoint(input)


@attribute
def H(input: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if input.ndim > 2:
        raise ValueError(f"H: shape {input.shape} has more than two dims; use mH.")
    return shapes.adjoint(input)


@method
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Sets `requires_grad`, and returns this tensor."""
    input.requires_grad = requires_grad
    return input


@method
def detach_(input: Tensor) -> Tensor:
    """Cuts this tensor off from the tape."""
    return requires_grad_(input, False)


def fill(input: Tensor, value: Tensor | Number) -> Tensor:
    """A tensor like `input` with `value` everywhere."""
    if isinstance(value, Tensor) and value.ndim:
        raise ValueError(f"fill: value has shape {value.shape}; give one number, or use copy_.")
    return _replaced(input, value)


def _replaced(x: Tensor, value: TensorLike) -> Tensor:
    """`value` in the place of `x`, whose gradient is then zero."""
    if isinstance(value, int | float | complex | np.generic):
        new = ops.full_like(x, value)
    else:
        new = _converted(as_tensor(value), x.dtype, x.device)
        new = new if new.shape == x.shape else broadcast_like(new, x)
    return ops.where(True, new, x) if x.requires_grad and is_grad_enabled() else new


@method
def fill_(input: Tensor, value: Tensor | Number) -> Tensor:
    """Writes `value` everywhere."""
    return write(input, lambda x: fill(x, value))


@method
def zero_(input: Tensor) -> Tensor:
    """Writes 0 everywhere."""
    return fill_(input, 0)


@method
def copy_(input: Tensor, src: TensorLike, non_blocking: bool = False) -> Tensor:
    """Writes `src`, which broadcasts. This tensor keeps its dtype, device and layout."""
    return write(input, lambda x: _replaced(x, src))


def _reshaping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def changing(input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if input.requires_grad and (input.is_leaf or not is_grad_enabled()):
            raise RuntimeError(
                f"{function.__name__}_: this tensor needs a gradient, so its shape cannot change "
                "in place; use the form without the underscore."
            )
        # A view goes on viewing its base, through a stand-in for its old self.
        result = function(input._snapshot()._views(input._view), *args, **kwargs)
        link = result._view if is_view(input) else None
        return rebind(input, result)._views(link)

    return named(changing, f"{function.__name__}_", f"`{function.__name__}`, in place.")


for _function in (shapes.squeeze, shapes.unsqueeze, shapes.transpose, shapes.swapaxes, shapes.t):
    method(_reshaping(_function))
alias("swapdims", shapes.transpose)
