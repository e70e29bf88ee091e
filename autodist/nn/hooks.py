"""Hooks around a module's forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from autodist.autograd.function import Function
from autodist.core.node import HookHandle
from autodist.core.tensor import Tensor

Hooks: TypeAlias = dict[object, Callable[..., Any]]


@dataclass(frozen=True)
class WithKeywords:
    """Marks a hook that is also given the call's keyword arguments."""

    hook: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs)


def added(hooks: Hooks, hook: Callable[..., Any], prepend: bool = False) -> HookHandle:
    """Registers `hook` after the others, or before them."""
    others = list(hooks)
    handle = HookHandle(hooks, hook)
    if prepend:
        for key in others:
            hooks[key] = hooks.pop(key)
    return handle


def hooked_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's `forward`, with its hooks."""
    for hook in list(module._pre_hooks.values()):
        if isinstance(hook, WithKeywords):
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    watcher = _BackwardWatcher(module) if module._backward_hooks else None
    if watcher:
        args = watcher.watch_inputs(args)
    output = module.forward(*args, **kwargs)
    for hook in list(module._post_hooks.values()):
        given = (args, kwargs) if isinstance(hook, WithKeywords) else (args,)
        if (changed := hook(module, *given, output)) is not None:
            output = changed
    return watcher.watch_output(output) if watcher else output


class _Tap(Function):
    """Passes tensors on, and their gradients through a callback, all at once."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[..., Sequence[Any]], *tensors: Tensor) -> Any:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.callback(grads)


def _taped(values: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]


def _tapped(
    values: Sequence[Any], callback: Callable[[tuple[Any, ...]], Sequence[Any]]
) -> tuple[Any, ...]:
    """`values` again. Backward hands `callback` a gradient or None for each, and goes on with
    what it returns."""
    positions, count = _taped(values), len(values)

    def by_position(grads: Sequence[Tensor]) -> list[Any]:
        found = dict(zip(positions, grads))
        changed = callback(tuple(found.get(i) for i in range(count)))
        return [changed[i] for i in positions]

    tapped = dict(zip(positions, _Tap.apply(by_position, *(values[i] for i in positions))))
    return tuple(tapped.get(i, x) for i, x in enumerate(values))


class _BackwardWatcher:
    """Runs a module's backward hooks for one of its calls."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._output_grads: tuple[Any, ...] | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._count, self._reaches_inputs = len(args), bool(_taped(args))
        return _tapped(args, self._at_inputs)

    def watch_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _tapped([output], self._at_outputs)[0]
        return getattr(output, "_make", tuple)(_tapped(output, self._at_outputs))

    def _at_outputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        self._output_grads = grads
        if not self._reaches_inputs:
            self._at_inputs((None,) * self._count)
        return grads

    def _at_inputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        output_grads, self._output_grads = self._output_grads, None
        if output_grads is None:
            return grads
        for hook in list(self._module._backward_hooks.values()):
            if (changed := hook(self._module, grads, output_grads)) is None:
                continue
            if len(changed) != len(grads):
                raise ValueError(
                    f"a backward hook of {type(self._module).__name__} returned {len(changed)} "
                    f"gradients; return None, or one for each of its {len(grads)} arguments."
                )
            grads = tuple(changed)
        return grads
