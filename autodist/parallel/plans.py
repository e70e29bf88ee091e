"""Tensor and sequence parallelism: placements for parameters, by module name."""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from autodist.core.context import current
from autodist.core.tensor import Tensor
from autodist.core.world import ProcessMesh
from autodist.layout.mesh import axis_index
from autodist.layout.placement import Placement, Shard
from autodist.layout.spec import digest
from autodist.nn import Embedding, Linear, Module
from autodist.nn.parameter import place
from autodist.ops.distributed.placing import laid_as
from autodist.parallel.specs import along, onto

M = TypeVar("M", bound=Module)


class _Relay:
    """The hooks that lay out activations along one mesh axis."""

    def __init__(self, axis: str, sequence: bool) -> None:
        self._axis, self._sequence = axis, sequence
        self._last: tuple[weakref.ref[Tensor], object, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Relay, (self._axis, self._sequence)

    def gather_input(self, module: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Layers that read one input, as queries, keys and values do, share one gather of it."""
        x = args[0] if args else None
        if not isinstance(x, Tensor):
            return None
        spec = along(x._spec, self._axis, None)
        if spec is x._spec:
            return None
        state = (x._fingerprint, x._node, current().modes.grad_enabled)
        if self._last is None or self._last[0]() is not x or self._last[1] != state:
            self._last = weakref.ref(x, self._forget), state, laid_as(x, spec)
        return (self._last[2], *args[1:])

    def cut_input(self, module: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        x = args[0] if args else None
        if not isinstance(x, Tensor):
            return None
        return (self._laid(x, 1 if x.ndim > 2 else 0), *args[1:])

    def reduce_output(self, module: Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return self._laid(output, 1 if self._sequence and output.ndim > 2 else None)

    def _laid(self, x: Tensor, dim: int | None) -> Tensor:
        return laid_as(x, along(x._spec, self._axis, dim))

    def _forget(self, _: object) -> None:
        self._last = None


class _Style:
    """How one module lies along one mesh axis."""

    def _cuts(self, name: str, module: Module) -> Mapping[str, int]:
        """The dim along which each of the module's own parameters is cut."""
        return {}

    def _attach(self, module: Module, relay: _Relay) -> None:
        """Registers the hooks that lay out the module's input and output."""

    def _refuse(self, name: str, module: Module) -> TypeError:
        return TypeError(
            f"parallelize: {self!r} applies to Linear and Embedding, but {name!r} is a "
            f"{type(module).__name__}; name the layers inside it, or place its parameters."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _output_dim(module: Module) -> int | None:
    """The dim of a linear layer's or an embedding's weight that its output has."""
    if isinstance(module, Linear | Embedding):
        return int(isinstance(module, Embedding))
    # Some libraries have a linear layer of their own, which keeps its weight as (in, out).
    shapes = {name: x.shape for name, x in module.named_parameters()}
    weight = shapes.get("weight", ())
    return 1 if len(weight) == 2 and shapes == {"weight": weight, "bias": weight[1:]} else None


class ColwiseParallel(_Style):
    """Cuts a Linear's output features, or an Embedding's width. Its output stays cut."""

    def _cuts(self, name: str, module: Module) -> Mapping[str, int]:
        if (dim := _output_dim(module)) is None:
            raise self._refuse(name, module)
        return {"weight": dim, "bias": 0}

    def _attach(self, module: Module, relay: _Relay) -> None:
        module.register_forward_pre_hook(relay.gather_input)


class RowwiseParallel(_Style):
    """Cuts a Linear's input features, or an Embedding's vocabulary, and reduces its output.

    In a plan with a SequenceParallel, the reduction scatters the output along the sequence.
    """

    def _cuts(self, name: str, module: Module) -> Mapping[str, int]:
        if (dim := _output_dim(module)) is None:
            raise self._refuse(name, module)
        return {"weight": 1 - dim}

    def _attach(self, module: Module, relay: _Relay) -> None:
        module.register_forward_hook(relay.reduce_output)


class SequenceParallel(_Style):
    """Runs a module, such as a norm, on (batch, sequence, ...) input cut along the sequence."""

    def _attach(self, module: Module, relay: _Relay) -> None:
        module.register_forward_pre_hook(relay.cut_input)


def require_module(model: Any, caller: str) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}; give an autodist Module. from_torch "
            "makes one of PyTorch's."
        )


def parallelize(
    module: M,
    mesh: ProcessMesh,
    plan: Mapping[str, _Style | Placement] | None = None,
    *,
    axis: str | None = None,
) -> M:
    """Places the module's parameters and buffers on `mesh`, in place, and returns the module.

    `plan` maps name patterns, such as "blocks.*.mlp.up", to styles along mesh axis `axis`, which
    may be left out on a mesh with one axis or with an axis named "tp". All else is replicated, so
    with no plan this is data parallelism: shard the batch, and the gradients come back reduced.

    A pattern may also name parameters, and give their placement: `{"*.experts.up": Shard(0)}`.
    """
    require_module(module, "parallelize")
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"parallelize: mesh is {mesh!r}; make one with init_mesh(...).")
    plan = plan or {}
    styles = _match(module, {p: x for p, x in plan.items() if not isinstance(x, Placement)})
    index = None
    if plan:
        if axis is None and mesh.ndim > 1 and "tp" not in mesh.dim_names:
            raise ValueError(f"parallelize: pass axis= to say which axis of {mesh} the plan uses.")
        default = "tp" if mesh.ndim > 1 else 0
        index = axis_index(mesh, default if axis is None else axis, "parallelize")
    cuts: dict[Tensor, tuple[str, int | None]] = {}
    for name, x, dim in (*_styled_cuts(styles), *_placed_cuts(module, plan)):
        other, other_dim = cuts.setdefault(x, (name, dim))
        if other_dim != dim:
            raise ValueError(
                f"parallelize: {other!r} and {name!r} share a weight, but the plan cuts it along "
                "different dims; narrow a pattern, or pair a RowwiseParallel() Embedding with a "
                "ColwiseParallel() head."
            )
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        x._as_leaf().label = digest(name)
        spec = onto(x._spec, mesh)
        if index is not None and x in cuts:
            spec = along(spec, mesh.dim_names[index], cuts[x][1])
        place(x, spec)
    if index is not None:
        sequence = any(isinstance(style, SequenceParallel) for _, _, style in styles)
        relay = _Relay(mesh.dim_names[index], sequence)
        for _, layer, style in styles:
            style._attach(layer, relay)
    return module


