"""Checks gradients against finite differences, on tensors as they lie."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodist.autograd.gradients import grad
from autodist.core.context import current, setting
from autodist.core.modes import no_grad
from autodist.core.node import Leaf
from autodist.core.rng import fork_rng
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.trees import tensors_in
from autodist.core.world import share
from autodist.layout import dtypes
from autodist.ops import isinf, where
from autodist.ops.array.creation import zeros_like
from autodist.ops.array.views import overwrite
from autodist.ops.distributed.placing import laid_as

_ELEMENTWISE = 64
"""Inputs with at most this many elements are checked one by one."""
_DIRECTIONS = 3
_STEPS = (1e-6, 1e-4, 1e-8)
"""Relative to the input's size. The later ones settle doubts about rounding and about kinks."""


def gradcheck(fn: Callable[..., Any], inputs: Any, *, order: int = 1) -> bool:
    """Compares the gradients of `fn(*inputs)`, up to `order`, with finite differences.

    The inputs that need gradients are checked, or all float ones if none does. They must be
    float64. They are nudged in place and put back, so `fn` may also close over them, as a module
    does over its parameters. With distributed tensors, every rank of the world must call it.

    Returns True, or raises AssertionError on every rank.

    >>> import autodist as ad
    >>> x = ad.randn((3, 2), "float64", stop_gradient=False)
    >>> ad.testing.gradcheck(lambda x: ad.tanh(x @ x.T), [x], order=2)
    True
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"gradcheck: order is {order!r}; give 1 or more.")
    given = [inputs] if isinstance(inputs, Tensor | np.ndarray) else inputs
    args = [as_tensor(x) if isinstance(x, np.ndarray) else x for x in given]
    floats = {
        x: f"input {position}"
        for position, x in enumerate(args)
        if isinstance(x, Tensor) and dtypes.is_float(x.dtype)
    }
    checked = {x: name for x, name in floats.items() if x.requires_grad} or floats
    if not checked:
        raise ValueError("gradcheck: no input is a float tensor, so there is nothing to check.")
    for x, name in checked.items():
        _require_float64(name, x)

    def outputs() -> list[Tensor]:
        with fork_rng():
            return [y for y in tensors_in(fn(*args)) if dtypes.is_float(y.dtype)]

    nodes = {x: x._node for x in checked}
    try:
        for x in checked:
            x._join(Leaf(x._spec, x._fingerprint))
        with setting(grad_enabled=True):
            for level in range(1, order + 1):
                check = _Check(outputs, checked, level)
                check.run()
                outputs = check.gradients
                names = (f"the order-{level} upstream gradient {i}" for i in range(len(check.ups)))
                checked = checked | dict(zip(check.ups, names))
    finally:
        for x, node in nodes.items():
            x._join(node)
    return True


def _require_float64(name: str, x: Tensor) -> None:
    if x.dtype != dtypes.float64:
        raise AssertionError(
            f"gradcheck: {name} is {x.dtype}, where rounding drowns finite differences; use "
            "float64."
        )


def _lying_as(like: Tensor, values: np.ndarray) -> Tensor:
    x = zeros_like(like)
    overwrite(x, values)
    return x


class _Slopes(NamedTuple):
    """The slope along one direction, as one rank sees it."""

    rank: int
    taped: float
    measured: float


class _Check:
    """One order. The outputs are weighted by random upstream gradients and added up."""

    def __init__(
        self, outputs: Callable[[], list[Tensor]], inputs: dict[Tensor, str], order: int
    ) -> None:
        self.outputs, self.inputs, self.order = outputs, inputs, order
        self.rng = np.random.default_rng(order)
        self.base = outputs()
        if not self.base:
            raise ValueError("gradcheck: the function returned no float tensor; return one.")
        for position, y in enumerate(self.base):
            _require_float64(f"output {position}", y)
        weights = [self._signed(y.shape) for y in self.base]
        self.unit = weights[0].item() if [w.size for w in weights] == [1] else None
        # An infinite output, such as a masked log-probability, has no slope to measure.
        self.ups = [where(isinf(y), 0, _lying_as(y, w)) for y, w in zip(self.base, weights)]
        for up in self.ups:
            up.requires_grad = True
        context = current()
        spread = any(x._spec.mesh for x in (*inputs, *self.base))
        self.group = tuple(range(context.size)) if spread else (context.rank,)

    def gradients(self, create_graph: bool = True) -> list[Tensor]:
        pairs = [(y, up) for y, up in zip(self.outputs(), self.ups) if y.requires_grad]
        inputs, found = list(self.inputs), (None,) * len(self.inputs)
        if pairs:
            ys, ups = zip(*pairs)
            with setting(compares_replicas=False):
                found = grad(ys, inputs, ups, create_graph=create_graph, allow_unused=True)
        return [zeros_like(x) if g is None else g for x, g in zip(inputs, found)]

    def run(self) -> None:
        for x, slope in zip(self.inputs, self.gradients(create_graph=False)):
            if not x.size:
                continue
            self.scale, self.typical = (self._size(each) for each in (x, slope))
            if x.size <= _ELEMENTWISE:
                trials = [(np.ones(x.size), range(i, i + 1)) for i in range(x.size)]
            else:
                trials = [(self._signed((x.size,)), range(x.size)) for _ in range(_DIRECTIONS)]
            for direction, span in trials:
                self._search(x, slope, direction, span)

    def _signed(self, shape: Sequence[int]) -> np.ndarray:
        """Random numbers that keep away from zero, so that no element hides."""
        return np.asarray(self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1], shape))

    def _numbers(self, *numbers: Tensor) -> list[float]:
        """Each 0-d tensor as this rank has it, or else as the first rank that has it does."""
        own = [x.item() if x._spec.holds(current().rank) else None for x in numbers]
        everyone = share("gradcheck", self.group, own)
        return [next(n for n in each if n is not None) for each in zip(own, *everyone)]

    @no_grad()
    def _size(self, x: Tensor) -> float:
        size = self._numbers(abs(x).mean())[0]
        return size if math.isfinite(size) else 0.0

    def _search(self, x: Tensor, slope: Tensor, direction: np.ndarray, span: range) -> None:
        """Halves a span of flat indices whose slope is wrong, down to one element."""
        values = np.zeros(x.size)
        values[span.start : span.stop] = direction[span.start : span.stop] if len(span) > 1 else 1
        wrong = self._disagreeing(x, slope, _lying_as(x, values.reshape(x.shape)))
        if wrong and len(span) == 1:
            raise AssertionError(self._report(x, span.start, wrong))
        if wrong:
            self._search(x, slope, direction, span[: len(span) // 2])
            self._search(x, slope, direction, span[len(span) // 2 :])

    def _disagreeing(self, x: Tensor, slope: Tensor, direction: Tensor) -> list[_Slopes]:
        """The ranks whose slope no step size bears out. Replicas may differ, so each is heard."""
        attempts, slack = [], math.nan
        for step in self._steps(x, direction):
            ahead, behind = (self._nudged(x, direction * each) for each in (step, -step))
            with no_grad():
                terms = [(slope * direction).sum()]
                for a, b, up in zip(ahead, behind, self.ups):
                    moved = a != b
                    terms += [(where(moved, a - b, 0) * up).sum(), (where(moved, a, 0) ** 2).sum()]
                taped, *sums = self._numbers(*terms)
            measured = sum(sums[::2]) / (2 * step)
            if not math.isfinite(slack):
                slack = 4e-15 * math.sqrt(sum(sums[1::2])) / step + 1e-8 * self.typical + 1e-11
            allowed = 1e-5 * min(abs(taped), abs(measured)) + slack
            agrees = abs(taped - measured) <= allowed < math.inf
            mine = None if agrees else _Slopes(current().rank, taped, measured)
            attempts.append([each for each in share("gradcheck", self.group, mine) if each])
            if not attempts[-1]:
                return []
        return attempts[0]

    def _steps(self, x: Tensor, direction: Tensor) -> Iterator[float]:
        yield from (relative * (self.scale or 1) for relative in _STEPS)
        # The elements that move may be far smaller than the rest, and near the edge of a domain.
        if size := self._size(where(direction == 0, 0, x.detach())):
            yield _STEPS[0] * size / self._size(direction)

    def _nudged(self, x: Tensor, change: Tensor) -> list[Tensor]:
        with no_grad():
            before = x._snapshot()
            x._become(laid_as(x + laid_as(change, x._spec) if _sums(x) else x + change, x._spec))
        try:
            return [y.detach() for y in self.outputs()]
        finally:
            x._become(before)

    def _report(self, x: Tensor, flat: int, wrong: Sequence[_Slopes]) -> str:
        index = tuple(map(int, np.unravel_index(flat, x.shape)))

        def owns(each: _Slopes) -> bool:
            box = x._spec.box(each.rank)
            return x._spec.holds(each.rank) and all(i in span for i, span in zip(index, box))

        rank, taped, measured = next(filter(owns, wrong), wrong[0])
        taped, measured = (value / (self.unit or 1) for value in (taped, measured))
        lines = [
            f"gradcheck: the order-{self.order} gradient of {self.inputs[x]}, {x._spec}, is wrong "
            f"at global index {index}, on rank {rank}.",
            f"  backward gives      {taped:.9g}",
            f"  finite differences  {measured:.9g}",
        ]
        if self.unit is None:
            lines.append("Both are slopes of a randomly weighted sum of the outputs.")
        ratios = (taped / measured, measured / taped) if taped and measured else ()
        for count in range(2, current().size + 1):
            if any(math.isclose(ratio, count, rel_tol=1e-4) for ratio in ratios):
                lines.append(f"They differ by a factor of {count}: check Partial and Replicate.")
        return "\n".join(lines)


def _sums(x: Tensor) -> bool:
    """Whether `x` is a Partial sum, whose parts a nudge can leave as they are."""
    return {kind.value for _, kind in x._spec.layout.partial} == {"sum"}
