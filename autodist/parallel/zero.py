"""ZeRO: sharding the optimizer's state and the gradients, and with `fully_shard` the weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.nn import Module, ModuleDict, ModuleList, ParameterDict, ParameterList
from autodist.nn.parameter import place
from autodist.optim import Optimizer
from autodist.parallel.borrowing import slots_of
from autodist.parallel.gathering import Unit, _Traffic
from autodist.parallel.specs import spread

M = TypeVar("M", bound=Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741


def shard_optimizer(optimizer: O, axis: str) -> O:
    """Shards the optimizer's state and each `grad` along mesh axis `axis`, and returns it.

    Backward then ends in a reduce-scatter, and a step in an all-gather of the new weights. Call
    it once the parameters are placed.
    """
    optimizer._shard = partial(_shard_gradients, axis)
    optimizer._shard([each for group in optimizer.param_groups for each in group["params"]])
    return optimizer


def _shard_gradients(axis: str, parameters: Sequence[Tensor]) -> None:
    for each in parameters:
        spread(each._spec, axis, "shard_optimizer")  # raises before anything has changed
    for each in parameters:
        each._as_leaf().lay_out(each._spec, partial(_spread_if_possible, axis))


def _spread_if_possible(axis: str, spec: Spec) -> Spec:
    """The parameter may later move to a mesh without that axis."""
    has_axis = spec.mesh is not None and (isinstance(axis, int) or axis in spec.mesh._names)
    return spread(spec, axis, "shard_optimizer") if has_axis else spec


def fully_shard(module: M, axis: str) -> M:
    """Shards the module's parameters along mesh axis `axis`, in place, and returns the module.

    Gradients and optimizer state follow. Each of the module's children, and each element of a
    ModuleList or Sequential, gathers its weights when it is called and frees them when it returns,
    while the next one's are already on their way. Backward gathers them again.
    """
    parameters = list(module.parameters())
    for each, spec in zip(parameters, [spread(p._spec, axis, "fully_shard") for p in parameters]):
        place(each, spec)
    traffic = _Traffic()
    units: list[Unit] = []
    for owner, members in _units(module, top=True):
        if slots_of(members) and not isinstance(owner.forward, Unit):
            vars(owner)["forward"] = Unit(owner, members, axis, traffic, units)
    return module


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
    return len({type(each) for each in stack}) == 1
