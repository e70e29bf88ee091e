"""Batching as a level: a wrapper has the shape of one sample, and holds all of them along dim 0."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autodist.autograd.function import Function, applied
from autodist.core.context import current, setting
from autodist.core.decide import Token, decide, scalar_token
from autodist.core.dispatch import OPS, Op
from autodist.core.rng import next_key
from autodist.core.tensor import Placeholder, Tensor, in_place_of, needs_gradient
from autodist.layout.spec import Spec
from autodist.ops import moveaxis, stack, unstack
from autodist.ops.array.reduction_ops import sum_over
from autodist.ops.distributed.placing import laid_as, reduced
from autodist.transforms.func.custom import Around, Custom, Values, apply_function, call_custom
from autodist.transforms.func.levels import Level, each_output, outputs_of
from autodist.transforms.func.lifting import (
    Derived,
    Flags,
    of_one_sample,
    over_samples,
    shifted,
    takes_samples,
    with_samples,
)
from autodist.transforms.func.reverse import linearized_op
from autodist.transforms.func.rewrites import REWRITES, Call, aligned, indexing


class _Moved(Placeholder):
    """A reshard of many tensors, which under vmap is done as it starts."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        self.results = results


class Batching(Level):
    """`like` is the first mapped input, whose cut the samples of other tensors take."""

    name, is_readable = "vmap", False

    def __init__(self, like: Spec, randomness: str) -> None:
        self.size, self._like, self.randomness = like.shape[0], like, randomness
        self.own_keys: set[int] = set()
        """The keys with which each sample draws numbers of its own."""
        self.spoilt: list[Spec] = []
        """The tensors from outside into which the samples' own values have been written."""
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def why_unreadable(self) -> str:
        if self not in current().modes.interpreters:
            return super().why_unreadable()
        return (
            "vmap: this tensor has a value for each sample, so it cannot be read, nor decide a "
            "branch or a shape. Use where(), or return it from the function."
        )

    def wrap(self, inner: Tensor, spec: Spec | None = None, tangent: Any = None) -> Tensor:
        if inner.ndim == 1 and inner._spec.layout.partial:  # a 0-d tensor is never Partial
            inner = reduced(inner)
        return super().wrap(inner, spec or of_one_sample(inner._spec))

    def spread(self, x: Any) -> Any:
        """All the samples of `x`, be they all the same. Call it outside the level."""
        if self.owns(x) or not isinstance(x, Tensor):
            return self.unwrap(x)
        cuts = self._lifted(x._spec, self._like).layout.dims if x._spec.mesh else ()
        return OPS["broadcast_to"](x, shape=(self.size, *x.shape), cuts=cuts)

    def _lifted(self, spec: Spec, like: Spec) -> Spec:
        axes = like.layout.dims[0] if like.mesh is not None and like.mesh == spec.mesh else ()
        return with_samples(spec, self.size, axes)

    def op(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        flags = tuple(map(self.owns, operands))
        key = _key(op, operands)
        differs = key in self.own_keys
        if op.name == "finish_reshard" and isinstance(operands[0]._data, _Moved):
            return tuple(operands[0]._data.results)
        if op.name == "start_reshard" and any(flags):
            moved = _Moved([laid_as(x, spec) for x, spec in zip(operands, attrs["specs"])])
            return Tensor(moved, operands[0]._spec, 0)
        with self.beneath():
            if not (any(flags) or differs):
                result = op(*operands, **attrs)
                self._made.update({id(y): y for y in outputs_of(op, result)})
                return result
            if "spec" in attrs and not operands[1:] and flags[0]:
                return self._moved(op, self.unwrap(operands[0]), attrs["spec"])
            if differs and "spec" in attrs:
                return self.wrap(op(*operands, spec=self._lifted(attrs["spec"], self._like)))
            if differs and isinstance(op, Derived):
                return self._swapped(op, operands, key)
            if differs and not flags[0]:
                operands = [self.wrap(self.spread(operands[0])), *operands[1:]]
                flags = (True, *flags[1:])
            alike = key is not None and not differs
            result = self._batched(op, operands, attrs, flags, alike)
            return each_output(op, result, self.wrap)

    def _swapped(self, op: Derived, operands: Sequence[Any], key: Any) -> Any:
        """An inner level's samples draw alike, and this one's each their own. A draw differs only
        along its op's own dims, so these samples join the op first, and those go around it."""
        around = Batching(next(x._spec for x, flag in zip(operands, op.flags) if flag), "same")
        within = Batching(self._like, "different")
        within.own_keys.add(key)
        given = []
        for x, flag in zip(operands, op.flags):
            if not isinstance(x, Tensor):
                given.append(x)
            elif flag:
                given.append(within.wrap(around.wrap(moveaxis(self.spread(x), 0, 1))))
            else:
                given.append(within.wrap(self.spread(x)))
        with around.pushed(), within.pushed():
            result = op.original(*given, **dict(op.items))
        return each_output(
            op, result, lambda y: self.wrap(moveaxis(around.unwrap(within.unwrap(y)), 0, 1))
        )

    def _moved(self, op: Op, x: Tensor, spec: Spec) -> Tensor:
        """A sample's layout says nothing of the samples' dim, which stays as it is cut."""
        source = x._spec
        if spec.mesh is None and source.mesh is not None and source.layout.dims[0]:
            whole = of_one_sample(source).but(layout=None)
            return self.wrap(op(x, spec=self._lifted(whole, source)), spec)
        return self.wrap(op(x, spec=self._lifted(spec, source)), spec)

    def _batched(
        self, op: Op, operands: Sequence[Any], attrs: dict[str, Any], flags: Flags, alike: bool
    ) -> Any:
        inner = list(map(self.unwrap, operands))
        tokens = tuple(map(_token, operands))
        items = tuple(attrs.items())
        # It also raises what is wrong with the call, in one sample's shapes.
        decision = decide(op, tokens, items)
        shape = decision.outputs[0].shape
        rewrite = indexing if "pattern" in attrs else REWRITES.get(op.name)
        if (
            rewrite
            and (result := rewrite(Call(op, inner, flags, self.size, shape), **attrs)) is not None
        ):
            return result
        if op.is_elementwise and not alike:
            return op(
                *(aligned(x, len(shape)) if flag else x for x, flag in zip(inner, flags)), **attrs
            )
        if decision.signature is None and not attrs:  # it leaves its operands as they lie
            return op(*map(self.spread, operands))
        if decision.signature is None:
            return self._one_by_one(op, operands, attrs)
        if not alike:
            every = tuple(isinstance(x, Tensor) for x in operands)
            for chosen in (flags, every):
                if takes_samples(op, tokens, items, chosen):
                    given = [self.spread(x) if flag else x for x, flag in zip(operands, chosen)]
                    return op(*given, **shifted(attrs, self.size))
        scalars = tuple(None if isinstance(each, Spec) else each for each in tokens)
        derived = over_samples(op, scalars, items, flags, decision.outputs[0].device, alike)
        if not any(map(needs_gradient, inner)) or not (op.vjp or op.expansion):
            return derived(*inner, of=items)
        results = call_custom(_OfDerived(self, op, attrs, flags, derived), inner)
        return results[0] if op.outputs == "out" else tuple(results)

    def _one_by_one(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """For the few ops that fix their own layouts, such as `to_local`."""
        columns = [
            unstack(self._with_all_samples(self.unwrap(x))) if self.owns(x) else [x] * self.size
            for x in operands
        ]
        results = [outputs_of(op, op(*sample, **attrs)) for sample in zip(*columns)]
        stacked = tuple(map(stack, zip(*results)))
        return stacked[0] if op.outputs == "out" else stacked

    def _with_all_samples(self, x: Tensor) -> Tensor:
        return laid_as(x, with_samples(of_one_sample(x._spec), self.size))

    def is_from_outside(self, x: Tensor) -> bool:
        return not self.owns(x) and id(x) not in self._made

    def left_in(self, x: Tensor, old: Tensor) -> Tensor:
        self.spoilt.append(old._spec)
        return old


def _key(op: Op, operands: Sequence[Any]) -> Any:
    """The key with which this call draws random numbers, or None if it draws none."""
    if "key skip" not in op.operands:
        return None
    named = dict(zip(op.operand_names(len(operands)), operands))
    return None if named.get("p") == 0 else named["key"]


def _token(x: Any) -> Token:
    if isinstance(x, Tensor):
        return x._spec
    return None if x is None else scalar_token(x)


@Batching.handles(next_key)
def _next_key(level: Batching) -> int:
    if level.randomness == "error":
        raise RuntimeError(
            'vmap: the function draws random numbers; pass randomness="different" for each sample '
            'to have its own, or "same" for all to share them.'
        )
    with level.beneath():
        key = next_key()
    if level.randomness == "different":
        level.own_keys.add(key)
    return key


@Batching.handles(in_place_of)
def _in_place_of(level: Batching, x: Tensor, value: Tensor) -> Tensor:
    with level.beneath():
        if not (level.owns(x) or level.owns(value)):
            return in_place_of(x, value)
        with setting(grad_enabled=True):  # spreading `x` must not take it off the tape
            old = level.spread(x)
        new = level.spread(value)
        return level.wrap(in_place_of(old, new), value._spec)


class _Mapped(Around):
    """A custom step on all the samples. Each of its results has them."""

    def __init__(self, level: Batching, custom: Custom, flags: Flags) -> None:
        super().__init__(custom)
        self._level, self._flags = level, flags

    def _wrapped(self, values: Values, flags: Any = None) -> list[Any]:
        pairs = zip(values, flags or [True] * len(values))
        return [self._level.wrap(x) if flag and isinstance(x, Tensor) else x for x, flag in pairs]

    def run(self, args: Values) -> Values:
        args = self._wrapped(args, self._flags)
        with self._level.pushed():
            results = self.custom.run(args)
        return list(map(self._level.spread, results))

    def pull(self, args: Values, results: Values, grads: Values, wanted: Sequence[bool]) -> Values:
        given = self._wrapped(args, self._flags), self._wrapped(results), self._wrapped(grads)
        with self._level.pushed():
            found = self.custom.pull(*given, wanted)
        return [
            g if g is None else _summed_to(self._level.spread(g), x, flag)
            for g, x, flag in zip(found, args, self._flags)
        ]

    def push(self, args: Values, results: Values, tangents: Values) -> Values | None:
        given = (
            self._wrapped(args, self._flags),
            self._wrapped(results),
            self._wrapped(tangents, self._flags),
        )
        with self._level.pushed():
            found = self.custom.push(*given)
        return found and list(map(self._level.spread, found))


def _summed_to(g: Tensor, x: Tensor, has_samples: bool) -> Tensor:
    """A gradient may have more leading dims than its tensor, which are to be summed."""
    spare = tuple(range(has_samples, g.ndim - x.ndim + has_samples))
    return sum_over(g, axes=spare, keepdims=False) if spare else g


class _OfOp(Custom):
    def __init__(self, op: Op, attrs: dict[str, Any]) -> None:
        self.name, self._op, self._attrs = op.name, op, attrs

    def has_gradient(self, position: int) -> bool:
        return self._op.expansion is not None or position < self._op.differentiable

    def pull(self, args: Values, results: Values, grads: Values, wanted: Sequence[bool]) -> Values:
        varied = [position for position, want in enumerate(wanted) if want]
        _, pull = linearized_op(self._op, args, self._attrs, varied, retain=False)
        found = dict(zip(varied, pull(grads)))
        return [found.get(position) for position in range(len(args))]


class _OfDerived(_Mapped):
    """A derived op, whose gradient is its own op's, mapped."""

    def __init__(
        self, level: Batching, op: Op, attrs: dict[str, Any], flags: Flags, derived: Op
    ) -> None:
        super().__init__(level, _OfOp(op, attrs), flags)
        self._derived, self._items = derived, tuple(attrs.items())

    def run(self, args: Values) -> Values:
        return outputs_of(self._derived, self._derived(*args, of=self._items))


class VmapInfo(NamedTuple):
    """What a `Function`'s static `vmap` is told."""

    batch_size: int
    randomness: str


@Batching.handles(applied)
def _applied(level: Batching, function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    rule = getattr(function, "vmap", None)
    if rule is None:
        return apply_function(level, function, *args, **kwargs)
    in_dims = tuple(0 if level.owns(x) else None for x in args)
    with level.beneath():
        if 0 not in in_dims:
            return applied(function, *args, **kwargs)
        info = VmapInfo(level.size, level.randomness)
        result, out_dims = rule(info, in_dims, *map(level.unwrap, args), **kwargs)

        def sample_of(y: Any, dim: int | None) -> Any:
            return y if dim is None else level.wrap(moveaxis(y, dim, 0))

        if not isinstance(result, tuple | list):
            return sample_of(result, out_dims)
        dims = out_dims if isinstance(out_dims, tuple | list) else [out_dims] * len(result)
        return tuple(sample_of(*pair) for pair in zip(result, dims, strict=True))


@Batching.handles(call_custom)
def _custom(level: Batching, custom: Custom, args: Values) -> Values:
    mapped = _Mapped(level, custom, tuple(map(level.owns, args)))
    with level.beneath():
        return mapped._wrapped(call_custom(mapped, list(map(level.unwrap, args))))


def mapped_over(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], randomness: str
) -> list[tuple[Any, bool]]:
    """`function` of the samples along dim 0. Each result comes with whether it has them."""
    like = next((x for x in inputs if x._spec.layout.dims[0]), inputs[0])
    level = Batching(like._spec, randomness)
    wrappers = [level.wrap(x._snapshot()) for x in inputs]
    before = [x._fingerprint for x in wrappers]
    outputs = level.run(function, wrappers)
    if level.spoilt:
        raise RuntimeError(
            "vmap: the function writes each sample's own values into one tensor from outside, "
            f"{level.spoilt[0]}. Pass that as a mapped argument; for a batch norm, use eval() or "
            "track_running_stats=False."
        )
    results = [(level.unwrap(y), level.owns(y)) for y in outputs]
    for x, wrapper, mark in zip(inputs, wrappers, before):
        if wrapper._fingerprint != mark:
            x.copy_(level.spread(wrapper))
    return results
