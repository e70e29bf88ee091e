"""Attaches operators and methods to `Tensor`.

`ops` and `autograd` are written with tensors, and a tensor's operators are ops. Imports point
down only, so `core` defines the bare class and this module, above both, completes it.
"""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np

from autodist import ops
from autodist.autograd.gradients import backward
from autodist.core.dispatch import Op
from autodist.core.tensor import Tensor
from autodist.ops.array import conversion, dlpack, indexing, inspection
from autodist.ops.distributed import local, placing
from autodist.spellings.deriving import METHODS, with_shared_keywords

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
_REDUCTIONS = "all any argmax argmin max mean min prod std sum var"


def _on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def _direct(op: Callable[..., Tensor]) -> Callable[..., Any]:
    call = op.__call__ if isinstance(op, Op) else op  # a bound method is quicker to call
    return lambda x, y: call(x, y) if isinstance(y, _OPERANDS) or _on_gpu(y) else NotImplemented


def _reflected(op: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, y: op(y, x) if isinstance(y, _OPERANDS) or _on_gpu(y) else NotImplemented


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, y: placing.assign(x, op(x, y))


def _unary(op: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x: op(x)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """`np.sum(x)` calls `x.sum(out=None)`. It gets the global value, as `np.median(x)` does."""

    @wraps(function)
    def method(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            return getattr(x.numpy(), function.__name__)(*args, **kwargs)
        return function(x, *args, **kwargs)

    return method


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    """This tensor in another shape, given as a tuple or length by length."""
    return ops.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor) -> Tensor:
    """This tensor with its dims reversed."""
    return ops.permute_dims(x, range(x.ndim)[::-1])


def _rows(x: Tensor) -> Iterator[Tensor]:
    return (x[row] for row in range(len(x)))


def _namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The `autodist` module, which holds the array API's functions."""
    inspection.check_version(api_version)
    return sys.modules["autodist"]


_MEMBERS: dict[str, Any] = {
    **{name: with_shared_keywords(function) for name, function in METHODS.items()},
    **{f"__{name}__": _direct(op) for name, op in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _reflected(op) for name, op in _ARITHMETIC.items()},
    **{f"__i{name}__": _in_place(op) for name, op in _ARITHMETIC.items()},
    **{f"__{name}__": _unary(op) for name, op in _UNARY.items()},
    **{name: _reduction(getattr(ops, name)) for name in _REDUCTIONS.split()},
    **dlpack.TENSOR_METHODS,
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__iter__": _rows,
    "__array_namespace__": _namespace,
    "to_device": conversion.to_device,
    "T": property(_transpose),
    "mT": property(ops.matrix_transpose),
    "astype": ops.astype,
    "reshape": _reshape,
    "backward": backward,
    "clone": placing.clone,
    "detach": placing.detach,
    "to_local": local.to_local,
    "_local_value": local.local_value,
}
for _name, _member in _MEMBERS.items():
    setattr(Tensor, _name, _member)