def _styled_cuts(styles: Sequence[tuple[str, Module, _Style]]) -> Iterator[tuple[str, Tensor, int]]:
    for name, layer, style in styles:
        for attribute, dim in style._cuts(name, layer).items():
            if (x := getattr(layer, attribute, None)) is not None:
                yield name, x, dim


def _placed_cuts(
    module: Module, plan: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor, int | None]]:
    """The parameters that the plan names, each with the dim to cut, or None."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern, placement in plan.items():
        if not isinstance(placement, Placement):
            continue
        for name in names_matching(pattern, parameters, "parallelize", "parameter"):
            x, dim = parameters[name], placement.dim if isinstance(placement, Shard) else None
            if placement.is_partial() or not (dim is None or -x.ndim <= dim < x.ndim):
                raise ValueError(
                    f"parallelize: {placement!r} does not fit {name}, of shape {x.shape}; give "
                    "Replicate(), or Shard of one of its dims."
                )
            yield name, x, dim and dim % x.ndim


def names_matching(pattern: str, names: Collection[str], caller: str, kind: str) -> list[str]:
    """It raises if there are none, since that is most likely a typing error."""
    if not (found := [name for name in names if fnmatchcase(name, pattern)]):
        near = get_close_matches(pattern, list(names), 3, 0)
        raise ValueError(
            f"{caller}: the pattern {pattern!r} matches no {kind}; the nearest names are {near}."
        )
    return found


def _match(module: Module, plan: Mapping[str, Any]) -> list[tuple[str, Module, _Style]]:
    modules = dict(module._walk(""))
    matched: dict[int, tuple[str, Module, _Style]] = {}
    for pattern, style in plan.items():
        if not isinstance(style, _Style):
            raise TypeError(
                f"parallelize: the plan gives {style!r} for {pattern!r}; use ColwiseParallel(), "
                "RowwiseParallel() or SequenceParallel() for modules, or Shard for parameters."
            )
        for name in names_matching(pattern, modules, "parallelize", "module"):
            _, _, first = matched.setdefault(id(modules[name]), (name, modules[name], style))
            if type(first) is not type(style):
                raise ValueError(
                    f"parallelize: {name!r} matches both {first!r} and {style!r}; narrow a pattern."
                )
    return list(matched.values())
