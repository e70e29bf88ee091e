"""Attributes of a module that are worked out from its parameters each time that they are read.

Nothing is stored between reads, so such a weight follows the stand-ins that plans put in the
parameters' places. The module keeps its class.
"""

from typing import Any

from autodist.core.tensor import Tensor
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter


class Formula:
    """How one attribute of one module is worked out."""

    moves_on = False
    """Whether each call of the module in training changes it."""

    def value(self, module: Module, name: str) -> Tensor:
        raise NotImplementedError

    def assign(self, module: Module, name: str, value: Any) -> None:
        raise TypeError(
            f"{type(module).__name__}.{name} is worked out from other parameters; assign to those."
        )


class _Fallback:
    """Stands in the module's class. An instance that has the attribute itself never reaches it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, kind: type) -> Tensor:
        if module is None or (formula := formula_of(module, self._name)) is None:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return formula.value(module, self._name)


class _Formulas(dict[str, Formula]):
    """A module's formulas by name. Setting one prepares the class, also when a pickle is loaded."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __setitem__(self, name: str, formula: Formula) -> None:
        setattr(self._kind, name, _Fallback(name))
        super().__setitem__(name, formula)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Formulas, (self._kind,), None, None, iter(self.items())


def formula_of(module: Module, name: str) -> Formula | None:
    return vars(module).get("_computed", {}).get(name)


def stored_tensor(caller: str, module: Module, name: str, buffers: bool = False) -> Tensor:
    """The parameter that a formula is about to replace."""
    x = vars(module).get(name)
    fits = isinstance(x, Parameter) or (buffers and name in module._buffers)
    if not (fits and isinstance(x, Tensor)) or hasattr(type(module), name):
        raise ValueError(
            f"{caller}: {type(module).__name__} has no parameter {name!r} of its own, or it has "
            f"been reparametrised already; it has {list(dict(module.named_parameters('', False)))}."
        )
    return x


def compute(module: Module, name: str, formula: Formula) -> None:
    """Replaces the stored attribute by `formula`."""
    delattr(module, name)
    vars(module).setdefault("_computed", _Formulas(type(module)))[name] = formula


def store(module: Module, name: str, x: Tensor) -> None:
    """Replaces the formula by a parameter or buffer."""
    del vars(module)["_computed"][name]
    if isinstance(x, Parameter):
        setattr(module, name, x)
    else:
        module.register_buffer(name, x)
