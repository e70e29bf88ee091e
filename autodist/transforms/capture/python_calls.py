"""A `Function` or a `local_map` in a program: one instruction, which calls it on every replay.

The trace needs only the specs of its results. Tracing it on the side gives them, unless it reads
values or local parts. It is then rehearsed: run on made-up values, in a world that sends nothing.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from autodist.autograd.function import Function, applied
from autodist.autograd.mapping import run_on_parts
from autodist.backend import backend_for
from autodist.core.context import Context, Modes, acting_as, current, setting
from autodist.core.interpreters import Interpreter
from autodist.core.journal import leaving_no_trace
from autodist.core.tensor import Tensor, needs_gradient
from autodist.core.trees import Tree, flatten_result, mapped, tensors_in, unflatten
from autodist.core.world import share
from autodist.layout.dtypes import is_inexact
from autodist.layout.split import box_shape
from autodist.transforms.capture.graph import Instruction, Region, Value
from autodist.transforms.capture.symbols import NotTraceable, Unrepeatable
from autodist.transforms.capture.tracer import Tracer
from autodist.transforms.capture.watch import Watch

Outcome = tuple[Tree, list[Value]]


class _Gap:
    """Where a tensor stood among the arguments."""


class PythonCall:
    def __init__(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._name, self.fn, self._autocast = name, fn, current().modes.autocast
        self.arguments = mapped(lambda _: _Gap(), (args, kwargs))
        self.expected: Outcome

    def __repr__(self) -> str:
        return self._name

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tree, list[Tensor]]:
        results: list[Tensor] = []
        given = iter(tensors)
        args, kwargs = mapped(lambda _: next(given), self.arguments, _Gap)
        with setting(autocast=self._autocast):
            result = self.fn(*args, **kwargs)
        return flatten_result(f"to_static: {self}", result, results), results

    def outcome(self, tensors: Sequence[Tensor]) -> Outcome:
        """The types of the results, from a run that uses up none of NumPy's or Python's draws."""
        states = random.getstate(), np.random.get_state()
        try:
            tree, results = self.run(tensors)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return tree, [Value(y._spec, y.requires_grad) for y in results]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        (tree, results), (expected, values) = self.run(tensors), self.expected
        if tree != expected or any(y._spec is not v.spec for y, v in zip(results, values)):
            found = unflatten(tree, (y._spec for y in results))
            raise RuntimeError(
                f"to_static: {self} returned {found}, but was traced as returning "
                f"{unflatten(expected, (v.spec for v in values))}; only the values of tensors may "
                "depend on data, so call it outside to_static."
            )
        return results


class _Offered(BaseException):
    """Ends a peer's rehearsal, once it has shown what it would share."""


class _Rehearsal(Interpreter):
    """One rank's run on made-up values. To learn its peers' sizes, it rehearses them too."""

    def __init__(self, call: PythonCall, inputs: Sequence[Value], offers: dict[Any, Any]) -> None:
        self._call, self._inputs, self._offers = call, inputs, offers
        self._taping = current().modes.grad_enabled
        self._numbers, self._last = itertools.count(), -1

    def outcome(self, rank: int) -> Outcome:
        context = Context(rank, current().size)
        context.modes = Modes(self._taping, (self,))
        with acting_as(context), leaving_no_trace(), np.errstate(all="ignore"):
            return self._call.outcome([_made_up(value, rank) for value in self._inputs])

    def shared(self, what: str, group: tuple[int, ...], value: Any) -> list[Any]:
        number = next(self._numbers)
        self._offers[current().rank, number] = value
        if number == self._last:
            raise _Offered
        for peer in group:
            if (peer, number) not in self._offers:
                other = _Rehearsal(self._call, self._inputs, self._offers)
                other._taping, other._last = self._taping, number
                with suppress(_Offered):
                    other.outcome(peer)
        return [self._offers.get((peer, number), value) for peer in group]


_Rehearsal.handles(share)(_Rehearsal.shared)


def _made_up(value: Value, rank: int) -> Tensor:
    spec, part = value.spec, None
    assert spec is not None
    if spec.holds(rank) and not spec.hollow:
        shape = box_shape(spec.box(rank))
        # Positive and distinct floats suit most formulas, and 0 is an index of anything.
        values = np.random.default_rng(0).uniform(0.25, 0.75, shape) * is_inexact(spec.dtype)
        part = backend_for(spec.device).from_host(np.asarray(values, spec.storage))
    x = Tensor(part, spec, spec.digest)
    x.requires_grad = value.needs_grad
    return x


def _record(tracer: Tracer, call: PythonCall, tensors: list[Tensor], known: Outcome | None) -> Any:
    operands = list(map(tracer.operand, tensors))
    try:
        call.expected = known or _Rehearsal(call, operands, {}).outcome(current().rank)
    except Exception as error:
        raise Unrepeatable(
            f"to_static: {call} failed on the made-up values from which a trace learns the shapes "
            "of its results. Pass it every tensor as an argument, or call it outside."
        ) from error
    for _, watch in tracer.watches:
        watch.settle()  # what a call changes itself, a replay changes too
    tracer.watches.append((str(call), Watch([call.fn, call.arguments])))
    tree, results = call.expected
    taped = current().modes.grad_enabled
    outputs = tracer.record(Instruction("python", operands, results, {"call": call}, taped))
    return unflatten(tree, iter(outputs))


@Tracer.handles(applied)
def _function(tracer: Tracer, function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    tensors, known = tensors_in((args, kwargs)), None
    tracer.check_watches()
    itself = partial(applied.__wrapped__, function)  # type: ignore[attr-defined]
    with suppress(NotTraceable), tracer.inside(Region()), leaving_no_trace():
        aside = PythonCall(function.__name__, itself, args, kwargs)
        values = [Value(x._spec, x.requires_grad) for x in tensors]
        known = aside.outcome(list(map(tracer.tensor_for, values)))
    if known and not any(map(needs_gradient, tensors)):
        return itself(*args, **kwargs)  # its ops are all that there is to it
    call = PythonCall(function.__name__, partial(applied, function), args, kwargs)
    return _record(tracer, call, tensors, known)


@Tracer.handles(run_on_parts)
def _local_map(tracer: Tracer, fn: Any, mesh: Any, outs: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer.check_watches()
    name = f"local_map({getattr(fn, '__name__', type(fn).__name__)})"
    call = PythonCall(name, partial(run_on_parts, fn, mesh, outs), args, kwargs)
    return _record(tracer, call, tensors_in((args, kwargs)), None)
