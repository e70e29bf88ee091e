"""Lets a module compute with stand-ins for its parameters and buffers."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from autodist.core.context import current
from autodist.core.journal import about_to_use
from autodist.core.tensor import Tensor
from autodist.nn import Module, Parameter

Slot: TypeAlias = tuple[Module, str]
"""A module, and the name of a tensor among its attributes."""


def slots_of(modules: Iterable[Module], *, buffers: bool = False) -> list[Slot]:
    return [
        (module, name)
        for module in modules
        for name, x in vars(module).items()
        if isinstance(x, Parameter) or (buffers and name in module._buffers and x is not None)
    ]


class StandingIn:
    """Puts `tensors` in the slots for a block. A class, since a generator is slower to enter."""

    __slots__ = ("_marks", "_originals", "_slots", "_tensors")

    def __init__(self, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> None:
        self._slots, self._tensors = slots, tensors

    def __enter__(self) -> None:
        for module, _ in self._slots if current().modes.on_use else ():
            about_to_use(module)
        self._originals = [module.__dict__[name] for module, name in self._slots]
        self._marks = [x._fingerprint for x in self._tensors]
        for (module, name), x in zip(self._slots, self._tensors):
            module.__dict__[name] = x

    def __exit__(self, *_: object) -> None:
        for (module, name), x in zip(self._slots, self._originals):
            module.__dict__[name] = x

    def changed(self) -> str | None:
        """The name of a stand-in that the block has changed or replaced, which would be lost."""
        for (module, name), mark in zip(self._slots, self._marks):
            if getattr(module.__dict__.get(name), "_fingerprint", None) != mark:
                return f"{type(module).__name__}.{name}"
        return None
