"""A user's own op: the internal declaration, from a signature written as text."""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import CellType
from typing import Any

import numpy as np

from autodist.backend.base import Frame
from autodist.core.dispatch import CUSTOM_OPS, Op
from autodist.core.op import parameters_of
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.spec import Spec
from autodist.ops.hints import DTypeLike
from autodist.plan.signature import Signature, broadcast_dims, broadcast_shape, broadcasts_to


def custom_op(
    signature: str,
    kernel: Callable[..., Any],
    *,
    vjp: Mapping[str, Callable[..., Any]] | None = None,
    whole: str = "",
    name: str | None = None,
    dtype: DTypeLike | None = None,
) -> Op:
    """An op that runs `kernel(xp, *arrays)` on each rank's parts, on tensors of any layout.

    `signature` names each operand's dims, and then the result's; `...` stands for leading dims,
    which broadcast. A dim that the result lacks is summed over, so cutting it gives a Partial.
    Those in `whole` are never cut. The kernel's parameters name the operands, and it must not
    write to them. The result has `dtype`, or else the operands' common one.

    `vjp` maps an operand's name to its gradient, written in ops. Its parameters say what the tape
    keeps: `g` is the result's gradient, `out` the result, and an operand's name that operand. From
    it follow gradients of any order and `func.jvp`. An operand that is left out has no gradient.

    >>> import autodist as ad
    >>> row_dot = ad.custom_op(
    ...     "row k, row k -> row",
    ...     lambda xp, x, y: (x * y).sum(1),
    ...     vjp={"x": lambda g, y: g[:, None] * y, "y": lambda g, x: g[:, None] * x},
    ...     name="row_dot",
    ... )
    >>> row_dot(ad.ones((2, 3)), ad.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    title, uncut = name or _default_name(signature, kernel), whole.replace(",", " ").split()
    inputs, output = _parsed(title, signature, uncut)
    operands = _operand_names(title, kernel, len(inputs))
    result = None if dtype is None else dtypes.as_dtype(dtype)
    # The prefix keeps it apart from our own ops, and from the back ends' kernels for them.
    op = _CustomOp(
        f"custom.{title}",
        " ".join(operands),
        registry={},
        rule=_rule(title, dict(zip(operands, inputs)), output, uncut),
        kernel=_checked_kernel(title, signature, kernel),
        vjp=_vjps(title, operands, vjp),
        dtypes=lambda common: (common, common if result is None else result),
        keeps_integers=True,
        is_local=True,
    )
    op.definition = (inputs, output, uncut, str(result), _code_and_constants(kernel))
    CUSTOM_OPS[op.name] = op
    return op


class _CustomOp(Op):
    definition: tuple[Any, ...]
    """Equal for ops that compute the same, such as those that each simulated rank makes."""

    def saved_name(self) -> str:
        newest: Any = CUSTOM_OPS[self.name]
        if newest.definition != self.definition:
            raise ValueError(
                f"{self.name} cannot be saved, since a later custom_op has taken its name, and "
                "would be loaded in its place; give each a name= of its own."
            )
        return self.name


def _code_and_constants(kernel: Any) -> Any:
    if not inspect.isfunction(kernel):
        return kernel
    defaults = [*(kernel.__defaults__ or ()), *(kernel.__kwdefaults__ or {}).values()]
    captured = [*map(_contents, kernel.__closure__ or ()), *defaults]
    plain = (int, float, complex, str, type(None))
    return kernel.__code__, [x if isinstance(x, plain) else id(x) for x in captured]


def _contents(cell: CellType) -> Any:
    """A variable that is assigned only after the op is made stands for itself."""
    try:
        return cell.cell_contents
    except ValueError:
        return cell


def _default_name(signature: str, kernel: Callable[..., Any]) -> str:
    """Lambdas are told apart by their code, alike in every process."""
    name = getattr(kernel, "__name__", type(kernel).__name__)
    if name != "<lambda>":
        return name
    code = kernel.__code__
    constants = [x for x in code.co_consts if isinstance(x, int | float | complex | str | tuple)]
    text = repr((signature, code.co_code, code.co_names, constants))
    return f"lambda_{zlib.crc32(text.encode()):08x}"


def _operand_names(title: str, kernel: Callable[..., Any], count: int) -> list[str]:
    parameters = list(inspect.signature(kernel).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in positional]
    if len(names) < count or any(p.default is p.empty for p in positional[count:]):
        raise TypeError(
            f"custom_op {title}: the signature has {count} operands, so the kernel must take xp "
            f"and a named parameter for each; after its first it has {names}."
        )
    if taken := {"g", "out"} & set(names[:count]):
        raise TypeError(
            f"custom_op {title}: {min(taken)!r} has a meaning of its own; rename that parameter."
        )
    return names[:count]


def _rule(
    title: str, inputs: dict[str, list[str]], output: list[str], whole: list[str]
) -> Callable[..., Signature]:
    named = [[dim for dim in dims if dim != "..."] for dims in inputs.values()]
    uncut = {*whole, *(dim for dims in named for dim in dims if dims.count(dim) > 1)}

    def rule(*specs: Spec | None) -> Signature:
        shapes = [spec.shape if spec else () for spec in specs]
        for (operand, dims), shape, own in zip(inputs.items(), shapes, named):
            if len(shape) < len(own) or (len(shape) > len(own) and dims == own):
                raise ValueError(
                    f"{title}: {operand} has shape {shape}, but its dims are {' '.join(dims)!r}. "
                    "Name each dim, with spaces between, or write '...' for the leading ones."
                )
        leads = [shape[: len(shape) - len(own)] for shape, own in zip(shapes, named)]
        lead = broadcast_shape(title, *leads)
        factors = [[*broadcast_dims(each, lead), *own] for each, own in zip(leads, named)]
        result = [*range(len(lead)), *output[1:]] if output[:1] == ["..."] else output
        return Signature(
            factors, [result], whole=uncut | set(range(len(lead)) if "..." in uncut else ())
        )

    return rule


def _checked_kernel(title: str, signature: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def checked(xp: Any, *arrays: Any, frame: Frame) -> Any:
        result = xp.asarray(kernel(xp, *map(_read_only, arrays)))
        if result.shape != frame.shape:
            raise ValueError(
                f"{title}: on parts of shapes {[getattr(x, 'shape', ()) for x in arrays]} the "
                f"kernel returned shape {result.shape}, where {signature!r} gives {frame.shape}."
            )
        if result.size and dtypes.kind(result.dtype) > dtypes.kind(frame.dtype):
            raise TypeError(
                f"{title}: the kernel returned {result.dtype}, which a result of {frame.dtype} "
                "cannot hold; give custom_op the result's dtype=, or cast the operands."
            )
        is_read_only = isinstance(result, np.ndarray) and not result.flags.writeable
        return result.copy() if is_read_only else result

    return checked


def _read_only(x: Any) -> Any:
    """A write would change the operand's tensor, and all that share its buffer."""
    if isinstance(x, np.ndarray):
        x = x.view()
        x.flags.writeable = False
    return x


