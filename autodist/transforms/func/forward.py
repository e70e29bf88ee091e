"""Forward mode as a level. An op's tangent follows from its declared VJP, by transposition."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from autodist.autograd.function import applied
from autodist.core.context import current
from autodist.core.dispatch import Op, resolved
from autodist.core.op import named_by, parameters_of
from autodist.core.tensor import Tensor, ignores_no_grad, in_place_of, meta_only
from autodist.layout.dtypes import is_inexact
from autodist.ops.array.creation import zeros_like
from autodist.ops.array.elementwise import add, astype
from autodist.ops.array.shape import broadcast_like
from autodist.transforms.func.custom import Beneath, Custom, Values, apply_function, call_custom
from autodist.transforms.func.levels import Level, as_differentiation
from autodist.transforms.func.reverse import linearized, linearized_op

Tangents = Sequence[Tensor | None]


class Forward(Level):
    name = "jvp"

    def tangent(self, x: Any) -> Tensor | None:
        tangent = x._data.tangent if self.owns(x) and x._node is not None else None
        if isinstance(tangent, Custom):  # which has made `x`, and does not know its slope
            raise tangent.without_higher_gradients()
        return tangent

    def dual(self, y: Any, tangent: Tensor | None) -> Any:
        if tangent is None or not is_inexact(y.dtype):
            return y
        return self.wrap(y, tangent=_fitted(tangent, y))

    def op(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        primals, tangents = list(map(self.unwrap, operands)), list(map(self.tangent, operands))
        needed = [each is not None for each in tangents]
        if any(needed) and op.expansion is not None:
            return op.expanded(operands, attrs)
        step = resolved(current(), op, primals, attrs, needed) if any(needed) else None
        with self.beneath(), as_differentiation():
            if step is None or step.recipe is None:
                return op(*primals, **attrs)
            tangents = [each if need else None for each, need in zip(tangents, step.needed)]
            outputs, found = _with_tangents(op, primals, tangents, attrs)
            duals = [self.dual(*pair) for pair in zip(outputs, [*found, *[None] * len(outputs)])]
        return duals[0] if op.outputs == "out" else tuple(duals)


Forward.handles(applied)(apply_function)
Forward.handles(ignores_no_grad)(lambda _: True)


@Forward.handles(in_place_of)
def _in_place_of(level: Forward, x: Tensor, value: Tensor) -> Tensor:
    with level.beneath():
        inner = in_place_of(level.unwrap(x), level.unwrap(value))
    return level.dual(inner, level.tangent(value))


@Forward.handles(call_custom)
def _custom(level: Forward, custom: Custom, args: Values) -> Values:
    primals, tangents = list(map(level.unwrap, args)), list(map(level.tangent, args))
    custom, wanted = Beneath(level, custom), [each is not None for each in tangents]
    with level.beneath():
        results = call_custom(custom, primals)
        if not any(wanted):
            return results
        floats = [n for n, y in enumerate(results) if _is_inexact(y) and custom.has_gradient(n)]
        live = [position for position in floats if not custom.is_private(position)]

        def pull(*given: Tensor) -> Values:
            grads = dict(zip(live, given))
            listed = [grads.get(position) for position in range(len(results))]
            return custom.pull(primals, results, listed, wanted)

        with as_differentiation():
            if (found := custom.push(primals, results, tangents)) is None:
                outputs = [results[position] for position in live]
                by_position = dict(zip(live, _transposed(custom.name, pull, outputs, tangents)))
                found = [by_position.get(position) for position in range(len(results))]
            duals = [level.dual(*pair) for pair in zip(results, found)]
    for position in set(floats) - set(live):
        duals[position] = level.wrap(results[position], tangent=custom)
    return duals


def _is_inexact(y: Any) -> bool:
    return isinstance(y, Tensor) and is_inexact(y.dtype)


def _fitted(tangent: Tensor, y: Tensor) -> Tensor:
    tangent = astype(tangent, y.dtype, copy=False)
    return tangent if tangent.shape == y.shape else broadcast_like(tangent, y)


def _transposed(
    name: str, pull: Callable[..., Values], outputs: Sequence[Tensor], tangents: Tangents
) -> Tangents:
    """`pull` is linear, so its own VJP, at any point, takes the tangents to those of `outputs`."""
    zeros = [zeros_like(y) for y in outputs]
    refusal = (
        f"jvp: the backward of {name} reads its gradient's values, so no tangent follows from it; "
        "write it in ops, or give the Function a static jvp(ctx, *tangents)."
    )
    grads, push = linearized(pull, zeros, retain=False, refusal=refusal)
    return push(
        [None if t is None or g is None else _fitted(t, g) for t, g in zip(tangents, grads)]
    )


def _with_tangents(
    op: Op, primals: list[Any], tangents: Tangents, attrs: dict[str, Any]
) -> tuple[Sequence[Tensor], Tangents]:
    """Most ops need no transposing, which costs as much as a backward pass."""
    names = op.operand_names(len(primals))
    if op.is_elementwise and all(x.dtype.kind != "c" for x in primals if isinstance(x, Tensor)):
        out = op(*primals, **attrs)
        if out.dtype.kind != "c":
            return [out], [_diagonal(op, dict(zip(names, primals), out=out), tangents, attrs)]
    if op.bilinear and any(each is not None for each in tangents[:2]):
        x, y, *bias = primals
        bias, terms = list(tangents[2:]), []
        for pair in ((tangents[0], y), (x, tangents[1])):
            if not any(each is None for each in pair):
                terms.append(op(*pair, *bias, **attrs))
                bias = [None] * len(bias)
        return [op(*primals, **attrs)], [reduce(add, terms)]
    if _is_linear(op, names):
        aside = op.aside.split()
        moved = [
            x if name in aside else _or_zero(t, x) for name, x, t in zip(names, primals, tangents)
        ]
        return [op(*primals, **attrs)], [op(*moved, **attrs)]
    varied = [position for position, each in enumerate(tangents) if each is not None]
    outputs, pull = linearized_op(op, primals, attrs, varied, retain=True)
    live = outputs[: op.differentiable]
    return outputs, _transposed(
        op.name, lambda *grads: pull(grads), live, [tangents[n] for n in varied]
    )


def _diagonal(
    op: Op, values: dict[str, Any], tangents: Tangents, attrs: dict[str, Any]
) -> Tensor | None:
    """An elementwise op's Jacobian is its own transpose."""
    out, terms = values["out"], []
    metas = {f"{n}_meta": meta_only(x._spec) for n, x in values.items() if isinstance(x, Tensor)}
    given = dict(zip(values, tangents))
    for key, vjp in op.vjp.items():
        for position, name in enumerate(owners := key.split()):
            if (tangent := given[name]) is not None:
                found = vjp(
                    **named_by(vjp, {**attrs, **values, **metas, "g": _fitted(tangent, out)})
                )
                terms.append(found[position] if len(owners) > 1 else found)
    terms = [each for each in terms if each is not None]
    return reduce(add, terms) if terms else None


def _is_linear(op: Op, names: Sequence[str]) -> bool:
    """Whether sums pass through it, and no VJP reads a value that could have a tangent."""
    varied = {*names, *op.outputs.split()} - set(op.aside.split())
    read = {name for vjp in op.vjp.values() for name in parameters_of(vjp)}
    owners = {name for key in op.vjp for name in key.split()}
    return bool(op.linear) and not op.scales and not varied & read and varied == {*owners, "out"}


def _or_zero(tangent: Tensor | None, x: Any) -> Any:
    if tangent is not None:
        return tangent
    return zeros_like(x) if isinstance(x, Tensor) else x and 0


def pushed(
    function: Callable[..., Sequence[Any]], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[list[Any], list[Tensor | None]]:
    """`function(*primals)`, and each result's tangent."""
    level = Forward()
    inputs = [level.dual(x._snapshot(), t._snapshot()) for x, t in zip(primals, tangents)]
    outputs = level.run(function, inputs)
    return list(map(level.released, outputs)), [level.released(level.tangent(y)) for y in outputs]
