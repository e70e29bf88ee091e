"""Reverse mode as a level: a tape of its own, on wrappers, which the usual engine walks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from autodist.autograd.engine import propagate, settled
from autodist.autograd.function import applied
from autodist.autograd.hooks import hooked
from autodist.core.context import IN_A_VJP, current, setting
from autodist.core.dispatch import CUSTOM_OPS, Op, resolved, taped
from autodist.core.node import Leaf, Node
from autodist.core.tensor import Placeholder, Tensor, in_place_of, needs_gradient
from autodist.ops.array.creation import zeros_like
from autodist.ops.distributed.placing import clone
from autodist.transforms.func.custom import (
    Around,
    Beneath,
    Custom,
    Unwrapping,
    Values,
    apply_function,
    call_custom,
    function_of,
)
from autodist.transforms.func.levels import CARRIED, Level, each_output, outputs_of

Pull = Callable[[Sequence[Tensor | None]], list[Tensor]]


class Reverse(Level):
    """With a `refusal`, its values are mere probes, and reading one raises that. A VJP is being
    transposed then, and a step in it that is not taped would make the tangent zero."""

    name = "grad"

    def __init__(self, refusal: str | None) -> None:
        self._refusal, self.is_readable = refusal, refusal is None
        self._outer_tapes = current().modes.grad_enabled
        """An outer `no_grad` holds for the outer levels alone."""

    def why_unreadable(self) -> str:
        return self._refusal or super().why_unreadable()

    def _saving(self, operands: Sequence[Any]) -> AbstractContextManager[Any]:
        """A buffer that is dropped and made again comes back without the outer levels' derivatives,
        so one that has any is kept."""
        if current().modes.rebuilds and any(needs_gradient(self.unwrap(x)) for x in operands):
            return setting(rebuilds={})
        return nullcontext()

    def _outside(self) -> setting:
        modes = current().modes
        tapes = modes.grad_enabled and self._outer_tapes
        return setting(interpreters=modes.interpreters[:-1], grad_enabled=tapes)

    def _is_taped(self, x: Any) -> bool:
        return self.owns(x) and x._node is not None and x._node is not CARRIED

    def op(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        context, inner = current(), list(map(self.unwrap, operands))
        needed = list(map(self._is_taped, operands)) if context.modes.grad_enabled else [False]
        if any(needed) and op.expansion is not None:
            return op.expanded(operands, attrs)
        if self._refusal and any(needed) and not op.vjp and op.name in CUSTOM_OPS:
            raise RuntimeError(
                f"jvp: a gradient is computed by {op.name}, which has no vjp, so no tangent "
                "follows from it; give that op a vjp too."
            )
        with self._outside():
            result = op(*inner, **attrs)
        if op.name == "start_reshard" or not any(map(self.owns, operands)):
            return result
        result = each_output(op, result, self.wrap)
        if any(needed) and (step := resolved(context, op, operands, attrs, needed)).recipe:
            with self._saving(operands):
                taped(context, step, list(map(self._kept, operands)), outputs_of(op, result))
        return result

    def _kept(self, x: Any) -> Any:
        """The tape gives back a copy, which a trace around this level would not know as `x`. So a
        tensor from outside them all goes through an op first."""
        modes = current().modes
        if len(modes.interpreters) == 1 or not isinstance(x, Tensor):
            return x
        if isinstance(x._data, Placeholder) or x._fingerprint in modes.rebuilds:
            return x
        with self._outside():
            return clone(x)


Reverse.handles(applied)(apply_function)


@Reverse.handles(in_place_of)
def _in_place_of(level: Reverse, x: Tensor, value: Tensor) -> Tensor:
    with level.beneath():
        inner = in_place_of(level.unwrap(x), level.unwrap(value))
    return level.wrap(inner)._join(x._node) if level._is_taped(x) else inner


@Reverse.handles(call_custom)
def _custom(level: Reverse, custom: Custom, args: Values) -> Values:
    with level._outside():
        results = call_custom(Beneath(level, custom), list(map(level.unwrap, args)))
    if not (current().modes.grad_enabled and any(map(level._is_taped, args))):
        return results
    wrapped = [level.wrap(y) if isinstance(y, Tensor) else y for y in results]
    # This level's tape must not lead into another's.
    own = [x if not isinstance(x, Tensor) or level._is_taped(x) else _Foreign(x) for x in args]
    function = function_of(_Unboxing(custom), lambda _: wrapped)
    with level._saving(args):
        return applied.__wrapped__(function, *own)  # type: ignore[attr-defined]


class _Foreign:
    """A tensor that the tape is not to take for one."""

    def __init__(self, x: Tensor) -> None:
        self.tensor = x._snapshot()


class _Unboxing(Around):
    def pull(self, args: Values, results: Values, grads: Values, wanted: Sequence[bool]) -> Values:
        args = [x.tensor if isinstance(x, _Foreign) else x for x in args]
        return self.custom.pull(args, results, grads, wanted)


def linearized(
    function: Callable[..., Sequence[Any]],
    primals: Sequence[Tensor],
    retain: bool = True,
    refusal: str | None = None,
) -> tuple[list[Any], Pull]:
    """`function(*primals)`, and the function from its results' gradients to those of `primals`."""
    level = Reverse(refusal)
    inputs = [level.wrap(x._snapshot()) for x in primals]
    leaves: list[Node] = [Leaf(x._spec, x._fingerprint) for x in inputs]
    inputs = [x._join(leaf) for x, leaf in zip(inputs, leaves)]
    outputs = level.run(function, inputs, grad_enabled=True)
    nodes = [y._node if level._is_taped(y) else None for y in outputs]
    results = list(map(level.released, outputs))

    def pull(grads: Sequence[Tensor | None]) -> list[Tensor]:
        seeds = [(node, g) for node, g in zip(nodes, grads) if node is not None and g is not None]
        totals: dict[Node | None, Tensor] = {}

        def arrive(leaf: Node, terms: list[Tensor], _: Any) -> None:
            totals[leaf] = hooked(leaf, settled(terms, leaf.spec.reduced))

        with Unwrapping(level).pushed(in_backward=True, **IN_A_VJP):
            propagate(seeds, set(leaves), arrive, lambda: None, retain=retain)
        found = [level.unwrap(totals.get(leaf)) for leaf in leaves]
        return [zeros_like(x) if g is None else g._snapshot() for x, g in zip(primals, found)]

    return results, pull


def linearized_op(
    op: Op, operands: Values, attrs: dict[str, Any], varied: Sequence[int], retain: bool
) -> tuple[list[Any], Pull]:
    """`linearized`, of an op as a function of its operands at the positions `varied`."""

    def call(*given: Tensor) -> Sequence[Tensor]:
        changed = dict(zip(varied, given))
        return outputs_of(op, op(*(changed.get(n, x) for n, x in enumerate(operands)), **attrs))

    return linearized(call, [operands[position] for position in varied], retain)
