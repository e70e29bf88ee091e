"""Defers making tensors until they are used, by when they have been placed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from autodist.core.context import Modes, current, observing, resuming, setting
from autodist.core.dispatch import Op
from autodist.core.interpreters import Interpreter
from autodist.core.op import named_by
from autodist.core.tensor import Tensor, needs_gradient
from autodist.layout.spec import Spec, digest
from autodist.ops.array.creation import zeros
from autodist.ops.distributed.placing import laid_as
from autodist.plan.signature import Signature

_SLOT: Any = vars(Tensor)["_data"]


class _Call(NamedTuple):
    """An op that has not run. Its tensor operands are plain, or calls themselves."""

    op: "Op | _Absence"
    operands: Sequence[Any]
    attrs: Mapping[str, Any]
    spec: Spec


class _Absence(NamedTuple):
    """Stands for the op of a tensor that has no values. On the meta device none are needed."""

    message: str

    def made(self, spec: Spec) -> Tensor:
        if spec.device != "meta":
            raise RuntimeError(self.message)
        return laid_as(zeros(spec.shape, spec.dtype, device="meta"), spec)


class Deferred(Tensor):
    """A tensor whose buffer slot holds a `_Call`. Reading `_data` makes the part, with no
    communication, and turns the tensor into an ordinary one, so that the others pay nothing."""

    __slots__ = ()
    _is_made = False

    @property
    def _data(self) -> Any:
        with resuming(Modes(grad_enabled=False), current().stream), observing(op_observers=[]):
            self._data = data = _made(_SLOT.__get__(self), self._spec, {})._data
        return data

    @_data.setter
    def _data(self, data: Any) -> None:
        self.__class__ = self._kind()  # type: ignore[assignment]
        self._data = data

    def _lend(self, other: Tensor) -> None:
        _defer(other, _SLOT.__get__(self))

    def _kind(self) -> type[Tensor]:
        return type(self).__bases__[0]


@cache
def _deferred_kind(kind: type[Tensor]) -> type:
    return Deferred if kind is Tensor else type(kind.__name__, (kind, Deferred), {"__slots__": ()})


def _defer(x: Tensor, call: _Call) -> Tensor:
    _SLOT.__set__(x, call)
    if not isinstance(x, Deferred):
        x.__class__ = _deferred_kind(x.__class__)  # type: ignore[arg-type]
    return x


def absent(spec: Spec, message: str) -> Tensor:
    """A tensor that can be placed and loaded into. Until then, using it raises `message`."""
    return _defer(Tensor(None, spec, digest(message)), _Call(_Absence(message), (), {}, spec))


def _made(call: _Call, spec: Spec, memo: dict[Any, Tensor]) -> Tensor:
    """The call's result as `spec`. Through elementwise ops, only this rank's part is computed."""
    if (id(call), spec) in memo:
        return memo[id(call), spec]
    op, operands, attrs = call.op, call.operands, call.attrs
    specs = [x.spec if isinstance(x, _Call) else getattr(x, "_spec", None) for x in operands]
    if isinstance(op, _Absence):
        result = op.made(spec)
    elif (op.forwards and operands[0].spec.shape == spec.shape) or op.name == "detach":
        result = _made(operands[0], spec, memo)
    elif not any(specs):
        result = op(*operands, **{**attrs, "spec": spec.reduced})
    else:
        is_elementwise, made = _is_elementwise(op, call, specs), []
        for x in operands:
            if isinstance(x, _Call):
                is_cut = is_elementwise and x.spec.shape == spec.shape
                x = _made(x, spec.reduced.but(dtype=x.spec.dtype) if is_cut else x.spec, memo)
            made.append(x)
        result = op(*made, **attrs)
    memo[id(call), spec] = laid_as(result, spec)
    return memo[id(call), spec]


def _is_elementwise(op: Op, call: _Call, specs: Sequence[Spec | None]) -> bool:
    rule = op.rule
    signature = rule and rule(*specs, **named_by(rule, call.attrs))
    if not isinstance(signature, Signature) or signature.windows or signature.whole:
        return False
    dims = list(range(call.spec.ndim))
    return (
        signature.shapes is None
        and list(signature.outputs[0]) == dims
        and all(
            factor is None or factor == dim
            for factors in signature.inputs
            for dim, factor in enumerate(factors, len(dims) - len(factors))
        )
    )


class _Lazy(Interpreter):
    """Puts off the ops that make plain tensors from nothing, and those that read their results."""

    def op(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        target = attrs.get("spec")
        defers = (
            op.outputs == "out"
            and (any(isinstance(x, Deferred) for x in tensors) if tensors else target is not None)
            and all(spec.mesh is None for spec in [x._spec for x in tensors] + [target] if spec)
            and not any(map(needs_gradient, tensors))
        )
        if not defers:
            return super().op(op, operands, attrs)
        hollow = attrs if target is None else {**attrs, "spec": target.but(hollow=True)}
        with setting(interpreters=()):
            blank = op(*map(_hollowed, operands), **hollow)
        spec = blank._spec.but(hollow=False)
        call = _Call(op, list(map(_as_operand, operands)), attrs, spec)
        return _defer(Tensor(None, spec, blank._fingerprint), call)


def _hollowed(x: Any) -> Any:
    return Tensor(None, x._spec.but(hollow=True), x._fingerprint) if isinstance(x, Tensor) else x


def _as_operand(x: Any) -> Any:
    """What a `_Call` keeps of `x`, so that a later write into `x` does not reach it."""
    if isinstance(x, Deferred):
        return _SLOT.__get__(x)
    return x._snapshot()._join(None) if isinstance(x, Tensor) else x


@contextmanager
def lazy_init() -> Iterator[None]:
    """Modules built inside take no memory. A rank makes only its own part of each parameter, as
    it lies when it is first used, with exactly the values that eager construction gives.

    Run initialisers inside the context too: outside, they fill the whole parameter at once.

    >>> import autodist as ad
    >>> with ad.nn.lazy_init():
    ...     huge = ad.nn.Linear(10**6, 10**6)
    >>> huge.weight.shape
    (1000000, 1000000)
    """
    with _Lazy().pushed():
        yield
