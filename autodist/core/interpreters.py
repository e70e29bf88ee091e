"""The stack of interpreters, through which a transform changes what a block of code means.

Dispatch hands each op to the innermost one. The few things that are no ops, such as a draw or a
branch, are primitives: each goes to the innermost interpreter that has a rule for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeVar

from autodist.core.context import current, setting

P = ParamSpec("P")
T = TypeVar("T")
Rule = TypeVar("Rule", bound=Callable[..., Any])


class Interpreter:
    rules: ClassVar[dict[Callable[..., Any], Callable[..., Any]]]

    def __init_subclass__(cls) -> None:
        cls.rules = {}

    @classmethod
    def handles(cls, primitive: Callable[..., Any]) -> Callable[[Rule], Rule]:
        """Makes the decorated function the rule for `primitive`. It takes the interpreter first."""

        def register(rule: Rule) -> Rule:
            cls.rules[primitive] = rule
            return rule

        return register

    def op(self, op: Any, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """What `op(*operands, **attrs)` gives. By default, what it would without this one."""
        with self.beneath():
            return op(*operands, **attrs)

    def pushed(self, **modes: Any) -> setting:
        """A block in which this interpreter is the innermost."""
        return setting(interpreters=(*current().modes.interpreters, self), **modes)

    def beneath(self) -> setting:
        """A block that only the interpreters outside this one see."""
        stack = current().modes.interpreters
        return setting(interpreters=stack[: stack.index(self)])


def primitive(function: Callable[P, T]) -> Callable[P, T]:
    """Lets interpreters give `function` another meaning."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if stack := current().modes.interpreters:
            for interpreter in reversed(stack):
                if call in interpreter.rules:
                    return interpreter.rules[call](interpreter, *args, **kwargs)
        return function(*args, **kwargs)

    return call
