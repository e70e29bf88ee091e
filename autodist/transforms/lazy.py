"""Defers making tensors until they are used, by when they have been placed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from autodist.core.context import current, setting
from autodist.core.dispatch import Op
from autodist.core.op import named_by
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.distributed.placing import laid_as
from autodist.plan.signature import Signature

_SLOT: Any = vars(Tensor)["_data"]


class _Call(NamedTuple):
    """An op that has not run. Its tensor operands are plain, or calls themselves."""

    op: Op
    operands: Sequence[Any]
    attrs: Mapping[str, Any]
    spec: Spec


class Deferred(Tensor):
    """A tensor whose buffer slot holds a `_Call`. Reading `_data` makes the part, with no
    communication, and turns the tensor into an ordinary one, so that the others pay nothing."""

    __slots__ = ()

    @property
    def _data(self) -> Any:
        with setting(interceptor=None, tracer=None, op_observers=[], grad_enabled=False):
            self._data = data = _made(_SLOT.__get__(self), self._spec, {})._data
        return data

    @_data.setter
    def _data(self, data: Any) -> None:
        self.__class__ = type(self).__bases__[0]
        self._data = data

    def _lend(self, other: Tensor) -> None:
        _defer(other, _SLOT.__get__(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Tensor = object.__new__(type(self).__bases__[0])
        Tensor.__init__(twin, None, self._spec, self._fingerprint)
        self._lend(twin)
        twin.requires_grad = self.requires_grad
        return twin


@cache
def _deferred_kind(kind: type[Tensor]) -> type:
    return Deferred if kind is Tensor else type(kind.__name__, (kind, Deferred), {"__slots__": ()})


def _defer(x: Tensor, call: _Call) -> Tensor:
    _SLOT.__set__(x, call)
    if not isinstance(x, Deferred):
        x.__class__ = _deferred_kind(x.__class__)  # type: ignore[arg-type]
    return x


def _made(call: _Call, spec: Spec, memo: dict[Any, Tensor]) -> Tensor:
    """The call's result as `spec`. Through elementwise ops, only this rank's part is computed."""
    if (id(call), spec) not in memo:
        op, operands, attrs = call.op, call.operands, call.attrs
        specs = [x.spec if isinstance(x, _Call) else getattr(x, "_spec", None) for x in operands]
        if op.forwards or op.name == "detach":
            result = _made(operands[0], spec, memo)
        elif not any(specs):
            result = op(*operands, **{**attrs, "spec": spec.reduced})
        else:
            cut = _is_elementwise(call, specs)
            made = [
                _made(
                    x,
                    spec.reduced.but(dtype=x.spec.dtype)
                    if cut and x.spec.shape == spec.shape
                    else x.spec,
                    memo,
                )
                if isinstance(x, _Call)
                else x
                for x in operands
            ]
            result = op(*made, **attrs)
        memo[id(call), spec] = laid_as(result, spec)
    return memo[id(call), spec]


def _is_elementwise(call: _Call, specs: Sequence[Spec | None]) -> bool:
    rule = call.op.rule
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


def _intercept(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    target = attrs.get("spec")
    defers = (
        op.outputs == "out"
        and (any(isinstance(x, Deferred) for x in tensors) if tensors else target is not None)
        and all(spec.mesh is None for spec in [x._spec for x in tensors] + [target] if spec)
        and not (current().grad_enabled and any(x.requires_grad for x in tensors))
    )
    with setting(interceptor=None):
        if not defers:
            return op(*operands, **attrs)
        blanks = [
            Tensor(None, x._spec.but(hollow=True), x._fingerprint) if isinstance(x, Tensor) else x
            for x in operands
        ]
        blank = op(
            *blanks, **(attrs if target is None else {**attrs, "spec": target.but(hollow=True)})
        )
    spec = blank._spec.but(hollow=False)
    call = _Call(op, [_snapshot(x) for x in operands], attrs, spec)
    return _defer(Tensor(None, spec, blank._fingerprint), call)


def _snapshot(x: Any) -> Any:
    if isinstance(x, Deferred):
        return _SLOT.__get__(x)
    return Tensor(x._data, x._spec, x._fingerprint) if isinstance(x, Tensor) else x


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
    with setting(interceptor=_intercept):
        yield
