"""Activation checkpointing.

The function is taped as usual, so its nodes are the outer backward's own and its parameters'
gradients share that backward's buckets. Only the saved buffers go: each is replaced by a slot,
which running the function again fills.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from autodist.core.context import current, resuming, setting
from autodist.core.interpreters import primitive
from autodist.core.journal import Journal, about_to_use, is_module, leaving_no_trace
from autodist.core.node import Node
from autodist.core.tape import TensorWrapper, saved
from autodist.core.tensor import Tensor
from autodist.core.trees import mapped, tensors_in
from autodist.ops.array.views import root_of

T = TypeVar("T")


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
        self.fn, self.arguments = fn, mapped(saved, (args, kwargs))
        self.modes, self.stream = context.modes, context.stream
        self.journal = Journal(cuts_tapes=True)
        self.slots: list[tuple[weakref.ref[_Slot], object]] = []
        self.memory: list[Any] = []
        self.replayed = False

    def first_run(self) -> setting:
        return setting(on_save=self._drop, once=self._remember, marks_content=True)

    def _drop(self, wrapper: TensorWrapper) -> None:
        slot = _Slot(self)
        self.slots.append((weakref.ref(slot), (wrapper._spec, wrapper._fingerprint)))
        wrapper._drop(slot)

    def _remember(self, make: Callable[[], Any]) -> Any:
        self.memory.append(self.modes.once(make))
        return self.memory[-1]

    def replay(self) -> None:
        args, kwargs = mapped(TensorWrapper.recover, self.arguments, TensorWrapper)
        found: list[TensorWrapper] = []
        memory = self.memory[::-1]
        modes = self.modes._replace(
            on_save=found.append,
            once=lambda make: memory.pop() if memory else make(),
            marks_content=True,
            in_backward=True,
        )
        with resuming(modes, self.stream), leaving_no_trace(), ExitStack() as stack:
            self.journal.rewind()
            for scope in modes.scopes:
                stack.enter_context(scope())
            self.fn(*args, **kwargs)
        marks = [(wrapper._spec, wrapper._fingerprint) for wrapper in found[: len(self.slots)]]
        if marks != [mark for _, mark in self.slots]:
            name = getattr(self.fn, "__name__", type(self.fn).__name__)
            raise RuntimeError(
                f"recompute: {name} computed something else when backward ran it again. Leave "
                "what it reads (parameters, buffers, globals) unchanged until backward, or pass "
                "those values as arguments."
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


def _use_modules_within_reach(fn: Any, arguments: Sequence[Any]) -> None:
    """A method or a closure may read a module's attributes and never call it."""
    near = [getattr(fn, "__self__", None), *arguments]
    for cell in getattr(fn, "__closure__", None) or ():
        with suppress(ValueError):  # it is still empty
            near.append(cell.cell_contents)
    for each in near:
        if is_module(each):
            about_to_use(each)


@primitive
def recompute(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)`, keeping only its arguments: backward runs it again for the rest.

    The second run makes the same random draws, under the same `autocast`, sees modules as the
    first did, and changes no tensor or module. Values, gradients of any order and the reductions of
    parameters' gradients are those of the direct call.

    >>> import autodist as ad
    >>> w = ad.to_tensor(2.0, stop_gradient=False)
    >>> ad.recompute(lambda x: (w * x) ** 2, ad.to_tensor(3.0)).backward()
    >>> w.grad.item()
    36.0
    """
    context = current()
    if not context.modes.grad_enabled:
        return fn(*args, **kwargs)
    segment, start = _Segment(fn, args, kwargs), next(context.tape_order)
    with segment.first_run(), segment.journal.following():
        _use_modules_within_reach(fn, (*args, *kwargs.values()))
        result = fn(*args, **kwargs)

    def gated(y: Tensor) -> Tensor:
        if y._node is None or y._node.order < start:
            return y
        # A view of what the function made would keep that buffer alive.
        root, given = root_of(y), tensors_in((args, kwargs))
        is_older = root._node is not None and root._node.order < start
        is_view = is_older or any(root is root_of(x) for x in given)
        return y._snapshot()._join(_Gate(segment, y._node))._views(y._view if is_view else None)

    return mapped(gated, result)
