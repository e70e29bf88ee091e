"""Makes a module's tensor a function of others, which are trained in its place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.nn.containers import ModuleDict, ModuleList
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.nn.utils import computed
from autodist.ops.array.views import overwrite

__all__ = ["cached", "is_parametrized", "register_parametrization", "remove_parametrizations"]

M = TypeVar("M", bound=Module)
_cache: ContextVar[dict[Module, Tensor] | None] = ContextVar("cache", default=None)


@contextmanager
def cached() -> Iterator[None]:
    """Inside, each parametrised tensor is worked out only once."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


class ParametrizationList(ModuleList):
    """The functions that make one tensor, in order, and what they start from: `original`, or
    `original0`, `original1` and so on."""

    @no_grad()
    def __init__(self, first: Module, tensor: Tensor) -> None:
        super().__init__([first])
        start = first.right_inverse(tensor) if hasattr(first, "right_inverse") else tensor
        trained = isinstance(tensor, Parameter)
        if isinstance(start, Tensor) and start.shape == tensor.shape:
            if start is not tensor:
                overwrite(tensor, start)
            originals = {"original": tensor}  # the same object, so that ties and optimizers hold
        else:
            several = not isinstance(start, Tensor)
            named = (
                {f"original{i}": x for i, x in enumerate(start)} if several else {"original": start}
            )
            originals = {
                k: Parameter(x, tensor.requires_grad) if trained else x.clone()
                for k, x in named.items()
            }
        self._names = list(originals)
        for name, x in originals.items():
            (setattr if trained else Module.register_buffer)(self, name, x)

    def originals(self) -> list[Tensor]:
        """What the first function is given."""
        return [getattr(self, name) for name in self._names]

    def forward(self) -> Tensor:
        first, *rest = self
        x = first(*self.originals())
        for function in rest:
            x = function(x)
        return x

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Sets the originals so that the functions give `value`."""
        for function in list(self)[::-1]:
            if not hasattr(function, "right_inverse"):
                raise TypeError(
                    f"{type(function).__name__} has no right_inverse, so the tensor that it makes "
                    "cannot be assigned; write one, or change the original."
                )
            value = function.right_inverse(value)
        values = value if isinstance(value, Sequence) else [value]
        if [x.shape for x in values] != (shapes := [x.shape for x in self.originals()]):
            raise ValueError(
                f"right_inverse gave shapes {[x.shape for x in values]}, not {shapes}."
            )
        for original, x in zip(self.originals(), values):
            overwrite(original, x)


def _chain(module: Module, name: str) -> ParametrizationList:
    return vars(module)["parametrizations"][name]


class _Chained(computed.Formula):
    def value(self, module: Module, name: str) -> Tensor:
        chain, cache = _chain(module, name), _cache.get()
        if cache is None:
            return chain()
        if chain not in cache:
            cache[chain] = chain()
        return cache[chain]

    def assign(self, module: Module, name: str, value: Any) -> None:
        _chain(module, name).right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether this tensor of the module has a parametrization, or else any."""
    chains = vars(module).get("parametrizations", ())
    return len(chains) > 0 if tensor_name is None else tensor_name in chains


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """From now on, reading the module's tensor gives `parametrization(original)`.

    The original is `module.parametrizations[tensor_name].original`. If the parametrization has a
    `right_inverse`, that gives its first value, and lets the tensor be assigned. Unless `unsafe`,
    the result is checked to have the tensor's shape and dtype.
    """
    name = "register_parametrization"
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        chain = _chain(module, tensor_name)
        if not unsafe:
            _check(name, before := chain(), parametrization(before))
        chain.append(parametrization)
        return module
    tensor = computed.stored_tensor(name, module, tensor_name, buffers=True)
    chain = ParametrizationList(parametrization, tensor)
    if not unsafe:
        with no_grad():
            _check(name, tensor, chain())
    if "parametrizations" not in vars(module):
        module.add_module("parametrizations", ModuleDict())
    vars(module)["parametrizations"][tensor_name] = chain
    computed.compute(module, tensor_name, _Chained())
    return module


def _check(name: str, before: Tensor, after: Tensor) -> None:
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        raise ValueError(
            f"{name}: the parametrization turns {before.dtype}{list(before.shape)} into "
            f"{after.dtype}{list(after.shape)}; pass unsafe=True if that is meant."
        )


@no_grad()
def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Makes the tensor an ordinary one again, with its present value, or else the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(
            f"remove_parametrizations: {type(module).__name__}.{tensor_name} has none to remove."
        )
    chain = _chain(module, tensor_name)
    x, *others = chain.originals()
    if leave_parametrized:
        value = chain()
        if others or value.shape != x.shape:
            x = Parameter(value, x.requires_grad) if isinstance(x, Parameter) else value
        else:
            overwrite(x, value)
    elif others:
        raise ValueError(
            f"remove_parametrizations: {tensor_name} is made from several tensors, so it has no "
            "one original; pass leave_parametrized=True."
        )
    chains = vars(module)["parametrizations"]
    del chains[tensor_name]
    if not len(chains):
        delattr(module, "parametrizations")
    computed.store(module, tensor_name, x)
    return module
