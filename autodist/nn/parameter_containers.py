"""Modules that hold parameters in a list or by name."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from autodist.core.tensor import Tensor
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter


def _trainable(value: Any) -> Any:
    bare = isinstance(value, Tensor) and not isinstance(value, Parameter)
    return Parameter(value) if bare else value


class ParameterList(Module):
    """A list of parameters, named "0", "1" and so on. A tensor that is added becomes one."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self._size = 0
        self.extend(() if values is None else values)

    def append(self, value: Any) -> Self:
        """Adds a parameter at the end."""
        self._size += 1
        self[-1] = value
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        """Adds parameters at the end."""
        if isinstance(values, Tensor):
            raise TypeError("ParameterList: got one tensor; put it in a list, or use append.")
        for value in list(values):
            self.append(value)
        return self

    __iadd__ = extend

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self._size))

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, str(range(self._size)[index]))
        part = ParameterList()
        # A plan's stand-in for a parameter must not become a new leaf.
        for position, value in enumerate(list(self)[index]):
            setattr(part, str(position), value)
            part._size += 1
        return part

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, str(range(self._size)[index]), _trainable(value))

    def extra_repr(self) -> str:
        return ", ".join(str(getattr(each, "shape", each)) for each in self)


class ParameterDict(Module):
    """Parameters by name. As in PyTorch, the keys of a plain dict are added in sorted order."""

    def __init__(self, parameters: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        self._keys: list[str] = []
        self.update(parameters or {})

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._keys:
            if "." in key or hasattr(self, key):
                raise KeyError(
                    f"ParameterDict: {key!r} has a dot, or is an attribute; use another name."
                )
            self._keys.append(key)
        setattr(self, key, _trainable(value))

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """The names."""
        return list(self._keys)

    def values(self) -> list[Any]:
        """The parameters."""
        return [self[key] for key in self._keys]

    def items(self) -> list[tuple[str, Any]]:
        """The names with their parameters."""
        return [(key, self[key]) for key in self._keys]

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter of that name, or else `default`."""
        return self[key] if key in self._keys else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The parameter of that name, which is `default` if there was none."""
        if key not in self._keys:
            self[key] = default
        return self[key]

    def update(self, parameters: Mapping[str, Any] | Iterable[Any]) -> None:
        """Adds or replaces parameters."""
        given = dict(parameters)
        unordered = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        for key in sorted(given) if unordered else given:
            self[key] = given[key]

    def pop(self, key: str) -> Any:
        """Removes and returns a parameter."""
        value = self[key]
        self._keys.remove(key)
        delattr(self, key)
        return value

    def clear(self) -> None:
        """Removes all the parameters."""
        for key in self.keys():
            self.pop(key)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}: {getattr(each, 'shape', each)}" for key, each in self.items())