def _vjps(
    title: str, operands: Sequence[str], vjp: Mapping[str, Callable[..., Any]] | None
) -> dict[str, Callable[..., Any]]:
    if vjp is None:
        return {}
    if not isinstance(vjp, Mapping) or not all(map(callable, vjp.values())):
        raise TypeError(
            f"custom_op {title}: vjp maps operands' names to functions, as in "
            f"{{{operands[0]!r}: lambda g: ...}}."
        )
    return {key: _CheckedVjp(title, key.split(), function) for key, function in vjp.items()}


class _CheckedVjp:
    """The user's function, which also asks for its operands' shapes to hold its results to."""

    def __init__(self, title: str, owners: list[str], function: Callable[..., Any]) -> None:
        self._title, self._owners, self.__wrapped__ = title, owners, function
        self._own = parameters_of(function)
        self._names = list(dict.fromkeys([*self._own, *(f"{name}_meta" for name in owners)]))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in self._names])

    def __call__(self, *values: Any) -> Any:
        given = dict(zip(self._names, values))
        found = self.__wrapped__(*(given[name] for name in self._own))
        for name, g in zip(self._owners, found if self._owners[1:] else [found], strict=True):
            if g is not None and (like := given[f"{name}_meta"]) is not None:
                self._check(name, g, like.shape)
        return found

    def _check(self, name: str, g: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(g, Tensor):
            raise TypeError(
                f"{self._title}: the vjp of {name} returned a {type(g).__name__}; write it in ops, "
                "on the tensors that it is given."
            )
        if not broadcasts_to(shape, g.shape):
            raise ValueError(
                f"{self._title}: the vjp of {name} returned shape {g.shape}, but {name} has shape "
                f"{shape}; return that shape."
            )


def _parsed(title: str, signature: str, whole: list[str]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = signature.replace("...", " ... ").partition("->")
    inputs, output = [each.split() for each in left.split(",")], right.split()
    known = {dim for dims in inputs for dim in dims}
    named = (dim for dims in (*inputs, output) for dim in dims[dims[:1] == ["..."] :])
    if not arrow or not all(map(str.isidentifier, named)) or len(set(output)) < len(output):
        raise ValueError(
            f'custom_op {title}: cannot read {signature!r}; write as in "... row k, k -> ... row", '
            "with one result, which names each dim once."
        )
    for what, dims in (("the result", output), ("whole", whole)):
        if unknown := [dim for dim in dims if dim not in known]:
            raise ValueError(
                f"custom_op {title}: {what} names the dim {unknown[0]!r}, which no operand has; "
                f"they have {sorted(known)}."
            )
    return inputs, output
