"""What a tensor says of itself: its size, its device and its place on the tape."""

import math
import weakref
from functools import lru_cache
from typing import Any, SupportsIndex, overload

from autodist.backend import DEVICES
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.split import Shape
from autodist.spellings.arguments import checked_dim
from autodist.spellings.deriving import alias, attribute, method
from autodist.spellings.options import device_name
from autodist.spellings.strides import is_row_major, known_strides

__all__ = ["Size", "is_complex", "is_floating_point", "is_nonzero", "is_tensor", "numel"]


class _AnyShape(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, tuple) and all(isinstance(each, int) for each in value)


class Size(tuple[int, ...], metaclass=_AnyShape):
    """A shape that has `numel()`. `x.shape` is a plain tuple, and counts as an instance."""

    __slots__ = ()

    def numel(self) -> int:
        """The product of the lengths."""
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> "Size": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "int | Size":
        return Size(tuple(self)[index]) if isinstance(index, slice) else tuple(self)[index]


class Count(int):
    """`x.size`: the number of elements, which gives the shape or one length when called."""

    _shape: Shape

    @overload
    def __call__(self, dim: None = None) -> Size: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> Size | int:
        if dim is None:
            return Size(self._shape)
        if not self._shape:
            raise IndexError(f"size: a 0-d tensor has no dim {dim}.")
        return self._shape[checked_dim("size", dim, self._shape)]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy lets only Python's own int take the dtype of the array that it meets."""
        plain = [int(each) if isinstance(each, Count) else each for each in operands]
        return getattr(ufunc, method)(*plain, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@lru_cache(maxsize=4096)
def _count(shape: Shape) -> Count:
    count = Count(math.prod(shape))
    count._shape = shape
    return count


class Device(str):
    """The string "cpu", "cuda" or "meta", with `type`. A rank has one GPU, so it has no index."""

    __slots__ = ()

    def __new__(cls, type: str | int, index: int | None = None) -> "Device":
        name = device_name(type)
        if name not in ("cpu", "cuda", "meta"):
            raise ValueError(f'device: got {type!r}; use "cpu", "cuda" or "meta".')
        return super().__new__(cls, name)

    @property
    def type(self) -> str:
        """The same as a plain string."""
        return str(self)


_DEVICES = {name: Device(name) for name in DEVICES}


@attribute
def size(input: Tensor) -> Count:
    """The global number of elements. Called, it gives the shape, or the length of one dim."""
    return _count(input._spec.shape)


@attribute
def device(input: Tensor) -> Device:
    """One of "cpu", "cuda" and "meta"."""
    return _DEVICES[input._spec.device]


@attribute
def is_cuda(input: Tensor) -> bool:
    """Whether the tensor is on a GPU."""
    return input._spec.device == "cuda"


@attribute
def is_cpu(input: Tensor) -> bool:
    """Whether the tensor is in the host's memory."""
    return input._spec.device == "cpu"


@attribute
def is_meta(input: Tensor) -> bool:
    """Whether the tensor is on the device that holds no values."""
    return input._spec.device == "meta"


@attribute
def is_sparse(input: Tensor) -> bool:
    """Never."""
    return False


@attribute
def layout(input: Tensor) -> str:
    """Always `torch.strided`. How a tensor lies on its mesh is in `placements`."""
    return "strided"


@attribute
def itemsize(input: Tensor) -> int:
    """The bytes in one element."""
    return input.dtype.itemsize


@attribute
def nbytes(input: Tensor) -> int:
    """The bytes in the global value."""
    return numel(input) * input.dtype.itemsize


@attribute
def is_leaf(input: Tensor) -> bool:
    """Whether no taped op made this tensor."""
    return input._node is None or isinstance(input._node, Leaf)


@attribute
def grad_fn(input: Tensor) -> object | None:
    """The tape's record of the op that made this tensor, or None for a leaf."""
    return None if is_leaf(input) else input._node


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


@method
def numel(input: Tensor) -> int:
    """The global number of elements."""
    return math.prod(input._spec.shape)


@method
def dim(input: Tensor) -> int:
    """The number of dims."""
    return len(input._spec.shape)


alias("nelement", numel)
alias("ndimension", dim)


@method
def element_size(input: Tensor) -> int:
    """The bytes in one element."""
    return input.dtype.itemsize


@method
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating-point one."""
    return dtypes.is_float(input.dtype)


@method
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input.dtype.kind == "c"


@method
def is_nonzero(input: Tensor) -> bool:
    """Whether the one element is not zero. Collective."""
    return bool(input)


@method
def is_contiguous(input: Tensor, memory_format: str | None = None) -> bool:
    """Whether this is no view, or one of elements that follow each other row by row."""
    return is_row_major(input)


@method
def stride(input: Tensor, dim: int | None = None) -> Any:
    """The global strides, or that of one dim. A tensor that is no view lies row by row."""
    strides = known_strides(input)
    return strides if dim is None else strides[checked_dim("stride", dim, input.shape)]


class _Retainer:
    """The hook of `retain_grad`. It does not keep its tensor alive."""

    def __init__(self, x: Tensor) -> None:
        self.held = weakref.ref(x)

    def __call__(self, grad: Tensor) -> None:
        if (x := self.held()) is not None:
            x.grad = grad.detach().clone() if x.grad is None else x.grad + grad.detach()


def retains_grad(x: Tensor) -> bool:
    """Whether a hook already adds to the `grad` of `x`."""
    hooks = x._node.hooks.values() if x._node is not None and x._node.hooks else ()
    return any(isinstance(hook, _Retainer) and hook.held() is x for hook in hooks)


@method
def retain_grad(input: Tensor) -> None:
    """Has backward fill in `grad`, though this tensor is no leaf."""
    if (input.requires_grad and is_leaf(input)) or retains_grad(input):
        return
    input.register_hook(_Retainer(input))
