"""The one point through which every op runs."""

import inspect
import time
from collections.abc import Sequence
from itertools import count, repeat
from typing import Any

import numpy as np

from autodist.core.context import Context, current
from autodist.core.decide import Token, scalar_mark, scalar_token
from autodist.core.node import Outlet
from autodist.core.op import Declaration
from autodist.core.resolve import Step
from autodist.core.tape import OpNode, Recipe, TensorWrapper
from autodist.core.tensor import Tensor, from_host
from autodist.core.twins import shared, twinned

OPS: dict[str, "Op"] = {}
"""Every op, by name."""


class Tagged(int):
    """An int that tells an interceptor more than its value, and so reaches it as it is."""


_SCALARS = (float, int, bool, complex, type(None))
_NUMBERS: Any = ((int, int), (float, np.floating), (complex, np.complexfloating))


@twinned
def _dispatch(op: "Op", /, *operands: Any, **attrs: Any) -> Any:
    context, operands = current(), tuple(map(_operand, operands))
    if context.interceptor is not None:
        return context.interceptor(op, operands, attrs)
    tokens: list[Token] = []
    needed, mask = [], 0
    for x in operands:
        tokens.append(x._spec if isinstance(x, Tensor) else x if x is None else scalar_token(x))
        needed.append(context.grad_enabled and isinstance(x, Tensor) and x._node is not None)
        mask += mask + needed[-1]
    key = (op, *tokens, mask, *attrs.items())
    step = context.cache.get(key)
    if step is None:
        step = context.remember(key, Step(context, op, tuple(tokens), attrs, needed))
    if step.expands:
        assert op.expansion is not None
        return op.expansion(*operands, **attrs)
    return run_step(context, step, operands)


_SIGNATURE = inspect.signature(lambda *operands, **attrs: None)


class Op(Declaration):
    """A declared op. Calling it moves the operands, runs the kernel and tapes the result."""

    def __init__(self, name: str, operands: str, **declaration: Any) -> None:
        super().__init__(name, operands, **declaration)
        self.__signature__ = _SIGNATURE  # `inspect` finds none in a compiled `__call__`
        if OPS.setdefault(name, self) is not self:
            raise ValueError(f"an op named {name!r} is already declared.")

    __call__ = _dispatch


def _operand(value: Any) -> Any:
    """A number becomes exactly Python's own, since NumPy lets no other take an array's dtype.
    Other host data becomes a plain tensor."""
    if isinstance(value, (Tensor, Tagged)) or type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic) and type(value := value.item()) in _SCALARS:
        return value
    for kind, family in _NUMBERS:
        if isinstance(value, (kind, family)):
            return kind(value)
    return from_host(value)


@shared
def run_step(context: Context, step: Step, operands: Sequence[Any]) -> Any:
    """Runs a resolved op."""
    parts = [x._data if isinstance(x, Tensor) else x for x in operands]
    marks = [x._fingerprint if isinstance(x, Tensor) else scalar_mark(x) for x in operands]
    observers, recipe = context.op_observers, step.recipe
    if observers:
        context.op_began = time.perf_counter()
    for position, move in step.moves:
        parts[position], marks[position] = move.run(context, parts[position], marks[position])
    data = None if step.kernel is None else context.quiet.copy().run(step.kernel, *parts)
    mark = hash((step.digest, *marks))
    if step.single:
        result: Any = Tensor(data, step.spec, mark)
        outputs = [result]
    else:
        outputs = list(map(Tensor, data or repeat(None), step.specs, count(mark)))
        result = tuple(outputs)
    for position, move in step.closing:
        output = outputs[position]
        output._data, _ = move.run(context, output._data, output._fingerprint)

    if recipe is not None:
        saved = _save(step, recipe, operands, parts, outputs) if recipe.saves else ()
        parents = [x._node if need else None for x, need in zip(operands, step.needed)]
        node = OpNode(next(context.tape_order), recipe, parents, saved, step.taped_specs)
        if len(step.taped_specs) == 1:
            outputs[0]._node = node
        else:
            for index in range(len(step.taped_specs)):
                outputs[index]._node = Outlet(next(context.tape_order), node, index)
    for observer in observers:
        observer(step, operands, outputs)
    return result


def _save(
    step: Step,
    recipe: Recipe,
    operands: Sequence[Any],
    parts: Sequence[Any],
    outputs: Sequence[Tensor],
) -> list[Any]:
    """An operand is saved as it was moved, so that backward need not move it again."""
    saved = []
    for position in recipe.saves:
        if position >= recipe.operands:
            value = outputs[position - recipe.operands]
        else:
            value = operands[position]
            if position in step.moved:
                spec = step.moved[position]
                value = Tensor(parts[position], spec, value._fingerprint, value._node)
        saved.append(TensorWrapper(value) if isinstance(value, Tensor) else value)
    return saved
