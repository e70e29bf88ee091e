"""Rewrites autodist/core/methods.pyi, from which editors and mypy learn Tensor's methods.

The methods are derived from functions at import, where no static tool can see them. Run this
after adding or changing one.
"""

import inspect
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import autodist as ad
from autodist import methods
from autodist.layout.dtypes import DType
from autodist.ops import hints

STUB = Path(ad.__file__).parent / "core" / "methods.pyi"
HEAD = '''"""Tensor's methods, for static tools. scripts/tensor_stub.py writes this file."""

# ruff: noqa: E501, I001
# fmt: off
{imports}

class Methods:
'''
_UNIONS = (typing.Union, types.UnionType)
_ALIASES = ("TensorLike", "DTypeLike", "ShapeLike", "Number", "Axes")
_SIMPLE = r"None|True|False|-?[\d.]+(e-\d+)?|'\w*'"
"""The defaults that a stub can show."""


class Writer:
    """Spells annotations, and collects the imports that they need."""

    def __init__(self) -> None:
        self.imports = {"import builtins"}

    def imported(self, module: str, name: str) -> str:
        self.imports.add(f"from {module} import {name}")
        return name

    def union(self, members: list[Any]) -> str:
        names = []
        for alias in _ALIASES:
            parts = typing.get_args(getattr(hints, alias))
            if all(part in members for part in parts):
                names.append(self.imported(hints.__name__, alias))
                members = [each for each in members if each not in parts]
        return " | ".join(names + [self.spelt(each) for each in members])

    def spelt(self, hint: Any) -> str:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if hint is None or hint is type(None):
            return "None"
        if hint is Ellipsis:
            return "..."
        if isinstance(hint, list):
            return f"[{', '.join(map(self.spelt, hint))}]"
        if origin in _UNIONS:
            return self.union(list(arguments))
        if origin is typing.Literal:
            return f"{self.imported('typing', 'Literal')}[{', '.join(map(repr, arguments))}]"
        if origin is typing.get_origin(DType):
            return self.imported("autodist.layout.dtypes", "DType")
        if origin is not None:
            return f"{self.spelt(origin)}[{', '.join(map(self.spelt, arguments))}]"
        if hint is types.ModuleType:
            return self.imported("types", "ModuleType")
        if hint.__module__ == "builtins":  # methods named `int` and `float` hide the types
            hidden = hint.__name__ in methods.MEMBERS
            return f"builtins.{hint.__name__}" if hidden else hint.__name__
        return self.imported(hint.__module__, hint.__name__)

    def parameters(self, function: Any) -> str:
        """The parameter list and the result's type, with `self` first."""
        signature, found = inspect.signature(function), typing.get_type_hints(function)
        first, *others = signature.parameters.values()
        listed = [first.replace(name="self", annotation=first.empty)]
        for each in others:
            default = each.default
            if default is not each.empty and not re.fullmatch(_SIMPLE, repr(default)):
                default = Text("...")
            annotation = Text(self.spelt(found.get(each.name, each.annotation)))
            listed.append(each.replace(annotation=annotation, default=default))
        return str(inspect.Signature(listed, return_annotation=Text(self.spelt(found["return"]))))

    def member(self, name: str, member: Any) -> Iterator[str]:
        function = member.fget if isinstance(member, property) else member
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        body = f'\n        """{summary}"""' if summary and name[0] != "_" else " ..."
        forms = overloads(function)
        for form in forms or [function]:
            if forms:
                yield f"    @{self.imported('typing', 'overload')}"
            if isinstance(member, property):
                yield "    @property"
            # Comparing tensors gives a tensor, where comparing objects gives a bool.
            note = "  # type: ignore[override]" if name in ("__eq__", "__ne__") else ""
            yield f"    def {name}{self.parameters(form)}:{body}{note}"


class Text(str):
    """Source text, which a signature prints as it is."""

    def __repr__(self) -> str:
        return str(self)


def overloads(function: Any) -> list[Any]:
    """They are filed under the name that the function was defined with."""
    written = inspect.unwrap(function)
    key = types.SimpleNamespace(
        __module__=written.__module__, __qualname__=written.__code__.co_qualname
    )
    return list(typing.get_overloads(key))


def stub() -> str:
    writer = Writer()
    lines = [line for each in sorted(methods.MEMBERS.items()) for line in writer.member(*each)]
    imports = sorted(writer.imports, key=lambda line: (line.startswith("from"), line))
    return HEAD.format(imports="\n".join(imports)) + "\n".join(lines) + "\n"


if __name__ == "__main__":
    STUB.write_text(stub())
