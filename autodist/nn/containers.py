"""Modules that hold other modules."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from autodist.nn.module import Module

_USABLE_AS_KEYS = {"update", "pop", "clear", "to", "float", "double", "half", "cpu", "cuda"}
"""Methods whose names a ModuleDict takes as keys all the same. Such a key hides the method."""


def _checked(module: Any) -> Any:
    if not (module is None or isinstance(module, Module)):
        raise TypeError(f"expected a Module, but got {module!r}; wrap a function in one.")
    return module


class ModuleList(Module):
    """A list of modules, named "0", "1" and so on. It may hold None."""

    def __init__(self, modules: Iterable[Module | None] | None = ()) -> None:
        self.extend(() if modules is None else modules)

    def append(self, module: Module | None) -> Self:
        """Adds a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module | None]) -> Self:
        """Adds modules at the end."""
        index = len(self)
        for module in modules:
            while str(index) in vars(self):
                index += 1
            setattr(self, str(index), _checked(module))
        return self

    def insert(self, index: int, module: Module | None) -> Self:
        """Puts a module before position `index`, and numbers them all again."""
        modules = list(self)
        modules.insert(index, _checked(module))
        return self._refill(modules)

    def pop(self, key: int | slice = -1) -> Any:
        """Removes and returns what is at `key`."""
        picked = self[key]
        del self[key]
        return picked

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        picked = list(self)[index]
        return ModuleList(picked) if isinstance(index, slice) else picked

    def __setitem__(self, index: int, module: Module | None) -> None:
        setattr(self, list(self._entries())[index], _checked(module))

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._refill(modules)

    def __add__(self, other: Iterable[Module]) -> "ModuleList":
        return self[:].extend(other)

    def __iadd__(self, other: Iterable[Module]) -> Self:
        return self.extend(list(other))

    def _entries(self) -> dict[str, Any]:
        return {
            name: each
            for name, each in vars(self).items()
            if isinstance(each, Module) or (each is None and name.isdigit())
        }

    def _refill(self, modules: Iterable[Module | None]) -> Self:
        for name in self._entries():
            delattr(self, name)
        return self.extend(modules)


class Sequential(ModuleList):
    """Calls its modules in order, each on the output of the one before. One dict names them."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            super().__init__(map(_checked, modules))

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        picked = dict(list(self._entries().items())[index])
        return Sequential(*picked.values()) if all(map(str.isdigit, picked)) else Sequential(picked)

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """Modules by name, in the order in which they were added."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self.update(modules or {})

    def __getitem__(self, name: str) -> Any:
        return dict(self.named_children())[name]

    def __setitem__(self, name: str, module: Module) -> None:
        taken = hasattr(self, name) and name not in self and name not in _USABLE_AS_KEYS
        if "." in name or taken:
            raise KeyError(f"ModuleDict: {name!r} has a dot, or is an attribute; use another name.")
        if module is None:
            raise TypeError(f"ModuleDict: {name!r} is None; leave it out, or give nn.Identity().")
        setattr(self, name, _checked(module))

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and isinstance(vars(self).get(name), Module)

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> KeysView[str]:
        """The names."""
        return dict(self.named_children()).keys()

    def values(self) -> ValuesView[Module]:
        """The modules."""
        return dict(self.named_children()).values()

    def items(self) -> ItemsView[str, Module]:
        """The names with their modules."""
        return dict(self.named_children()).items()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Adds or replaces modules."""
        for name, module in dict(modules).items():
            self[name] = module

    def pop(self, key: str) -> Any:
        """Removes and returns a module."""
        module = self[key]
        del self[key]
        return module

    def clear(self) -> None:
        """Removes all the modules."""
        for name in self.keys():
            del self[name]
