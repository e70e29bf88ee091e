"""Activation checkpointing.

The function is taped as usual, so its nodes are the outer backward's own and its parameters'
gradients share that backward's buckets. Only the saved buffers go: each is replaced by a slot,
which running the function again fills.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from autodist.core.context import current, setting
from autodist.core.node import Node, Outlet
from autodist.core.resolve import Step
from autodist.core.tape import TensorWrapper
from autodist.core.tensor import Tensor

T = TypeVar("T")
Scope: TypeAlias = Callable[[], AbstractContextManager[None]]
_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("scopes", default=())


class ReplayedIn:
    """A `recompute` that is called in this block runs its function again inside `scope()`."""

    __slots__ = ("_scope", "_token")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = _scopes.set((*_scopes.get(), self._scope))

    def __exit__(self, *_: object) -> None:
        _scopes.reset(self._token)


@contextmanager
def within(scope: Scope) -> Iterator[None]:
    """Enters `scope()` now, and again for each `recompute` in the block."""
    with scope(), ReplayedIn(scope):
        yield


class _Saves:
    """An op observer that hands every buffer that the tape saves to `take`."""

    def __init__(self, take: Callable[[TensorWrapper], None], replays: bool) -> None:
        self.take, self.replays = take, replays

    def __call__(self, step: Step, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if step.recipe is not None:
            node: Any = outputs[0]._node
            step_node: Any = node.parents[0] if type(node) is Outlet else node
            for saved in step_node.saved:
                if type(saved) is TensorWrapper and saved._rebuild is None:
                    self.take(saved)

    def alone(self) -> list[Callable[..., None]]:
        """The observers for a block whose saves are this one's, and no outer `recompute`'s."""
        return [self, *(each for each in current().op_observers if type(each) is not _Saves)]


def saved(x: Tensor) -> TensorWrapper:
    """Saves `x` for backward. Inside `recompute` it is dropped as an op's saves are."""
    wrapper = TensorWrapper(x)
    for observer in current().op_observers:
        if type(observer) is _Saves and wrapper._rebuild is None:
            observer.take(wrapper)
    return wrapper


def replaying() -> bool:
    """Whether `recompute` is running a function again, which must then change no state."""
    return any(type(each) is _Saves and each.replays for each in current().op_observers)


def _mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, kind, each) for each in value)
    if type(value) is dict:
        return {key: _mapped(function, kind, each) for key, each in value.items()}
    return function(value) if isinstance(value, kind) else value


class _Slot:
    """Stands for one dropped buffer, and gives it up as soon as it has been read."""

    __slots__ = ("__weakref__", "segment", "value")

    def __init__(self, segment: "_Segment") -> None:
        self.segment = segment
        self.value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.value is None:
            self.segment.replay()
        value, self.value = self.value, None
        assert value is not None
        return value


class _Segment:
    """One call of `recompute`. It refers to its slots weakly, so that the tape has no cycle."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        context = current()
        self.fn, self.arguments = fn, _mapped(saved, Tensor, (args, kwargs))
        names = ("seed", "draws", "rows_before", "rows", "autocast")
        self.state = {name: getattr(context, name) for name in names}
        self.assembled, self.scopes = dict(context.assembled), _scopes.get()
        self.slots: list[tuple[weakref.ref[_Slot], object]] = []
        self.replayed = False

    def drop(self, wrapper: TensorWrapper) -> None:
        slot = _Slot(self)
        self.slots.append((weakref.ref(slot), (wrapper._spec, wrapper._fingerprint)))
        wrapper._data, wrapper._rebuild = None, slot

    def replay(self) -> None:
        args, kwargs = _mapped(TensorWrapper.recover, TensorWrapper, self.arguments)
        found: list[TensorWrapper] = []
        observers, assembled = _Saves(found.append, True).alone(), dict(self.assembled)
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope())
            state = {"grad_enabled": True, "op_observers": observers, "assembled": assembled}
            stack.enter_context(setting(**self.state, **state))
            self.fn(*args, **kwargs)
        marks = [(wrapper._spec, wrapper._fingerprint) for wrapper in found[: len(self.slots)]]
        if marks != [mark for _, mark in self.slots]:
            name = getattr(self.fn, "__name__", type(self.fn).__name__)
            raise RuntimeError(
                f"recompute: {name} computed something else when backward ran it again. Leave "
                "what it reads (parameters, buffers, train or eval mode) unchanged until backward, "
                "or pass those values as arguments."
            )
        for (reference, _), wrapper in zip(self.slots, found):
            if (slot := reference()) is not None:
                slot.value = Tensor(wrapper._data, wrapper._spec, wrapper._fingerprint)
        self.replayed = True


class _Gate(Node):
    """Starts the replay at one point on every rank, even if their local ops save differently."""

    __slots__ = ("segment",)
    name, linear, forwards = "recompute", True, True

    def __init__(self, segment: _Segment, parent: Node) -> None:
        self.order, self.spec = next(current().tape_order), parent.spec
        self.parents, self.hooks = (parent,), None
        self.segment: _Segment | None = segment

    def backward(self, grad: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        segment, self.segment = self.segment, None
        if segment is not None and not segment.replayed:
            segment.replay()
        return (grad,)


def recompute(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)`, keeping only its arguments: backward runs it again for the rest.

    The second run makes the same random draws, under the same `autocast`. Values, gradients of
    any order and the reductions of parameters' gradients are those of the direct call.

    >>> import autodist as ad
    >>> w = ad.to_tensor(2.0, stop_gradient=False)
    >>> ad.recompute(lambda x: (w * x) ** 2, ad.to_tensor(3.0)).backward()
    >>> w.grad.item()
    36.0
    """
    context = current()
    if not context.grad_enabled or context.interceptor is not None:
        return fn(*args, **kwargs)
    segment, start = _Segment(fn, args, kwargs), next(context.tape_order)
    with setting(op_observers=_Saves(segment.drop, replaying()).alone()):
        result = fn(*args, **kwargs)

    def gated(y: Tensor) -> Tensor:
        if y._node is None or y._node.order < start:
            return y
        return Tensor(y._data, y._spec, y._fingerprint, _Gate(segment, y._node))

    return _mapped(gated, Tensor, result)
