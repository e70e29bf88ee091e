"""`while_loop`, eager and traced."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autodist.core.context import current
from autodist.core.interpreters import primitive
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.array.creation import to_tensor
from autodist.ops.distributed.placing import laid_as
from autodist.transforms.capture.graph import Instruction, Region, Value
from autodist.transforms.capture.predicates import Judge, checked_predicate
from autodist.transforms.capture.symbols import Unassigned, alias
from autodist.transforms.capture.tracer import Tracer

Fn = Callable[..., Any]


def while_loop(cond: Fn, body: Fn, loop_vars: Sequence[Any]) -> tuple[Tensor, ...]:
    """Replaces the variables by `body(*variables)` while `cond(*variables)` holds.

    It is differentiable, and `to_static` captures it. Every rank must call it. A variable keeps
    its shape and dtype, and a changed layout is resharded back. One that starts as None takes
    them from the body, which must assign it before anything reads it.

    >>> import autodist as ad
    >>> x = ad.to_tensor(3.0, stop_gradient=False)
    >>> trips, power = ad.while_loop(lambda i, p: p < 50, lambda i, p: (i + 1, p * x), [0, 1.0])
    >>> trips.item(), power.item(), ad.grad(power, x)[0].item()
    (4, 81.0, 108.0)
    """
    if not (callable(cond) and callable(body)):
        raise TypeError("while_loop: cond and body must be functions of the loop variables.")
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise TypeError(
            f"while_loop: loop_vars is {loop_vars!r}; give a list of one or more initial values."
        )
    return named_loop(cond, body, loop_vars, _names(body, len(loop_vars)))


def named_loop(
    cond: Fn, body: Fn, initial: Sequence[Any], names: Sequence[str]
) -> tuple[Tensor, ...]:
    variables = [Unassigned(n) if x is None else _tensor(x, n) for x, n in zip(initial, names)]
    specs = [None if isinstance(x, Unassigned) else x._spec for x in variables]
    return tuple(_loop(cond, body, variables, specs, names))


@primitive
def _loop(
    cond: Fn, body: Fn, variables: list[Tensor], specs: list[Spec | None], names: Sequence[str]
) -> list[Tensor]:
    judge = Judge()
    while judge(checked_predicate("while_loop", cond(*map(alias, variables)))):
        variables = _trip(body, variables, specs, names)
    return list(map(alias, variables))


def _names(body: Fn, count: int) -> list[str]:
    """The variables are named after the body's parameters."""
    try:
        parameters = list(inspect.signature(body).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    return [names[i] if i < len(names) else f"loop_vars[{i}]" for i in range(count)]


def _tensor(value: Any, name: str) -> Tensor:
    try:
        return value if isinstance(value, Tensor) else to_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"while_loop: variable {name!r} got a {type(value).__name__} that makes no tensor; "
            "give each variable one tensor, array or number."
        ) from error


def _trip(
    body: Fn, variables: Sequence[Tensor], specs: list[Spec | None], names: Sequence[str]
) -> list[Tensor]:
    """Runs the body, and lays its results out as `specs`, which it completes."""
    results = body(*map(alias, variables))
    if not isinstance(results, list | tuple):
        results = [results]
    if len(results) != len(variables):
        raise ValueError(
            f"while_loop: the body returned {len(results)} values for the {len(variables)} "
            f"variables {', '.join(names)}; return each of them, in order."
        )
    laid = []
    for position, (result, name) in enumerate(zip(results, names)):
        x = _tensor(result, name)
        if not isinstance(x, Unassigned):
            spec = specs[position] = _kept_spec(specs[position] or x._spec, x._spec, name)
            x = laid_as(x, spec)
        laid.append(x)
    return laid


def _kept_spec(old: Spec, new: Spec, name: str) -> Spec:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(
            f"while_loop: variable {name!r} is {old.dtype}{list(old.shape)}, but the body returned "
            f"{new.dtype}{list(new.shape)}; a variable keeps its shape and dtype, so start it "
            "with these, or as None."
        )
    # Ranks outside the mesh cannot hold the value, so the variable cannot stay plain.
    if old.mesh is None and new.mesh is not None and len(new.mesh._ranks) < current().size:
        return new.whole
    return old


@Tracer.handles(_loop)
def _record(
    tracer: Tracer,
    cond: Fn,
    body: Fn,
    variables: Sequence[Tensor],
    specs: list[Spec | None],
    names: Sequence[str],
) -> list[Tensor]:
    """Traces the body until the variables' types stop changing, and keeps the last trace."""
    types = [
        Value(None, optional=True, name=name)
        if isinstance(x, Unassigned)
        else replace(tracer.value_of(x), name=name)
        for x, name in zip(variables, names)
    ]
    skipped = len(tracer.skipped)
    while True:
        del tracer.skipped[skipped:]
        trip, discovering = Region(list(map(replace, types))), None in specs
        tracer.discovering += discovering
        try:
            with tracer.inside(trip):
                results = _trip(body, list(map(tracer.tensor_for, trip.arguments)), specs, names)
                trip.results = list(map(tracer.value_of, results))
        finally:
            tracer.discovering -= discovering
        types = [
            Value(spec, old.needs_grad or new.needs_grad, old.optional or new.optional, old.name)
            for spec, old, new in zip(specs, types, trip.results)
        ]
        if list(map(vars, types)) == list(map(vars, trip.arguments)):
            break
    if tracer.skipped and not tracer.discovering:
        raise tracer.skipped.pop()
    test = Region(list(map(replace, types)))
    with tracer.inside(test):
        verdict = cond(*map(tracer.tensor_for, test.arguments))
        test.results = [tracer.operand(checked_predicate("while_loop", verdict))]
    if not isinstance(verdict, Tensor) and verdict:
        raise ValueError(
            f"while_loop: cond returned {verdict!r}, which is no tensor, so the captured loop "
            "would never end; compute it from the loop variables."
        )
    initial = [
        tracer.placeholder(replace(kind, name=x._name))  # type: ignore[attr-defined]
        if isinstance(x, Unassigned) or kind.spec is None
        else tracer.value_of(laid_as(x, kind.spec))
        for x, kind in zip(variables, types)
    ]
    return tracer.record(Instruction("while_loop", initial, types, regions=[test, trip]))
