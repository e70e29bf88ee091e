"""ZeRO: sharding the optimizer's state and the gradients, and with `fully_shard` the weights."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from autodist.core.context import current, setting
from autodist.core.node import Leaf, Node
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import float32
from autodist.layout.spec import Spec
from autodist.nn import Linear, Module, ModuleDict, ModuleList
from autodist.nn.parameter import place
from autodist.ops.array.elementwise import astype
from autodist.ops.distributed.buckets import Buckets
from autodist.ops.distributed.placing import laid_as
from autodist.optim import Optimizer
from autodist.parallel.borrowing import StandingIn, slots_of
from autodist.parallel.specs import along, spread
from autodist.transforms.recompute import ReplayedIn

M = TypeVar("M", bound=Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741


def shard_optimizer(optimizer: O, axis: str) -> O:
    """Shards the optimizer's state and each `grad` along mesh axis `axis`, and returns it.

    Backward then ends in a reduce-scatter, and a step in an all-gather of the new weights. Call
    it once the parameters are placed.
    """
    for group in optimizer.param_groups:
        for each in group["params"]:
            spec = spread(each._spec.reduced, axis, "shard_optimizer")
            if isinstance(each._node, Leaf):
                each._node.grad_spec = spec
    return optimizer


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
        yield module, [module]
        for child in module.children():
            yield from _units(child)
    else:
        yield module, members


def _repeats(stack: ModuleList) -> bool:
    """Whether a container is a stack of blocks, as opposed to a block's own few layers."""
    return len({type(each) for each in stack}) == 1


class _Gather:
    """One gather of a unit's weights, which goes on in the background until it is asked for."""

    def __init__(self, shards: Sequence[Tensor], axis: str) -> None:
        self.marks = [(x._spec, x._fingerprint) for x in shards]
        self._wholes, self._buckets = list(shards), Buckets("fully_shard")
        with setting(grad_enabled=False):
            for index, x in enumerate(shards):
                spec = along(x._spec, axis, None)
                self._buckets.add(x, spec, partial(self._wholes.__setitem__, index))
            self._buckets.flush()

    def wholes(self) -> list[Tensor]:
        self._buckets.finish()
        return self._wholes


class _Traffic:
    """What the units of one module share: the one gather that runs ahead, and the last visit."""

    def __init__(self) -> None:
        self._ahead: _Gather | None = None
        self.last: weakref.ref[_Visit] | None = None
        self.holder: weakref.ref[_Visit] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traffic, ()

    def fetch(
        self, shards: Sequence[Tensor], following: Sequence[Tensor], axis: str
    ) -> list[Tensor]:
        """Gathers `shards`, and starts on the `following` ones."""
        gather, self._ahead = self._ahead, None
        if gather is None or gather.marks != [(x._spec, x._fingerprint) for x in shards]:
            if gather is not None:
                gather.wholes()
            gather = _Gather(shards, axis)
        if following and following[0]._spec.mesh == shards[0]._spec.mesh:
            self._ahead = _Gather(following, axis)
        return gather.wholes()


class _Visit:
    """One call of a unit. The tape holds it in place of the gathered weights."""

    def __init__(self, unit: "Unit", shards: Sequence[Tensor]) -> None:
        self.unit, self.awaited = unit, False
        self.shards = [Tensor(x._data, x._spec, x._fingerprint) for x in shards]
        self.nodes = [x._node for x in shards] if current().grad_enabled else []
        self.wholes: list[Tensor] | None = None
        last = unit.traffic.last and unit.traffic.last()
        self.earlier = weakref.ref(last) if last and last.unit.next is unit else None
        unit.traffic.last = weakref.ref(self)

    def regather(self, index: int) -> Tensor:
        if self.wholes is None:
            traffic, earlier = self.unit.traffic, self.earlier and self.earlier()
            if holder := traffic.holder and traffic.holder():
                holder.wholes = None
            following = earlier.shards if earlier and earlier.awaited else ()
            self.wholes = traffic.fetch(self.shards, following, self.unit.axis)
            self.awaited, traffic.holder = False, weakref.ref(self)
        return self.wholes[index]

    def standing_in(self, wholes: Sequence[Tensor]) -> AbstractContextManager[None]:
        gathered = [_Gathered(x._data, x._spec, x._fingerprint) for x in wholes]
        for index, (x, node) in enumerate(zip(gathered, self.nodes)):
            x._visit, x._index = self, index
            if node is not None:
                x._node = _GatherNode(x._spec, node)
        return StandingIn(self.unit.slots, gathered)

    def again(self) -> AbstractContextManager[None]:
        """For a `recompute` inside the unit, which runs long after the call has returned."""
        return self.standing_in([self.regather(index) for index in range(len(self.shards))])


class _Gathered(Tensor):
    __slots__ = ("_index", "_visit")
    _index: int
    _visit: _Visit

    def _saved(self) -> Callable[[], Tensor]:
        self._visit.awaited = True
        return partial(self._visit.regather, self._index)

    def _become(self, value: Tensor) -> None:
        module, name = self._visit.unit.slots[self._index]
        raise RuntimeError(
            f"fully_shard: forward writes to {type(module).__name__}.{name}, of which it has only "
            "a gathered copy; change it outside forward, or make it a buffer."
        )


class _GatherNode(Node):
    """Hands the gradient on unreduced, so that the leaf's bucket scatters it."""

    __slots__ = ()
    name, linear, forwards = "fully_shard", True, True

    def __init__(self, spec: Spec, parent: Node) -> None:
        self.order, self.spec, self.hooks = next(current().tape_order), spec, None
        self.parents = (parent,)

    def backward(self, grad: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        return (grad,)


class Unit:
    """Stands in for a module's `forward`, and runs it on gathered weights."""

    def __init__(
        self,
        owner: Module,
        members: Sequence[Module],
        axis: str,
        traffic: _Traffic,
        units: list["Unit"],
    ) -> None:
        # Neither a bound method nor a chain of units survives pickling, or copying a deep model.
        self._forward = vars(owner).get("forward") or partial(type(owner).forward, owner)
        units.append(self)
        self._units, self._following, self.slots = units, len(units), slots_of(members)
        self._lowers = [isinstance(each, Linear) for each in members for _ in slots_of([each])]
        self.axis, self.traffic = axis, traffic

    @property
    def next(self) -> "Unit | None":
        return self._units[self._following] if self._following < len(self._units) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shards = self._shards()
        if current().interceptor is not None:  # a captured program holds plain reshards
            wholes = [laid_as(x, along(x._spec, self.axis, None)) for x in shards]
            with StandingIn(self.slots, wholes):
                return self._forward(*args, **kwargs)
        wholes = self.traffic.fetch(
            shards, after._shards() if (after := self.next) else (), self.axis
        )
        visit = _Visit(self, shards)
        with visit.standing_in(wholes), ReplayedIn(visit.again):
            return self._forward(*args, **kwargs)

    def _shards(self) -> list[Tensor]:
        """Under autocast a Linear's weights are cast first, so that half as much is gathered."""
        shards, dtype = [module.__dict__[name] for module, name in self.slots], current().autocast
        if not dtype:
            return shards
        return [
            astype(x, dtype) if lowers and x.dtype == float32 else x
            for x, lowers in zip(shards, self._lowers)
        ]
