"""The base of all layers and models."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from autodist.core.modes import no_grad
from autodist.core.node import HookHandle
from autodist.core.tensor import Tensor
from autodist.nn.parameter import Parameter
from autodist.ops.distributed.placing import overwrite


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it, assign parameters and other modules to attributes, and write `forward`.

    Assigning one parameter to two attributes ties them.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set up here, so that a subclass that forgets `super().__init__()` still works.
        module = super().__new__(cls)
        vars(module).update(training=True, _buffers={}, _pre_hooks={}, _post_hooks={})
        vars(module)["_trained"] = set()
        return module

    training: bool
    _trained: set[str]
    """The parameters' names, which hold while a plan has other tensors stand in for them."""
    _buffers: dict[str, bool]
    _pre_hooks: dict[object, Callable[..., Any]]
    _post_hooks: dict[object, Callable[..., Any]]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; write one.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._pre_hooks or self._post_hooks):
            return self.forward(*args, **kwargs)
        for hook in list(self._pre_hooks.values()):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = self.forward(*args, **kwargs)
        for hook in list(self._post_hooks.values()):
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        replaced = isinstance(vars(self).get(name), Parameter)
        if replaced and not (value is None or isinstance(value, Parameter)):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and would stop being trained; "
                "assign nn.Parameter(value)."
            )
        super().__setattr__(name, value)
        (self._trained.add if isinstance(value, Parameter) else self._trained.discard)(name)

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Has `hook(module, args)` called before `forward`; a result replaces the arguments."""
        return HookHandle(self._pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Has `hook(module, args, output)` called after `forward`; a result replaces the output."""
        return HookHandle(self._post_hooks, hook)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keeps a tensor that is placed with the module, saved if `persistent`, and not trained."""
        self._buffers[name] = persistent
        setattr(self, name, tensor)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly inside this one, with their names."""
        return ((name, each) for name, each in vars(self).items() if isinstance(each, Module))

    def children(self) -> Iterator["Module"]:
        """The modules directly inside this one."""
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module, named "", and all inside it, each once."""
        return _first_of_each(self._walk(""))

    def modules(self) -> Iterator["Module"]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied one comes once."""
        tensors = self._tensors(recurse)
        return _first_of_each((name, x) for name, x, kind in tensors if kind == "parameter")

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        tensors = self._tensors(recurse)
        return _first_of_each((name, x) for name, x, kind in tensors if kind != "parameter")

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers themselves, under every name that they have."""
        return {name: x for name, x, kind in self._tensors(True) if kind != "unsaved"}

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copies in global values, given as tensors or arrays. Each tensor keeps its layout.

        If a key or a shape does not match, nothing is changed.
        """
        own = self.state_dict()
        given = {id(x) for name, x in own.items() if name in state_dict}
        keys = UnmatchedKeys(
            [name for name, x in own.items() if id(x) not in given],
            [name for name in state_dict if name not in own],
        )
        faults = [
            f"{name} has shape {tuple(state_dict[name].shape)}, not {x.shape}"
            for name, x in own.items()
            if name in state_dict and tuple(state_dict[name].shape) != x.shape
        ]
        if strict:
            faults += [f"{name} is missing" for name in keys.missing_keys]
            faults += [f"{name} is not in the module" for name in keys.unexpected_keys]
        if faults:
            raise ValueError(f"load_state_dict: {'; '.join(faults)}.")
        for name, x in own.items():
            if name in state_dict:
                overwrite(x, state_dict[name])
        return keys

    def train(self, mode: bool = True) -> Self:
        """Turns training behaviour, such as dropout, on or off."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        """Calls `fn` on every module inside this one, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        """Sets every parameter's `grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self.named_children())
        body = textwrap.indent(lines, "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{body})"

    def _walk(self, path: str) -> Iterator[tuple[str, "Module"]]:
        yield path, self
        for name, child in self.named_children():
            yield from child._walk(f"{path}.{name}" if path else name)

    def _tensors(self, recurse: bool) -> Iterator[tuple[str, Tensor, str]]:
        """Each parameter and buffer under each of its names, and its kind."""
        for path, module in self._walk("") if recurse else [("", self)]:
            for name, x in vars(module).items():
                if isinstance(x, Parameter) or name in module._trained:
                    yield f"{path}.{name}" if path else name, x, "parameter"
                elif name in module._buffers and x is not None:
                    kind = "buffer" if module._buffers[name] else "unsaved"
                    yield f"{path}.{name}" if path else name, x, kind


def _first_of_each(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    firsts: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        firsts.setdefault(id(value), (name, value))
    return iter(firsts.values())
