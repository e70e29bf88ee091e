"""Pieces that op declarations share: common signatures, dtype rules and argument checks."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.exceptions import AxisError

from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample, same_dtype
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.mesh import count_along
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.hints import TensorLike
from autodist.plan.signature import Signature, broadcast_dims, broadcast_shape

_SEQUENCES = (tuple, list, range)  # far quicker to test for than the abstract Sequence

REAL = (Sample(Draw((5, 3))), Sample(Draw(())))
POSITIVE = (Sample(Draw((5, 3), 0.2, 3.0)),)
PAIRS = (
    Sample(Draw((5, 3)), Draw((5, 3))),
    Sample(Draw((2, 1, 3)), Draw((5, 1))),
    Sample(Draw((5, 3)), 1.5),
    Sample(-0.5, Draw((4,))),
)
BOOLS = Draw((5, 3), 0, 2, "bool")
LOGIC = (Sample(BOOLS, BOOLS),)
INTEGERS = Sample(Draw((5, 3), -9, 9, "int32"), Draw((3,), 1, 5, "int64"))

DTypeRule = Callable[..., Sequence[DType]]


class Domain(NamedTuple):
    """The kinds of dtype that an op takes, and what to do about the others."""

    kinds: str
    advice: str

    def require(self, name: str, dtype: DType) -> None:
        if "bifc"[dtypes.kind(dtype)] not in self.kinds:
            raise TypeError(f"{name}: {dtype} is not supported; {self.advice}.")

    def guarding(self, name: str, rule: DTypeRule = same_dtype) -> DTypeRule:
        """`rule`, refusing other dtypes. Unlike a kernel's error, this is raised on every rank."""

        def guarded(dtype: DType) -> Sequence[DType]:
            self.require(name, dtype)
            return rule(dtype)

        return guarded


ORDERED = Domain("bif", "it takes real numbers, so apply abs, real or imag first")
NUMERIC = Domain("ifc", "cast bools with astype, or use the logical operators ~ & | ^")
BITS = Domain("bi", "it takes integers or bools, so cast with astype")
WHOLE = Domain("i", "it takes integers, so cast with astype")


def floating(dtype: DType) -> Sequence[DType]:
    """Integers and bools compute in float32."""
    dtype = dtype if dtypes.is_inexact(dtype) else dtypes.float32
    return dtype, dtype


def boolean(dtype: DType) -> Sequence[DType]:
    return dtype, dtypes.bool_


def real_dtype(dtype: DType) -> DType:
    """The dtype of a number's magnitude."""
    return {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}.get(dtype, dtype)


def magnitude(dtype: DType) -> Sequence[DType]:
    return dtype, real_dtype(dtype)


def broadcasting(name: str) -> Callable[..., Signature]:
    """The rule of an elementwise op."""

    def rule(*operands: Spec | None) -> Signature:
        shapes = [spec.shape if spec else () for spec in operands]
        shape = broadcast_shape(name, *shapes)
        return Signature([broadcast_dims(each, shape) for each in shapes], [range(len(shape))])

    vars(rule)["is_elementwise"] = True
    return rule


def parts_along(x: Spec, dim: int) -> int:
    """Into how many parts a dim is cut."""
    return count_along(x.mesh, x.layout.dims[dim]) if x.mesh else 1


def along_axis(*operands: Spec | None, axis: int) -> Signature:
    """The rule of an op on operands of one shape that needs one dim whole."""
    dims = range(next(spec.ndim for spec in operands if spec))
    return Signature([dims if spec else () for spec in operands], [dims], whole=[axis])


def elementwise(
    name: str, operands: str = "x", *, takes: Domain | None = None, **declaration: Any
) -> Op:
    """Declares an elementwise op. The kernel is NumPy's function of that name, unless given.

    With one operand, `vjp` may be a bare function.
    """
    if callable(declaration.get("vjp")):
        declaration["vjp"] = {operands: declaration["vjp"]}
    if takes is not None:
        declaration["dtypes"] = takes.guarding(name, declaration.get("dtypes", same_dtype))
    op = Op(name, operands, **{"rule": broadcasting(name), "kernel": name, **declaration})
    op.__doc__ = f"`{name}({', '.join(operands.split())})`, element by element, with broadcasting."
    return op


def fused_vjp(
    name: str,
    operands: str,
    formula: Callable[..., Any],
    kernel: Callable[..., Any] | None = None,
    samples: Sequence[Sample] = (),
) -> Op:
    """Declares an elementwise VJP as one op, which a back end can run in one pass.

    `formula` is written in ops, and gives the gradients of higher order. Unless a `kernel` is
    given it is the reference too, and so uses operators alone.
    """
    draws = [Draw((5, 3), 0.2, 2.0) for _ in operands.split()]
    return elementwise(
        name,
        operands,
        kernel=kernel or (lambda xp, *arrays: formula(*arrays)),
        expansion=formula,
        samples=samples or (Sample(*draws),),
    )


