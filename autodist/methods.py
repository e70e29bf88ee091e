"""Attaches operators and methods to `Tensor`.

`ops` and `autograd` are written with tensors, and a tensor's operators are ops. Imports point
down only, so `core` defines the bare class and this module, above both, completes it.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np

from autodist import ops
from autodist.core.dispatch import Op
from autodist.core.tensor import Tensor
from autodist.ops.array import conversion, dlpack, indexing, revisions, views
from autodist.ops.distributed import local
from autodist.ops.hints import ShapeLike, TensorLike
from autodist.spellings.deriving import ATTRIBUTES, METHODS, with_shared_keywords
from autodist.spellings.strides import reshaped
from autodist.spellings.two_meanings import REDUCTIONS

_OPERANDS = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "truediv": ops.divide,
    "floordiv": ops.floor_divide,
    "mod": ops.remainder,
    "pow": ops.pow,
    "matmul": ops.matmul,
    "and": ops.bitwise_and,
    "or": ops.bitwise_or,
    "xor": ops.bitwise_xor,
    "lshift": ops.bitwise_left_shift,
    "rshift": ops.bitwise_right_shift,
}
_COMPARISONS = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
_UNARY: dict[str, Callable[..., Tensor]] = {
    "neg": ops.negative,
    "pos": ops.positive,
    "abs": ops.abs,
    "invert": ops.bitwise_invert,
}
_DELEGATING = {np.imag, np.moveaxis, np.nonzero, np.real, np.rollaxis, np.squeeze, np.swapaxes}
_DELEGATING |= {getattr(np, name) for name in (*REDUCTIONS, "amax", "amin")}
"""NumPy's functions that would call the method of a like name, whose meaning is not NumPy's."""
_NO_ARRAY = np.empty(0)
_NOT_IMPLEMENTED: Any = NotImplemented


def _on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def _direct(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    call = op.__call__ if isinstance(op, Op) else op  # a bound method is quicker to call

    def operator(x: Tensor, y: TensorLike, /) -> Tensor:
        return call(x, y) if isinstance(y, _OPERANDS) or _on_gpu(y) else _NOT_IMPLEMENTED

    return operator


def _reflected(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, y: TensorLike, /) -> Tensor:
        return op(y, x) if isinstance(y, _OPERANDS) or _on_gpu(y) else _NOT_IMPLEMENTED

    return operator


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, y: TensorLike, /) -> Tensor:
        return (
            views.assign(x, op(x, y)) if x._view is None else views.augment(x, lambda x: op(x, y))
        )

    return operator


def _unary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, /) -> Tensor:
        return op(x)

    return operator


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Code that is written for NumPy calls `x.sum(out=None)`. It gets the global value."""

    @wraps(function)
    def method(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            return getattr(np.asarray(x), function.__name__)(*args, **kwargs)
        return function(x, *args, **kwargs)

    return method


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Tensor) else value


def _numpy_function(x: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions work on the global value."""
    if function in _DELEGATING:
        # `x` may be any argument, such as a mask. A tensor as `out` stays, for NumPy to refuse.
        args = (*map(_on_host, args[:1]), *args[1:])
        kwargs = {name: each if name == "out" else _on_host(each) for name, each in kwargs.items()}
    return _NO_ARRAY.__array_function__(function, (np.ndarray,), args, kwargs)


def _reshape(x: Tensor, *lengths: ShapeLike, shape: ShapeLike | None = None) -> Tensor:
    """This tensor in another shape, given as a tuple or length by length. One may be -1."""
    given: Any = lengths[0] if len(lengths) == 1 else lengths
    return reshaped(x, given if shape is None else shape)


def _transpose(x: Tensor) -> Tensor:
    """This tensor with its dims reversed."""
    return ops.permute_dims(x, range(x.ndim)[::-1])


def _rows(x: Tensor) -> Iterator[Tensor]:
    return (x[row] for row in range(len(x)))


def _contains(x: Tensor, element: TensorLike) -> bool:
    return bool(ops.any(x == element))


def _namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The `autodist` module, which holds the array API's functions."""
    return revisions.namespace(api_version)


MEMBERS: dict[str, Any] = {
    **{name: with_shared_keywords(function) for name, function in METHODS.items()},
    **{f"__{name}__": _direct(op) for name, op in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _reflected(op) for name, op in _ARITHMETIC.items()},
    **{f"__i{name}__": _in_place(op) for name, op in _ARITHMETIC.items()},
    **{f"__{name}__": _unary(op) for name, op in _UNARY.items()},
    **{name: _reduction(function) for name, function in REDUCTIONS.items()},
    **{name: property(function) for name, function in ATTRIBUTES.items()},
    **dlpack.TENSOR_METHODS,
    "__rdiv__": _reflected(ops.divide),
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__contains__": _contains,
    "__iter__": _rows,
    "__array_namespace__": _namespace,
    "to_device": conversion.to_device,
    "T": property(_transpose),
    "mT": property(ops.matrix_transpose),
    "astype": ops.astype,
    "reshape": _reshape,
    "__array_function__": _numpy_function,
    "detach": views.detach,
    "data": property(views.data_of, views.replace_data),
    "to_local": local.to_local,
    "_local_value": local.local_value,
}
for _name, _member in MEMBERS.items():
    setattr(Tensor, _name, _member)
