"""What the transforms share. Each is a level, whose tensors wrap those of the levels outside it.

A wrapper is an ordinary tensor with a `Wrapped` in place of its buffer, so views, writes in place
and the tape treat it as any other. Only its level, as an interpreter, can compute with it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from autodist.core.context import IN_A_VJP, current, setting
from autodist.core.interpreters import Interpreter
from autodist.core.node import Node
from autodist.core.tensor import Placeholder, Tensor
from autodist.core.trees import mapped
from autodist.layout.spec import Spec
from autodist.transforms.capture.static import call_static

T = TypeVar("T")


class Wrapped(Placeholder):
    """`inner` is the tensor as the outer levels know it. In forward mode it has a `tangent`."""

    __slots__ = ("inner", "level", "tangent")

    def __init__(self, level: "Level", inner: Tensor, tangent: Any = None) -> None:
        self.level, self.inner, self.tangent = level, inner, tangent

    def stands_for(self) -> Tensor | None:
        return self.inner if self.level.is_readable else None

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self.level.why_unreadable())

    __array__ = __array_ufunc__ = __getitem__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


class _Carried(Node):
    """The node of a wrapper that has a derivative at another level, or a tangent. Code that asks
    `requires_grad` then takes the path that can be differentiated."""

    __slots__ = ()
    name = "a transform"
    order = -1

    @property
    def hooks(self) -> None:
        return None

    @hooks.setter
    def hooks(self, _: Any) -> NoReturn:
        raise RuntimeError(
            "register_hook: this tensor's gradient is taken outside the transform that it is in; "
            "put the hook on the transform's argument or result, or use a Function."
        )

    def backward(self, grad: Any, wanted: Sequence[bool]) -> NoReturn:
        raise AssertionError

    @property
    def parents(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "backward() and grad() cannot go through vmap or jvp from inside; use func.grad or "
            "func.vjp there."
        )


CARRIED = _Carried()


class Level(Interpreter):
    name = ""
    is_readable = True
    """Whether the value of a wrapper is that of the tensor in it."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A program has no place for wrappers, so a captured function runs as it is written.
        cls.handles(call_static)(
            lambda _, static, args, kwargs: static.__wrapped__(*args, **kwargs)
        )

    def why_unreadable(self) -> str:
        return (
            f"a tensor from inside func.{self.name} is used outside it; return it from the "
            "function instead, with has_aux=True if it is not to be differentiated."
        )

    def owns(self, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and x._is_made
            and type(data := x._data) is Wrapped
            and data.level is self
        )

    def wrap(self, inner: Tensor, spec: Spec | None = None, tangent: Any = None) -> Tensor:
        node = None if inner._node is None and tangent is None else CARRIED
        mark = hash((inner._fingerprint, 1))
        return Tensor(Wrapped(self, inner, tangent), spec or inner._spec, mark, node)

    def unwrap(self, x: Any) -> Any:
        """Anything that is not one of this level's wrappers stays as it is."""
        if not self.owns(x):
            return x
        inner = x._data.inner
        # Without an op, a wrapper can be taken off the tape, or be given another fingerprint.
        node = None if x._node is None else inner._node
        if x._fingerprint != hash((inner._fingerprint, 1)):
            return Tensor(inner._data, inner._spec, x._fingerprint, node)
        return inner if node is inner._node else inner._snapshot()._join(None)

    def run(self, function: Callable[..., T], inputs: Sequence[Tensor], **modes: Any) -> T:
        """Calls the user's code. A tensor from outside that it writes, such as a module's buffer,
        is no wrapper afterwards, even if it raises."""
        written: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

        def note(x: Tensor) -> None:
            known = written.get(id(x))
            if (known is None or known[0]() is not x) and self.is_from_outside(x):
                written[id(x)] = weakref.ref(x), x._snapshot()

        try:
            with self.pushed(on_write=(*current().modes.on_write, note), **modes):
                return mapped(lambda y: y._snapshot(), function(*inputs))
        finally:
            for reference, old in written.values():
                if (x := reference()) is not None and self.owns(x):
                    value = self.left_in(x, old)
                    x._become(value)
                    x._join(value._node)

    def is_from_outside(self, x: Tensor) -> bool:
        return not self.owns(x)

    def left_in(self, x: Tensor, old: Tensor) -> Tensor:
        """What a tensor from outside, which was `old` and is now a wrapper, holds afterwards."""
        return self.unwrap(x)

    def released(self, x: Any) -> Any:
        """A result for the user, who may write into it while the tape holds the original."""
        return self.unwrap(x)._snapshot() if isinstance(x, Tensor) else x


def each_output(op: Any, result: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return convert(result) if op.outputs == "out" else tuple(map(convert, result))


def outputs_of(op: Any, result: Any) -> Sequence[Tensor]:
    return [result] if op.outputs == "out" else result


def as_differentiation() -> setting:
    """The modes in which a VJP is written to run."""
    return setting(**IN_A_VJP)
