"""The operators and methods whose meaning on our tensors is not quite PyTorch's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.methods import MEMBERS
from autodist.ops.array.views import write
from autodist.spellings.promotion import promoted

OPERANDS = (Tensor, int, float, complex, np.ndarray, np.generic)
_BINARY = ("add", "sub", "mul", "truediv", "mod", "pow", "matmul", "and", "or", "xor")
_ARITHMETIC = {name: MEMBERS[f"__{name}__"] for name in (*_BINARY, "lshift", "rshift")}
_ARITHMETIC["floordiv"] = MEMBERS["floor_divide"]
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_INDEX_ARRAYS = (Tensor, list, tuple, range, np.ndarray)


def written(x: Tensor, value: Tensor) -> Tensor:
    """`x`, after `value` has been written into it and into what it views."""
    return x if value is x else write(x, lambda _: value)


def _weak(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In PyTorch a 0-d tensor does not widen the result."""

    def call(x: Tensor, y: Any) -> Tensor:
        if isinstance(y, Tensor) and y._spec.dtype is not x._spec.dtype:
            x, y = promoted(x, y)
        return operator(x, y)

    return call


def _forms(name: str, ours: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    direct = _weak(ours)
    return {
        f"__{name}__": direct,
        f"__r{name}__": MEMBERS[f"__r{name}__"],
        f"__i{name}__": lambda x, y: write(x, lambda x: direct(x, y)),
    }


def _entry(part: Any) -> Any:
    """One part of an index, with a uint8 tensor as the mask that it is in PyTorch."""
    if isinstance(part, Tensor) and part.dtype == np.uint8:
        return ops.astype(part, bool)
    return part


def _is_integer(part: Any) -> bool:
    if isinstance(part, Tensor | np.ndarray | np.generic):
        return not part.ndim and part.dtype.kind in "iu"
    return type(part) is int


def _width(part: Any) -> int:
    """How many dims a part of an index consumes."""
    if part is None or type(part) is slice:
        return int(part is not None)
    array = part if isinstance(part, Tensor) else np.asarray(part)
    return array.ndim if array.dtype == bool else 1


def _integers_first(key: Any) -> tuple[Any, Any]:
    """A key with the integers, or None, and a key for what that selects.

    NumPy counts an integer among the index tensors. PyTorch applies it before them, and takes a
    0-d tensor for one too.
    """
    parts = key if type(key) is tuple else (key,)
    if not any(isinstance(part, _INDEX_ARRAYS) for part in parts):
        return None, key
    parts = tuple(map(_entry, parts))
    rest = tuple(part for part in parts if not _is_integer(part))
    if len(rest) == len(parts) or not any(isinstance(part, _INDEX_ARRAYS) for part in rest):
        return None, parts
    first: list[Any] = []
    for part in parts:
        first += [part] if part is ... or _is_integer(part) else [slice(None)] * _width(part)
    return tuple(first), rest


def _getitem(x: Tensor, key: Any) -> Tensor:
    first, rest = _integers_first(key)
    return x[rest] if first is None else x[first][rest]


def _setitem(x: Tensor, key: Any, value: Any) -> None:
    first, rest = _integers_first(key)
    selected = x if first is None else x[first]
    selected[rest] = value
    if first is not None and any(isinstance(part, Tensor) for part in first):
        x[first] = selected  # a tensor selects a copy, and no view


def _to(x: Tensor, *where: Any, **options: Any) -> Tensor:
    """Only the dtype counts: a plan says where a tensor lies."""
    if not options and len(where) == 1 and where[0] is x._spec.dtype:
        return x
    kept = [each.dtype if isinstance(each, Tensor) else each for each in where]
    return x.to(*(each for each in kept if isinstance(each, np.dtype | type | bool)), **options)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{form: f for name, ours in _ARITHMETIC.items() for form, f in _forms(name, ours).items()},
    **{name: _weak(MEMBERS[name]) for name in _COMPARISONS},
}
METHODS: dict[str, Callable[..., Any]] = {
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "_is_all_true": ops.all,
    "_is_any_true": ops.any,
    "to": _to,
    "type_as": lambda x, other: x.to(other.dtype),
    **dict.fromkeys(("cpu", "cuda"), lambda x, *_, **__: x),
}