def fused_on_gpu(
    name: str,
    operands: str,
    formula: Callable[..., Tensor],
    kernel: Callable[..., Any] | None = None,
    within: tuple[float, float] = (0.7, 2.0),
    settings: Sequence[float] = (),
) -> Callable[..., Tensor]:
    """A `fused_vjp` that only a GPU has a kernel for. Elsewhere the formula's own ops are quicker
    than its reference. Samples are drawn from `within`, but for the last operands' `settings`."""
    draws = [Draw((5, 3), *within)] * (len(operands.split()) - len(settings))
    op = fused_vjp(name, operands, formula, kernel, [Sample(*draws, *settings)])
    return lambda g, *others: (op if is_real_on_gpu(g) else formula)(g, *others)


def is_real_on_gpu(x: Tensor) -> bool:
    return x._spec.device == "cuda" and x._spec.dtype.kind != "c"


if TYPE_CHECKING:
    # What a type checker sees of the ops that are public as they are.
    class UnaryOp(Op):
        def __call__(self, x: TensorLike, /) -> Tensor: ...

    class BinaryOp(Op):
        def __call__(self, x: TensorLike, y: TensorLike, /) -> Tensor: ...

    class ChoiceOp(Op):
        def __call__(self, condition: TensorLike, x: TensorLike, y: TensorLike, /) -> Tensor: ...


def plain(op: Op) -> Any:
    """An op with no attributes and one output, which `help()` shows as a typed function."""
    kind = inspect.Parameter.POSITIONAL_ONLY
    operands = [
        inspect.Parameter(name, kind, annotation=TensorLike) for name in op.operands.split()
    ]
    op.__signature__ = inspect.Signature(operands, return_annotation=Tensor)
    return op


def unary(name: str, **declaration: Any) -> "UnaryOp":
    """An `elementwise` op of `x`, with no attributes."""
    return plain(elementwise(name, "x", **declaration))


def binary(name: str, **declaration: Any) -> "BinaryOp":
    """An `elementwise` op of `x` and `y`, with no attributes."""
    return plain(elementwise(name, "x y", **declaration))


def checked_int(name: str, what: str, value: Any, least: int | None = None) -> int:
    """`value` as an integer that is at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {what} is {value!r}; give an integer.") from None
    if least is not None and number < least:
        raise ValueError(f"{name}: {what} is {number}; give {least} or more.")
    return number


def exact_int(value: Any) -> Any:
    """`value`, as Python's own int if it is of a subclass, such as that of `x.size`."""
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def checked_number(name: str, what: str, value: Any) -> Any:
    """`value` as a Python number."""
    number = exact_int(value.item() if getattr(value, "size", None) == 1 else value)
    if type(number) not in dtypes.PYTHON_DEFAULTS:
        raise TypeError(f"{name}: {what} is {value!r}; give one number.")
    return number


def number_as(name: str, value: Any, dtype: DType) -> Any:
    """The Python number that a tensor of `dtype` stores for `value`."""
    kind = (bool, int, float, complex)[dtypes.kind(dtype)]
    try:
        number = kind(value)
        if kind is int:
            dtype.type(number)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{name}: {value!r} does not fit {dtype}; cast the tensor first."
        ) from None
    return number


def checked_axis(name: str, axis: Any, shape: Shape, extra: int = 0) -> int:
    """`axis` counted from the front, for a tensor of `shape` that gains `extra` dims."""
    ndim = len(shape) + extra
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: axis is {axis!r}; give an integer.") from None
    if not -ndim <= axis < ndim:
        fix = f"axes run from {-ndim} to {ndim - 1}" if ndim else "it has no axes"
        # It is both a ValueError and, as the array API asks, an IndexError.
        raise AxisError(f"{name}: axis {axis} does not fit a tensor of shape {shape}; {fix}.")
    return axis % ndim


def checked_axes(name: str, axis: Any, shape: Shape, extra: int = 0) -> tuple[int, ...]:
    """None (all), one axis or several, as a tuple in the order given."""
    if axis is None:
        return tuple(range(len(shape)))
    if not isinstance(axis, _SEQUENCES):
        return (checked_axis(name, axis, shape, extra),)
    if set(map(type, axis)) == {int}:
        return _distinct_axes(name, tuple(axis), shape, extra)
    return _distinct_axes.__wrapped__(name, tuple(axis), shape, extra)


@lru_cache(maxsize=1024)
def _distinct_axes(name: str, given: tuple[Any, ...], shape: Shape, extra: int) -> tuple[int, ...]:
    axes = tuple([checked_axis(name, each, shape, extra) for each in given])
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name}: {given} names an axis twice; list each once.")
    return axes


def checked_shape(name: str, shape: Any, *, unknown: bool = False) -> Shape:
    """One length or several, as a tuple. With `unknown`, -1 is allowed."""
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, _SEQUENCES) else [shape]))
    except TypeError:
        raise TypeError(f"{name}: shape is {shape!r}; give a tuple of integers.") from None
    if lengths and min(lengths) < (-1 if unknown else 0):
        raise ValueError(f"{name}: shape {lengths} has a negative length.")
    return lengths
