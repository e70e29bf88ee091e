"""Acts on a module once the program has imported it, whether that is before or after autodist."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def when_imported(name: str, action: Action) -> None:
    """Calls `action(module)` now if module `name` is loaded, and whenever it is loaded later."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Finds one module as the other finders would, and adds the action to its loading."""

    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = _Loader(spec.loader, self._action)
                spec.loader = loader
                return spec
        return None


class _Loader:
    """Another loader, which also runs the action."""

    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._action(module)
