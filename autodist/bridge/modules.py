"""A converted module, and its twin: the PyTorch object whose code runs.

The module holds the parameters, buffers and children, so plans work on it as on any other. The twin
holds the other attributes, and finds those members on the module each time that it looks.
"""

from collections.abc import Iterator, MutableMapping, MutableSet
from functools import cache, partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from autodist import nn
from autodist.bridge.crossing import as_theirs, call_ours, call_theirs, twin_of
from autodist.bridge.proxy import our_dtype, proxy_of, tensor_of
from autodist.core.context import current
from autodist.core.journal import about_to_use
from autodist.core.tensor import Tensor
from autodist.nn.members import Buffer


class Converted(nn.Module):
    """What `from_torch` returns. Its class has the name of the original's."""

    _twin: Any

    @property
    def training(self) -> bool:
        return self._twin.training

    @training.setter
    def training(self, mode: bool) -> None:
        about_to_use(self._twin)
        vars(self._twin)["training"] = mode

    @property
    def _mixes_rows(self) -> bool:
        twin, layers = self._twin, torch.nn.modules
        if isinstance(twin, layers.batchnorm._BatchNorm):
            return twin.training or twin.running_mean is None
        if isinstance(twin, layers.instancenorm._InstanceNorm):
            return twin.training and twin.track_running_stats
        if isinstance(twin, torch.nn.Embedding | torch.nn.EmbeddingBag):
            return twin.scale_grad_by_freq
        parts = twin, *twin._forward_pre_hooks.values()
        return twin.training and any(
            isinstance(each, SpectralNorm | _SpectralNorm) for each in parts
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self._twin).__call__ is torch.nn.Module.__call__:
            return super().__call__(*args, **kwargs)
        return call_theirs(self._twin, *args, **kwargs)  # its own `__call__` leads to `_call`

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The original's `forward`, with the hooks that it had."""
        about_to_use(self._twin)
        return call_theirs(type(self._twin)._call_impl, self._twin, *args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        """The original's `train`, which may keep some of its parts from training."""
        call_theirs(self._twin.train, mode)
        return self

    def extra_repr(self) -> str:
        return self._twin.extra_repr()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_twin" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = call_theirs(getattr, self._twin, name)
        if isinstance(value, MethodType):
            return partial(call_theirs, value)
        return our_dtype(value) if isinstance(value, torch.dtype) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            raise TypeError(f"{type(self).__name__}.{name}: convert the module with from_torch.")
        is_member = isinstance(value, nn.Module | nn.Parameter | Buffer) or name in vars(self)
        if is_member or name in ("forward", "training"):
            if name != "forward" and name != "training":
                vars(self._twin).pop(name, None)
            super().__setattr__(name, value)
        else:
            about_to_use(self._twin)
            setattr(self._twin, name, as_theirs(value))

    def __delattr__(self, name: str) -> None:
        about_to_use(self._twin)
        vars(self._twin).pop(name, None)
        super().__delattr__(name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        vars(self).setdefault(name, None)
        super().register_buffer(name, tensor, persistent)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__name__, type(self).__bases__[1:]), vars(self)


class _WithExtraState(nn.Module):
    """A base for the modules whose originals save more than tensors."""

    _twin: Any

    def get_extra_state(self) -> Any:
        return call_theirs(self._twin.get_extra_state)

    def set_extra_state(self, state: Any) -> None:
        call_theirs(self._twin.set_extra_state, state)


def _blank(name: str, bases: tuple[type, ...]) -> Converted:
    kind = _class_named(name, bases)
    return kind.__new__(kind)


@cache
def _class_named(name: str, bases: tuple[type, ...]) -> type[Converted]:
    return type(name, (Converted, *bases), {"__module__": __name__})


_LIKE = ("Linear", "Embedding", "Sequential", "ModuleList", "ModuleDict", "ParameterList")
"""Plans know our classes of these names, and containers get their methods from them."""


class _Members(MutableMapping[str, Any]):
    """A twin's `_parameters`, `_buffers` or `_modules`.

    `unset` names those that may be None. `notes` has the attributes that the module's code has set
    on its tensors, since a proxy does not last, and a plan has other tensors stand in.
    """

    def __init__(self, owner: nn.Module) -> None:
        self.owner, self.unset = owner, set[str]()
        self.notes: dict[str, dict[str, Any]] = {}

    def holds(self, name: str, value: Any) -> bool:
        raise NotImplementedError

    def put(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def __contains__(self, name: Any) -> bool:
        value = self.owner.__dict__.get(name, self)
        return name in self.unset if value is None else self.holds(name, value)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        value = vars(self.owner)[name]
        if isinstance(value, Tensor):
            proxy: Any = proxy_of(value)
            if name in self.notes:
                vars(proxy).update(self.notes[name])
            return proxy
        return None if value is None else twin_of(value)

    def __setitem__(self, name: str, value: Any) -> None:
        self.unset.add(name)
        vars(self.owner).setdefault(name, None)
        self.notes.pop(name, None)
        attributes = vars(value) if isinstance(value, torch.Tensor) else {}
        if notes := {key: x for key, x in attributes.items() if key not in ("inner", "_is_param")}:
            self.notes[name] = notes
        if value is None:
            setattr(self.owner, name, None)
        else:
            self.put(name, value)

    def __delitem__(self, name: str) -> None:
        self.unset.discard(name)
        delattr(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in vars(self.owner) if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Parameters(_Members):
    """It keeps each parameter's proxy alive, since making one takes longer than a small op."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__(owner)
        self._proxies: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        value, proxy = self.owner.__dict__.get(name), self._proxies.get(name)
        if proxy is None or proxy.inner is not value:
            proxy = super().__getitem__(name)
            if type(value) is nn.Parameter and value._spec.device != "meta":
                self._proxies[name] = proxy
        return proxy

    def __setitem__(self, name: str, value: Any) -> None:
        self._proxies.pop(name, None)
        super().__setitem__(name, value)

    def __contains__(self, name: Any) -> bool:
        return name in self.owner._trained or (name in self.unset and super().__contains__(name))

    def holds(self, name: str, value: Any) -> bool:
        return name in self.owner._trained

    def put(self, name: str, value: Any) -> None:
        x = tensor_of(value)
        if isinstance(x, nn.Parameter):
            setattr(self.owner, name, x)
        elif isinstance(value, torch.nn.Parameter):
            setattr(self.owner, name, nn.Parameter(x, x.requires_grad))
        else:  # a stand-in, as `functional_call` gives, which must stay on the tape
            about_to_use(self.owner)
            vars(self.owner)[name] = x
            self.owner._trained.add(name)


class _Buffers(_Members):
    def holds(self, name: str, value: Any) -> bool:
        return name in self.owner._buffers

    def put(self, name: str, value: Any) -> None:
        self.owner.register_buffer(name, tensor_of(value), self.owner._buffers.get(name, True))


class _Children(_Members):
    def __getitem__(self, name: str) -> Any:
        """The twin keeps it as an attribute, which is quicker to find, until it is replaced."""
        child, own = super().__getitem__(name), vars(self.owner)
        if "_twin" in own and isinstance(own[name], Converted):
            vars(own["_twin"])[name] = child
        return child

    def holds(self, name: str, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def put(self, name: str, value: Any) -> None:
        setattr(self.owner, name, owner_of(value))


class _Unsaved(MutableSet[str]):
    """A twin's `_non_persistent_buffers_set`."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, saved in self._owner._buffers.items() if not saved])

    def __contains__(self, name: Any) -> bool:
        return not self._owner._buffers.get(name, True)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add(self, name: str) -> None:
        self._owner._buffers[name] = False

    def discard(self, name: str) -> None:
        if name in self._owner._buffers:
            self._owner._buffers[name] = True


def _pair(twin: Any, owner: nn.Module) -> None:
    vars(twin).update(
        _owner=owner,
        _parameters=_Parameters(owner),
        _buffers=_Buffers(owner),
        _modules=_Children(owner),
        _non_persistent_buffers_set=_Unsaved(owner),
        _call_impl=partial(_call, owner),
    )


def _call(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A twin's call goes by way of its module, unless that would do nothing but call it back."""
    own = vars(owner)
    hooked = own["_pre_hooks"] or own["_post_hooks"] or own["_backward_hooks"]
    if hooked or "forward" in own or "_twin" not in own or current().modes.on_use:
        call = partial(nn.Module.__call__, owner) if "_twin" in own else owner
        return call_ours(call, *args, **kwargs)
    return type(own["_twin"])._call_impl(own["_twin"], *args, **kwargs)


def owner_of(twin: Any) -> nn.Module:
    """The module for a PyTorch module, which becomes its twin if it is none yet."""
    if "_owner" not in vars(twin):
        like = [getattr(nn, name) for name in _LIKE if isinstance(twin, getattr(torch.nn, name))]
        saves_more = type(twin).get_extra_state is not torch.nn.Module.get_extra_state
        owner = _blank(type(twin).__name__, (*like[:1], *[_WithExtraState] * saves_more))
        vars(owner)["_twin"] = twin
        members = {kind: vars(twin)[kind] for kind in ("_parameters", "_buffers", "_modules")}
        unsaved = twin._non_persistent_buffers_set
        _pair(twin, owner)
        for kind, held in members.items():
            vars(twin)[kind].update(held)
        twin._non_persistent_buffers_set.__ior__(unsaved)
        while twin._backward_hooks:
            _, hook = twin._backward_hooks.popitem(last=False)
            owner.register_full_backward_hook(partial(call_theirs, hook))
    return twin._owner


class _Native(torch.nn.Module):
    """The twin of one of our own modules, which the user has put into a converted one."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        _pair(self, owner)
        self.training, self.forward = owner.training, partial(call_ours, owner.forward)

    def train(self, mode: bool = True) -> Any:
        call_ours(self._owner.train, mode)
        return self

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["_owner"], name)
        return partial(call_ours, value) if isinstance(value, MethodType) else as_theirs(value)


twin_of.register(nn.Module, _Native)
twin_of.register(Converted, attrgetter("_twin"))
