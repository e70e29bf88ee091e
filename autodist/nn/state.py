"""A module's state as a dict, and loading one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.nn.members import Members
from autodist.nn.parameter import Parameter
from autodist.ops.array.views import overwrite


class UnmatchedKeys(NamedTuple):
    """The module's names that a state dict lacks, and its names that the module lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def state_of(module: Members, keep_vars: bool) -> dict[str, Tensor]:
    """The saved tensors under each of their names. Tied names give one tensor."""
    state = {name: x for name, x, kind in module._tensors(True) if kind != "unsaved"}
    if keep_vars:
        return state
    # One that is off the tape may be thawed later, so it is not handed out either.
    values = {x: x.data for x in dict.fromkeys(state.values())}
    return {name: values[x] for name, x in state.items()}


def with_extra_state(root: Members) -> dict[str, Any]:
    """The modules that save something besides their tensors, by the key that it has."""
    return {
        f"{path}._extra_state" if path else "_extra_state": module
        for path, module in root.named_modules(remove_duplicate=False)
        if hasattr(type(module), "get_extra_state")
    }


def matched(
    own: Mapping[str, Tensor], extras: Mapping[str, Any], given: Mapping[str, Any], strict: bool
) -> UnmatchedKeys:
    """Raises if `given` cannot be loaded into `own`. One name is enough for a tied tensor."""
    covered = {id(x) for name, x in own.items() if name in given}
    keys = UnmatchedKeys(
        [name for name, x in own.items() if id(x) not in covered]
        + [name for name in extras if name not in given],
        [name for name in given if name not in own and name not in extras],
    )
    faults = [
        f"{name} has shape {tuple(given[name].shape)}, not {x.shape}"
        for name, x in own.items()
        if name in given and tuple(given[name].shape) != x.shape
    ]
    if strict:
        faults += [f"{name} is missing" for name in keys.missing_keys]
        faults += [f"{name} is not in the module" for name in keys.unexpected_keys]
    if faults:
        raise ValueError(f"load_state_dict: {'; '.join(faults)}.")
    return keys


@no_grad()
def copy_in(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    """Gives each tensor its new value. It keeps its dtype, device and layout."""
    for name, x in own.items():
        if name in given:
            overwrite(x, given[name])


def adopt(root: Members, own: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    """Puts the given tensors, as they are and lie, in the place of the module's. Ties hold."""
    replacements: dict[int, Tensor] = {}
    for name, x in own.items():
        if name in given:
            value = given[name] if isinstance(given[name], Tensor) else ops.to_tensor(given[name])
            trained = isinstance(x, Parameter)
            replacements[id(x)] = (
                Parameter(value, x.requires_grad) if trained else value.detach().clone()
            )
    for module in root.modules():
        for name, x, _ in list(module._tensors(recurse=False)):
            setattr(module, name, replacements.get(id(x), x))
