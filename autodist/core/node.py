"""The tape's nodes. Edges point from a result to its operands only, so there are no cycles."""

import weakref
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


@shared
class Leaf(Node):
    """A tensor whose gradient accumulates in its `grad`, lying as `grad_spec`.

    `label` tells the guard which parameter this is, where two might have equal values.
    """

    __slots__ = ("grad_spec", "label", "tensor")

    def __init__(self, tensor: Any, spec: Spec) -> None:
        self.order, self.spec, self.parents, self.hooks = -1, spec, (), None
        self.grad_spec, self.label = spec.reduced, 0
        self.tensor = weakref.ref(tensor)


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
