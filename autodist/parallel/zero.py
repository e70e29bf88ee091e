"""ZeRO: sharding the optimizer's state and the gradients, and with `fully_shard` the weights."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, TypeVar

from autodist.core.tensor import Tensor
from autodist.layout.dtypes import as_dtype, is_float
from autodist.layout.mesh import axis_index
from autodist.layout.spec import Spec
from autodist.nn import Module, ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from autodist.nn.experts import Experts
from autodist.nn.parameter import place
from autodist.ops.hints import DTypeLike
from autodist.optim.optimizer import Optimizer, params_of
from autodist.parallel.borrowing import slots_of
from autodist.parallel.gathering import Unit, _Traffic, is_gathering
from autodist.parallel.plans import names_matching, require_module
from autodist.parallel.specs import spread

M = TypeVar("M", bound=Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741


def shard_optimizer(optimizer: O, axis: str | Sequence[str]) -> O:
    """Shards the optimizer's state and each `grad` along one mesh axis or several, and returns it.

    Backward then ends in a reduce-scatter, and a step in an all-gather of the new weights. Call
    it once the parameters are placed.
    """
    _shard_gradients(axis, params_of(optimizer))
    optimizer._shard = partial(_shard_gradients, axis)
    return optimizer


def _named_axes(axis: str | Sequence[str], caller: str) -> tuple[str, ...]:
    axes: Any = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"{caller}: axis is {axis!r}; name one or more mesh axes, each once.")
    return axes


def _shard_gradients(axis: str | Sequence[str], parameters: Sequence[Tensor]) -> None:
    for name, each in product(_named_axes(axis, "shard_optimizer"), parameters):
        spread(each._spec, name, "shard_optimizer")  # raises before anything has changed
    for each in parameters:
        each._as_leaf().lay_out(each._spec, partial(_spread_if_possible, axis))


def _spread_if_possible(axis: str | Sequence[str], spec: Spec) -> Spec:
    """The parameter may later move to a mesh without such an axis."""
    for name in _named_axes(axis, "shard_optimizer"):
        if spec.mesh is not None and (isinstance(name, int) or name in spec.mesh._names):
            spec = spread(spec, name, "shard_optimizer")
    return spec


def fully_shard(
    module: M,
    axis: str | Sequence[str],
    *,
    ignore: Iterable[str] = (),
    dtype: DTypeLike | None = None,
) -> M:
    """Shards the module's parameters along one mesh axis or several, in place, and returns it.

    Gradients and optimizer state follow. Each of the module's children, and each element of a
    ModuleList or Sequential, gathers its weights when it is called and frees them when it returns,
    while the next one's are already on their way. Backward gathers them again.

    Parameters whose names match a pattern in `ignore` stay as they lie. With `dtype`, weights are
    gathered in that precision and inputs are cast to it; parameters and gradients keep their own.
    The weights of a `MixtureOfExperts` are never gathered along an axis that cuts its experts.
    """
    require_module(module, "fully_shard")
    axes = _named_axes(axis, "fully_shard")
    precision = None if dtype is None else as_dtype(dtype)
    if precision is not None and not is_float(precision):
        raise TypeError(f"fully_shard: dtype is {precision}; give a floating-point one.")
    named = dict(module.named_parameters(remove_duplicate=False))
    ignored = {
        named[name]
        for pattern in ([ignore] if isinstance(ignore, str) else ignore)
        for name in names_matching(pattern, named, "fully_shard", "parameter")
    }
    for each in module.modules():
        if isinstance(each, Experts) and (rest := _beside_experts(each, axes)) != axes:
            if rest and ignored.isdisjoint(each.parameters()):
                fully_shard(each, rest, dtype=dtype)
            ignored.update(each.parameters())
    specs = {
        x: reduce(partial(spread, caller="fully_shard"), axes, x._spec)
        for x in named.values()
        if x not in ignored
    }
    for x, spec in specs.items():
        place(x, spec)
    traffic, names = _Traffic(), _axis_names(axes, specs.values())
    units: list[Unit] = []
    for owner, members in _units(module, top=True):
        slots = [slot for slot in slots_of(members) if vars(slot[0])[slot[1]] not in ignored]
        if slots and not is_gathering(owner):
            vars(owner)["forward"] = Unit(owner, slots, names, precision, traffic, units)
    return module


def _axis_names(axes: Sequence[str | int], specs: Iterable[Spec]) -> tuple[str, ...]:
    """An axis may be given by its number, and a `Unit` gathers by name."""
    meshes = dict.fromkeys(spec.mesh for spec in specs if spec.mesh is not None)
    names = (mesh._names[axis_index(mesh, x, "fully_shard")] for mesh in meshes for x in axes)
    return tuple(dict.fromkeys(names))


def _beside_experts(experts: Experts, axes: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `axes` that do not cut the experts."""
    spec = experts.up._spec
    if (mesh := spec.mesh) is None:
        return axes
    return tuple(x for x in axes if axis_index(mesh, x, "fully_shard") not in spec.layout.dims[0])


def _units(module: Module, top: bool = False) -> Iterator[tuple[Module, list[Module]]]:
    """Each module that gathers, with the modules whose parameters it gathers."""
    members = list(module.modules())
    if (
        top
        or any(isinstance(each, ModuleList | ModuleDict) for each in members[:1])
        or any(
            isinstance(each, ModuleList) and len(each) > 1 and _repeats(each) for each in members
        )
    ):
        uncalled = [x for x in module.children() if isinstance(x, ParameterList | ParameterDict)]
        yield module, [module, *uncalled]
        for child in module.children():
            yield from () if child in uncalled else _units(child)
    else:
        yield module, members


def _repeats(stack: ModuleList) -> bool:
    """Whether a container is a stack of blocks, as opposed to a block's own few layers."""
    if len({type(each) for each in stack}) == 1:
        return True
    return not isinstance(stack, Sequential) and all(map(_has_children, stack))


def _has_children(module: Module | None) -> bool:
    return module is not None and next(module.children(), None) is not None
