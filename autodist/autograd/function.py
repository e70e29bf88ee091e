"""Steps whose gradient the user writes."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from autodist.core.context import current, observing, setting
from autodist.core.interpreters import primitive
from autodist.core.node import Joint, Node, Outlet
from autodist.core.resolve import Step
from autodist.core.tape import TensorWrapper, saved
from autodist.core.tensor import Tensor, as_tensor, meta_only
from autodist.core.trees import tensors_in
from autodist.layout.dtypes import is_inexact
from autodist.layout.mesh import count_along
from autodist.layout.spec import Spec
from autodist.ops.array.creation import zeros_like
from autodist.ops.array.views import rebind
from autodist.plan.signature import broadcasts_to


class FunctionContext:
    """What `forward` hands to `backward`. It takes any other attribute too.

    Attributes:
        needs_input_grad: For each argument, whether its gradient is wanted.
        saved_tensors: In `backward`, what `save_for_backward` was given.
        saved_meta: What `save_meta` was given, without buffers.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.saved_meta: tuple[Any, ...] = ()
        self._saving: list[tuple[Tensor | None, TensorWrapper | None]] = []
        self._constants: tuple[Tensor, ...] = ()
        self._for_forward: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps these values, as they are now."""
        _require_tensors("save_for_backward", tensors)
        taped = any(self.needs_input_grad)
        self._saving = [(x, saved(x) if taped and x is not None else None) for x in tensors]

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """What `saved_tensors` has in `jvp`, if not what was saved for backward."""
        _require_tensors("save_for_forward", tensors)
        self._for_forward = tensors

    def save_meta(self, *tensors: Tensor | None) -> None:
        """Keeps the shape, dtype and layout of these tensors, and lets their buffers go."""
        _require_tensors("save_meta", tensors)
        self.saved_meta = tuple(x if x is None else meta_only(x._spec) for x in tensors)

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """These outputs get no gradient."""
        self._constants = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """`forward` has changed these inputs in place, and returns them."""
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None in place of zeros for an output that was not used."""
        self._materializes = value


def _require_tensors(name: str, values: Sequence[Any]) -> None:
    for position, value in enumerate(values):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(
                f"{name}: argument {position} is a {type(value).__name__}, not a tensor; keep it "
                "in an attribute of ctx."
            )


