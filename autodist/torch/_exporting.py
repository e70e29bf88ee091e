"""The two ways in which a module of `autodist.torch` gets its names."""

import sys
from types import FunctionType, ModuleType
from typing import Any

from autodist.spellings.deriving import with_shared_keywords


def share_keywords(namespace: dict[str, Any]) -> None:
    """Has a module's spellings take `out`, `axis` and `keepdims`, as PyTorch's functions do."""
    for name, value in namespace.items():
        if isinstance(value, FunctionType) and value.__module__.startswith("autodist.spellings."):
            namespace[name] = with_shared_keywords(value, out=True)


def stand_for(name: str, module: ModuleType) -> None:
    """Makes the module called `name` be `module` itself, and likewise its submodules."""
    for known, each in list(sys.modules.items()):
        if f"{known}.".startswith(f"{module.__name__}."):
            sys.modules[name + known.removeprefix(module.__name__)] = each
