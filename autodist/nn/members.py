"""How a module holds parameters, buffers and other modules, and finds them by name."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, cast

from autodist.comm.site import user_depth
from autodist.core.journal import about_to_use
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn.parameter import Parameter

if TYPE_CHECKING:
    from autodist.nn.module import Module


class Buffer:
    """Assigning `Buffer(tensor)` to a module's attribute registers the tensor as a buffer."""

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        self.data, self.persistent = as_tensor(data), persistent


def _trains_in_pytorch(value: Any) -> bool:
    if (theirs := sys.modules.get("torch.nn")) is None:
        return False
    if isinstance(value, theirs.Module):
        return any(each.requires_grad for each in value.parameters())
    return type(value) is theirs.Parameter and value.requires_grad


class _Listing:
    """Some of a module's members, to be read only. A subclass may use the name for another end."""

    def __init__(self, named: Callable[[Any], Iterator[tuple[str, Any]]]) -> None:
        self._named = named

    def __get__(self, module: Any, kind: type) -> Mapping[str, Any]:
        return MappingProxyType({} if module is None else dict(self._named(module)))


class Members:
    """The part of `Module` that keeps its members. They are its ordinary attributes."""

    _trained: set[str]
    """The parameters' names, which hold while a plan has other tensors stand in for them."""
    _buffers: dict[str, bool]
    """Each buffer's name, and whether it is saved."""
    _modules = _Listing(lambda module: module.named_children())
    _parameters = _Listing(lambda module: module.named_parameters("", False, False))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set up here, so that a subclass that forgets `super().__init__()` still works.
        module = super().__new__(cls)
        vars(module).update(_buffers={}, _trained=set())
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (computed := vars(self).get("_computed", ())):
            computed[name].assign(self, name, value)  # see utils/computed.py
            return
        replaced = isinstance(vars(self).get(name), Parameter)
        if replaced and not (value is None or isinstance(value, Parameter)):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and would stop being trained; "
                "assign nn.Parameter(value)."
            )
        if isinstance(value, Buffer):
            self._buffers[name], value = value.persistent, value.data
        elif isinstance(value, Members):
            self._buffers.pop(name, None)
        elif _trains_in_pytorch(value):
            warnings.warn(
                f"{type(self).__name__}.{name} is PyTorch's own {type(value).__name__}, which "
                "autodist will not train, place or save. Import nn from autodist.torch, or convert "
                "a module with from_torch.",
                stacklevel=user_depth(),
            )
        about_to_use(self)
        super().__setattr__(name, value)
        (self._trained.add if isinstance(value, Parameter) else self._trained.discard)(name)

    def __delattr__(self, name: str) -> None:
        about_to_use(self)
        super().__delattr__(name)
        self._trained.discard(name)
        self._buffers.pop(name, None)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keeps a tensor that is placed with the module, saved if `persistent`, and not trained."""
        setattr(self, name, tensor)
        self._buffers[name] = persistent

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as assigning `param` to the attribute `name`."""
        self._register("register_parameter", name, param, Parameter)

    def add_module(self, name: str, module: "Module | None") -> None:
        """The same as assigning `module` to the attribute `name`."""
        self._register("add_module", name, module, Members)

    register_module = add_module

    def get_submodule(self, target: str) -> "Module":
        """The module with this dotted name."""
        return self._find("get_submodule", target) if target else cast("Module", self)

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """Puts `module` at this dotted name. With `strict`, there must be one there already."""
        path, _, name = target.rpartition(".")
        if strict:
            self._find("set_submodule", target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with this dotted name."""
        return self._find_tensor("parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with this dotted name."""
        return self._find_tensor("buffer", target, self.named_buffers(remove_duplicate=False))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly inside this one, with their names."""
        members = list(vars(self).items())  # a loop over them may replace them
        return ((name, cast("Module", x)) for name, x in members if isinstance(x, Members))

    def children(self) -> Iterator["Module"]:
        """The modules directly inside this one."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This module, named `prefix`, and all inside it, each once."""
        return _first_of_each(self._walk(prefix), remove_duplicate)

    def modules(self) -> Iterator["Module"]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied one comes once."""
        tensors = self._tensors(recurse, prefix)
        named = ((name, x) for name, x, kind in tensors if kind == "parameter")
        return _first_of_each(named, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        tensors = self._tensors(recurse, prefix)
        named = ((name, x) for name, x, kind in tensors if kind != "parameter")
        return _first_of_each(named, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _register(self, caller: str, name: str, value: Any, kind: type) -> None:
        if not (value is None or isinstance(value, kind)):
            wanted = "Parameter" if kind is Parameter else "Module"
            raise TypeError(f"{caller}: got a {type(value).__name__}; give a {wanted} or None.")
        held = vars(self).get(name)
        taken = hasattr(type(self), name) or not (held is None or isinstance(held, kind))
        if not name or "." in name or (taken and name not in self._trained):
            raise KeyError(f"{caller}: {name!r} is empty, has a dot or is taken; use another name.")
        setattr(self, name, value)

    def _find(self, caller: str, target: str) -> Any:
        found: Any = self
        for name in target.split("."):
            holder, found = found, getattr(found, name, None)
            if not isinstance(found, Members):
                raise AttributeError(
                    f"{caller}: in {target!r}, {type(holder).__name__} has no module {name!r}; "
                    f"it has {[known for known, _ in holder.named_children()]}."
                )
        return found

    def _find_tensor(self, kind: str, target: str, named: Iterator[tuple[str, Any]]) -> Any:
        if (found := dict(named).get(target)) is None:
            raise AttributeError(
                f"get_{kind}: {type(self).__name__} has no {kind} {target!r}; see named_{kind}s()."
            )
        return found

    def _walk(self, path: str) -> Iterator[tuple[str, "Module"]]:
        yield path, cast("Module", self)
        for name, child in self.named_children():
            yield from child._walk(f"{path}.{name}" if path else name)

    def _tensors(self, recurse: bool, prefix: str = "") -> Iterator[tuple[str, Tensor, str]]:
        """Each parameter and buffer under each of its names, and its kind."""
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, x in vars(module).items():
                if isinstance(x, Parameter) or name in module._trained:
                    kind = "parameter"
                elif name in module._buffers and x is not None:
                    kind = "buffer" if module._buffers[name] else "unsaved"
                else:
                    continue
                yield f"{path}.{name}" if path else name, x, kind


def _first_of_each(named: Iterator[tuple[str, Any]], once: bool) -> Iterator[tuple[str, Any]]:
    firsts: dict[int, tuple[str, Any]] = {}
    for position, (name, value) in enumerate(named):
        firsts.setdefault(id(value) if once else position, (name, value))
    return iter(firsts.values())