class Function:
    """A step with a gradient of your own. Write static `forward` and `backward`; call `apply`.

    Both see global tensors. A `backward` written in ops gets its collectives, and its gradients
    of any order, for free. With a static `setup_context(ctx, inputs, output)`, `forward` takes no
    `ctx`. Forward mode uses a static `jvp(ctx, *tangents)`, or else transposes `backward`.

    >>> import autodist as ad
    >>> class Cube(ad.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x * x * x
    ...     @staticmethod
    ...     def backward(ctx, g):
    ...         (x,) = ctx.saved_tensors
    ...         return 3 * x * x * g
    >>> x = ad.to_tensor(2.0, stop_gradient=False)
    >>> ad.grad(Cube.apply(x), x)[0].item()
    12.0
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns a tensor or a tuple. Nothing in it is taped."""
        raise NotImplementedError("a Function needs a static forward(ctx, ...); write one.")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """From each output's gradient, reduced and lying as that output, to a gradient or None
        for each positional argument. A gradient may lie in any layout, Partial included."""
        raise NotImplementedError("a Function needs a static backward(ctx, ...); write one.")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`, and puts `backward` on the tape."""
        nested = [arg for arg in args if not isinstance(arg, Tensor)]
        if any(map(_node_of, tensors_in([nested, kwargs]))):
            raise TypeError(
                f"{cls.__name__}.apply: a tensor that needs a gradient is in a list, a dict or a "
                "keyword, where it would get none; pass it as a positional argument of its own."
            )
        return applied(cls, *args, **kwargs)


@primitive
def applied(function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    node = _FunctionNode(function, args)
    with setting(grad_enabled=False):
        if hasattr(function, "setup_context"):
            result = node.watching(lambda _: function.forward(*args, **kwargs))
            function.setup_context(node.ctx, args, result)
        else:
            result = node.watching(function.forward, *args, **kwargs)
    if not any(node.parents):
        return result
    if isinstance(result, tuple | list):
        return tuple(node.tape(args, result))
    if not isinstance(result, Tensor):
        raise TypeError(
            f"{function.__name__}.forward returned a {type(result).__name__}; return a tensor, or "
            "a tuple with tensors."
        )
    return node.tape(args, [result])[0]


def _node_of(value: Any) -> Node | None:
    return value._node if isinstance(value, Tensor) and current().modes.grad_enabled else None


class _Untaped(Node):
    """A saved value that `forward` computed off the tape, so that its slope is not known."""

    __slots__ = ("owner",)

    def __init__(self, spec: Spec, owner: "_FunctionNode") -> None:
        self.order, self.spec, self.hooks = next(current().tape_order), spec, None
        self.parents, self.owner = owner.parents, owner.name

    def backward(self, grad: Any, wanted: Sequence[bool]) -> NoReturn:
        raise RuntimeError(
            f"{self.owner} has no higher gradients: it saves a {self.spec} that is neither an "
            "input nor an output. Save those, and work it out again in backward; save a mask as "
            "bool."
        )


class _FunctionNode(Joint):
    __slots__ = ("ctx", "distributed", "function", "opened", "own", "results", "saves")

    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        self.function, self.parents, self.hooks = function, list(map(_node_of, args)), None
        self.ctx: Any = FunctionContext(tuple(parent is not None for parent in self.parents))
        self.distributed = any(isinstance(x, Tensor) and x._spec.mesh for x in args)
        self.opened = False
        """Whether the user's code has taken a local part of a tensor that several ranks share."""
        self.own: set[int] = set()
        """The fingerprints of parts that differ between ranks, and of what is made from them."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function.__name__

    @property
    def freed(self) -> bool:  # type: ignore[override]
        return self.ctx is None

    def watching(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def notice(step: Step, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
            if step.op.name == "to_local":
                mesh, layout = operands[0]._spec.mesh, operands[0]._spec.layout
                self.opened |= len(mesh._ranks) > 1
                if count_along(mesh, layout.sharded_axes + layout.partial_axes) > 1:
                    self.own.add(outputs[0]._fingerprint)
            elif any(x._fingerprint in self.own and not x._spec.mesh for x in tensors_in(operands)):
                if step.spec.mesh is None:
                    self.own.update(y._fingerprint for y in outputs)
                elif step.op.name != "from_local":
                    raise RuntimeError(
                        f"{self.name}: {step.op.name} takes a rank's own part as if it were "
                        "replicated, so the result would miss its reduction. Take to_local() of "
                        "the other operands too, and say how the result lies with from_local."
                    )

        with observing(op_observers=[*current().op_observers, notice]):
            return method(self.ctx, *args, **kwargs)

    def tape(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The results, joined to this node."""
        ctx, order, outputs = self.ctx, current().tape_order, list(results)
        self.results: list[Any] = [y._spec if isinstance(y, Tensor) else None for y in results]
        taped = {
            position: y
            for position, y in enumerate(results)
            if isinstance(y, Tensor)
            and is_inexact(y.dtype)
            and id(y) not in map(id, ctx._constants)
        }
        self.order, self.specs = next(order), [y._spec for y in taped.values()]
        for index, (position, y) in enumerate(taped.items()):
            self.spec, self.results[position] = y._spec, index
            outlet = Outlet(next(order), self, index)
            is_dirty = id(y) in map(id, ctx._dirty)
            outputs[position] = y._snapshot()._join(outlet)
            if is_dirty:
                outputs[position] = rebind(y, outputs[position])
        # An output is saved by its number, since its node would be a cycle.
        sources: dict[int, Any] = {id(y): index for index, y in enumerate(taped.values())}
        sources |= {id(x): "input" for x in args if id(x) not in map(id, ctx._dirty)}
        self.saves = [(wrapper, sources.get(id(x))) for x, wrapper in ctx._saving]
        ctx._saving, ctx._constants, ctx._dirty, ctx._for_forward = [], (), (), ()
        return outputs

    def backward(self, grad: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        ctx = self.ctx
        upstream = [self._upstream(grad, each) for each in self.results]
        ctx.saved_tensors = tuple(self._recovered(*each) for each in self.saves)
        ctx.needs_input_grad = tuple(wanted)
        try:
            grads = self.watching(self.function.backward, *upstream)
        finally:
            ctx.saved_tensors = ()
        grads = grads if isinstance(grads, tuple | list) else (grads,)
        if len(grads) < len(wanted) or any(g is not None for g in grads[len(wanted) :]):
            raise ValueError(
                f"{self.name}.backward returned {len(grads)} gradients for {len(wanted)} "
                "positional arguments; return one for each, None where there is none."
            )
        return [
            self._checked(position, as_tensor(g)) if want and g is not None else None
            for position, (want, g) in enumerate(zip(wanted, grads))
        ]

    def free(self) -> None:
        self.ctx, self.saves = None, []

    def _upstream(self, grads: Sequence[Tensor | None], result: Any) -> Tensor | None:
        if isinstance(result, int):
            if grads[result] is not None:
                return grads[result]
            result = self.specs[result]
        return zeros_like(meta_only(result)) if result and self.ctx._materializes else None

    def _recovered(self, wrapper: TensorWrapper | None, source: int | str | None) -> Tensor | None:
        if wrapper is None:
            return None
        x = wrapper.recover()
        if isinstance(source, int):
            x._join(Outlet(next(current().tape_order), self, source))
        elif source is None and x._node is None and is_inexact(x.dtype):
            x._join(_Untaped(x._spec, self))
        return x

    def _checked(self, position: int, g: Tensor) -> Tensor:
        spec = self.parents[position].spec  # type: ignore[union-attr]
        if self.opened and self.distributed and g._spec.mesh is None:
            raise RuntimeError(
                f"{self.name} works on local parts, and its backward returned a plain tensor for "
                f"argument {position}, {spec}, which would miss its reduction. Say how it lies "
                "with from_local(part, mesh, placements): Partial() where the ranks' gradients "
                "add up. Or call the Function on local parts, inside local_map."
            )
        if not broadcasts_to(spec.shape, g.shape):
            raise ValueError(
                f"{self.name}.backward returned shape {g.shape} for argument {position}, whose "
                f"global shape is {spec.shape}; return that shape."
            )
        return g
