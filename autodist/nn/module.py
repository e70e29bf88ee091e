"""The base of all layers and models."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Self

from autodist import ops
from autodist.core.context import current
from autodist.core.journal import about_to_use
from autodist.core.node import HookHandle
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.nn import casting, hooks, state
from autodist.nn.members import Members
from autodist.nn.state import UnmatchedKeys
from autodist.spellings.arguments import not_built
from autodist.spellings.dialect import speaks_pytorch


class Module(Members):
    """Subclass it, assign parameters and other modules to attributes, and write `forward`.

    Assigning one parameter to two attributes ties them.
    """

    training: bool
    _pre_hooks: hooks.Hooks
    _post_hooks: hooks.Hooks
    _backward_hooks: hooks.Hooks

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module).update(training=True, _pre_hooks={}, _post_hooks={}, _backward_hooks={})
        return module

    @property
    def _mixes_rows(self) -> bool:
        """Whether a batch in several calls gives another result, which a pipeline must know."""
        formulas = vars(self).get("_computed", {}).values()
        return self.training and any(formula.moves_on for formula in formulas)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; write one.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().modes.on_use:
            about_to_use(self)
        if self._pre_hooks or self._post_hooks or self._backward_hooks:
            return hooks.hooked_call(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Has `hook(module, args)` called before `forward`; a result replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and its result replaces both.
        """
        hook = hooks.WithKeywords(hook) if with_kwargs else hook
        return hooks.added(self._pre_hooks, hook, prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Has `hook(module, args, output)` called after `forward`; a result replaces the output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`.
        """
        if always_call:
            raise not_built("register_forward_hook", "always_call=True")
        hook = hooks.WithKeywords(hook) if with_kwargs else hook
        return hooks.added(self._post_hooks, hook, prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> HookHandle:
        """Has backward call `hook(module, grad_input, grad_output)`, with a gradient or None for
        each positional argument and each output. A result replaces `grad_input`.

        It adds steps to the tape, so every rank must register it.
        """
        return hooks.added(self._backward_hooks, hook, prepend)

    def state_dict(
        self,
        *,
        destination: dict[str, Tensor] | None = None,
        prefix: str = "",
        keep_vars: bool | None = None,
    ) -> dict[str, Tensor]:
        """The parameters and persistent buffers, under every name that they have.

        With `keep_vars=False` the values are off the tape, and writing into them still reaches the
        module. That is the default once `autodist.torch` has been imported. A module that has
        `get_extra_state` and `set_extra_state` adds what the first returns, as "_extra_state".
        """
        keep_vars = not speaks_pytorch() if keep_vars is None else keep_vars
        destination = {} if destination is None else destination
        for name, x in state.state_of(self, keep_vars).items():
            destination[prefix + name] = x
        for name, module in state.with_extra_state(self).items():
            destination[prefix + name] = module.get_extra_state()
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> UnmatchedKeys:
        """Copies in global values, given as tensors or arrays. Each tensor keeps its layout.

        If a key or a shape does not match, nothing is changed. With `assign` the module gets new
        parameters instead, which have the dtypes, devices and layouts of the given values.
        """
        own = state.state_of(self, keep_vars=True)
        extras = state.with_extra_state(self)
        if type(self).state_dict is not Module.state_dict:  # a subclass picks what is saved
            own = {name: own.get(name, x) for name, x in self.state_dict().items()}
            own = {name: x for name, x in own.items() if name not in extras}
        keys = state.matched(own, extras, state_dict, strict)
        if assign:
            state.adopt(self, own, state_dict)
        else:
            state.copy_in(own, state_dict)
        for name, module in extras.items():
            if name in state_dict:
                module.set_extra_state(state_dict[name])
        return keys

    def to(
        self,
        *target: Any,
        device: str | int | None = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: str | None = None,
    ) -> Self:
        """Moves the parameters and buffers to a device, and casts the floating-point ones.

        `target` is a device, a dtype, both, or a tensor that has them. Layouts and ties are kept.
        `non_blocking` and `memory_format` change nothing.
        """
        casting.convert(self, *casting.read_target(target, device, dtype))
        return self

    def to_empty(self, *, device: str | int | None) -> Self:
        """Moves to a device, from "meta" too, without the values. They become zeros."""
        casting.convert(self, *casting.read_target((), device, None), keep=False)
        return self

    def cpu(self) -> Self:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: str | int | None = None) -> Self:
        """The same as `to("cuda")`. Each rank has one GPU, so `device` changes nothing."""
        return self.to("cuda")

    def float(self) -> Self:
        """The same as `to(float32)`."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """The same as `to(float64)`."""
        return self.to(dtypes.float64)

    def half(self) -> Self:
        """The same as `to(float16)`."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """The same as `to(bfloat16)`."""
        return self.to(dtypes.bfloat16)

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

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets every parameter's `grad` to None, or else those that have one to zeros."""
        for parameter in self.parameters():
            grad = None if set_to_none else parameter.grad
            parameter.grad = None if grad is None else ops.zeros_like(grad)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self.named_children())
        body = textwrap.indent(lines, "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{body})"
