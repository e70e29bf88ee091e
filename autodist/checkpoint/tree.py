"""Nested state as JSON, with its tensors set apart under names."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from autodist.checkpoint.optimizers import Order, as_ordered, optimizer_of, order_of
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import as_dtype
from autodist.nn import Module
from autodist.ops.array.views import undetached
from autodist.optim import Optimizer

Keys = tuple[Any, ...]
"""The way from the state to a value in it."""


class Stateful(Protocol):
    def state_dict(self) -> Mapping[Any, Any]: ...


State: TypeAlias = Mapping[Any, Any] | Stateful
"""What a checkpoint holds: a nested dict, or one object."""


def show(keys: Keys) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None))


def state_of(owner: Any) -> Any:
    """An object's state dict: a module's with its tensors themselves, and an optimizer's marked as
    its own, also if a subclass has made it."""
    if isinstance(owner, Module) and type(owner).state_dict is Module.state_dict:
        return owner.state_dict(keep_vars=True)
    state = owner.state_dict()
    if isinstance(owner, Module) and isinstance(state, Mapping):
        return {key: undetached(x) if isinstance(x, Tensor) else x for key, x in state.items()}
    return owner._own(state) if isinstance(owner, Optimizer) and isinstance(state, dict) else state


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Everything in nested dicts, lists and tuples that is not one itself, or is an empty one."""
    if isinstance(value, Mapping | list | tuple) and len(value) and not has_state(value):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(child, (*keys, key))
    else:
        yield keys, value


class Encoded:
    """`state` as the JSON value `tree`, and `tensors` by name. A tied one has its first name.

    Each optimizer is listed in the order that `wanted` has for it, and by default in its own.

    Attributes:
        orders: Each optimizer's own order.
        optimizers: Where each optimizer is, and the names of its parameters, as the index has them.
    """

    def __init__(self, state: Any, wanted: Mapping[Keys, Order] | None = None) -> None:
        self.tensors: dict[str, Tensor | np.ndarray] = {}
        self._names: dict[int, str] = {}
        self._wanted = wanted or {}
        self._params: dict[Keys, list[Tensor]] = {}
        self.orders: dict[Keys, Order] = {}
        self.tree = self._encode(state, ())
        tensors = [(name, x) for name, x in self.tensors.items() if isinstance(x, Tensor)]
        names = {id(undetached(x)): name for name, x in reversed(tensors)} | self._names
        self.optimizers = [
            {"keys": list(keys), "params": [names.get(id(each)) for each in params]}
            for keys, params in self._params.items()
        ]

    def _encode(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return {"$tensor": self._name(value, keys)}
        if isinstance(value, np.generic):
            value = value.item()
        if has_state(value):
            return self._encode(state_of(value), keys)
        if (optimizer := optimizer_of(value)) is not None:
            self.orders[keys] = order_of(optimizer)
            value, self._params[keys] = as_ordered(optimizer, value, self._wanted.get(keys))
        if isinstance(value, Mapping):
            fields = {key: self._encode(child, (*keys, key)) for key, child in value.items()}
            if all(isinstance(key, str) and not key.startswith("$") for key in fields):
                return fields
            if all(isinstance(key, str | int) for key in fields):
                return {"$dict": [list(pair) for pair in fields.items()]}
            raise TypeError(f"{show(keys)} has the keys {list(value)}; use strings or integers.")
        if isinstance(value, list | tuple):
            items = [self._encode(child, (*keys, at)) for at, child in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        for kind in (bool, int, float, str):
            if isinstance(value, kind):  # an enum, say, is saved as the plain value that it is
                return str.__str__(value) if kind is str else kind(value)
        if value is not None:
            raise TypeError(
                f"{show(keys)} is a {type(value).__name__}, and nothing is pickled; use tensors, "
                "arrays, objects with state_dict(), and JSON values."
            )
        return None

    def _name(self, value: Tensor | np.ndarray, keys: Keys) -> str:
        if id(value) not in self._names:
            try:
                as_dtype(value.dtype)
            except TypeError as error:
                raise TypeError(f"in {show(keys)}, {error}") from None
            name = ".".join(map(str, keys))
            while name in self.tensors or name == "__metadata__":
                name += "'"
            self._names[id(value)], self.tensors[name] = name, value
        return self._names[id(value)]


def decode(tree: Any, tensor: Callable[[str], Any]) -> Any:
    """The state in an `Encoded.tree`, with `tensor(name)` for each tensor."""
    match tree:
        case {"$tensor": name}:
            return tensor(name)
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, tensor))
        case {"$dict": pairs}:
            return {key: decode(child, tensor) for key, child in pairs}
        case dict():
            return {key: decode(child, tensor) for key, child in tree.items()}
        case list():
            return [decode(child, tensor) for child in tree]
    return tree
