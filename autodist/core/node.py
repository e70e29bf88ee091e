"""The tape's nodes. Edges point from a result to its operands only, so there are no cycles."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from autodist.core.twins import shared
from autodist.layout.spec import Spec


@shared
class Node:
    """Stands for one tensor that needs a gradient.

    Attributes:
        order: When it was made. Backward visits nodes in reverse order.
        spec: The tensor's spec.
        parents: A node per operand, or None where the operand needs no gradient.
        hooks: Functions to call with the tensor's gradient.
        site: The user's line that made it. Set only inside `detect_anomaly`.
    """

    __slots__ = ("hooks", "order", "parents", "site", "spec")
    order: int
    site: str
    spec: Spec
    parents: Sequence["Node | None"]
    hooks: dict[object, Callable[[Any], Any]] | None

    name = "leaf"
    linear = False
    """Whether `backward` is linear in a way that lets a Partial gradient through."""
    forwards = False
    """Whether `backward` hands the gradient on unchanged, in whatever layout it has."""
    freed = False

    def backward(self, grad: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        """The gradient for each wanted parent. It may still be broadcast, or in a wider dtype."""
        raise NotImplementedError

    def free(self) -> None:
        """Drops what was saved for `backward`."""

    def refuse_freed(self) -> NoReturn:
        raise RuntimeError(
            f"backward reached {self.name}, whose saved values an earlier backward has freed. "
            "Run the forward pass again, or pass retain_graph=True to the first backward."
        )


_serials = itertools.count()


@shared
class Leaf(Node):
    """All that a tensor has for being trained. The tensor keeps it for life, frozen or moved, and
    it knows nothing of the tensor, so backward does the same whether or not that is still alive.

    Attributes:
        grad: The accumulated gradient.
        grad_spec: How that lies once it is reduced.
        spread: From a spec to one that is cut further, if the gradient is to be.
        label, mark: The hash of its name, and its value's fingerprint. They tell the guard which
            parameter a gradient belongs to.
        serial: When it was made.
        replacements: How often the tensor's `data` has been assigned.
        mirrors: Weak references to the tensors that its `data` has given, which follow its value.
    """

    __slots__ = (
        "frozen",
        "grad",
        "grad_spec",
        "label",
        "mark",
        "mirrors",
        "replacements",
        "serial",
        "spread",
    )

    def __init__(self, spec: Spec, mark: int) -> None:
        self.order, self.parents, self.hooks = -1, (), None
        self.label, self.mark, self.serial, self.frozen = 0, mark, next(_serials), False
        self.grad: Any = None
        self.replacements = 0
        self.mirrors: Sequence[Any] = ()
        self.spread: Callable[[Spec], Spec] | None = None
        self.lay_out(spec)

    def lay_out(self, spec: Spec, spread: Callable[[Spec], Spec] | None = None) -> None:
        self.spec, self.spread = spec, spread or self.spread
        self.grad_spec = self.spread(spec.reduced) if self.spread else spec.reduced


class Joint(Node):
    """A step with several differentiable outputs. Its `backward` takes a gradient, or None, for
    each, which the `Outlet` nodes collect."""

    __slots__ = ("specs",)
    specs: Sequence[Spec]


class Outlet(Node):
    """Output number `index` of a `Joint`."""

    __slots__ = ("index",)

    def __init__(self, order: int, joint: Joint, index: int) -> None:
        self.order, self.spec, self.parents, self.hooks = order, joint.specs[index], (joint,), None
        self.index = index


class HookHandle:
    """What registering a hook returns. `remove()` unregisters it."""

    def __init__(self, hooks: dict[object, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, object()
        hooks[self._key] = hook

    def remove(self) -> None:
        """Stops the hook from being called."""
        self._hooks.pop(self._key, None)
