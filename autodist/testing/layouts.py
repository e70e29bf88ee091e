"""Checks that a function gives one answer on every mesh and layout."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodist.autograd.gradients import grad
from autodist.core.context import current, observing
from autodist.core.tensor import Tensor, host_array
from autodist.core.trees import tensors_in
from autodist.core.world import ProcessMesh
from autodist.layout import dtypes
from autodist.layout.placement import Replicate
from autodist.ops.array.creation import to_tensor, zeros_like
from autodist.testing.cases import Case, cases, grids, placed, simpler
from autodist.testing.comparison import Judge, Trace, first_difference
from autodist.testing.simulation import simulate

Results = dict[str, np.ndarray]


class _Differs(Exception):
    """A result is not the plain run's."""


def check_layouts(fn: Callable[..., Any], arrays: Any, *, meshes: Any = None) -> None:
    """Runs `fn(*arrays)` on many meshes and layouts, inside this process, and compares its values
    and gradients with those of the plain run.

    Each array becomes a tensor: replicated, cut unevenly, cut into empty or nested shards, or
    Partial with parts of mixed sign. `meshes` lists shapes, such as `(2, 3)`, or grids of ranks,
    such as `[2, 0, 1]`. A function that needs a mesh is compared with its run on one rank.

    Any failure is an AssertionError with the smallest failing mesh and placements, and the first
    op that differs.

    >>> import numpy as np, autodist as ad
    >>> ad.testing.check_layouts(lambda x: ad.softmax(x, 0).mean(1), [np.eye(3)], meshes=[2])
    """
    arrays = [arrays] if isinstance(arrays, np.ndarray | Tensor) else arrays
    hosts = [host_array(each) for each in arrays]
    if not hosts:
        raise ValueError("check_layouts: arrays is empty; give the function's tensor arguments.")
    checkers: dict[int, _Checker] = {}
    for grid in grids(meshes, hosts):
        checker = checkers[grid.ndim] = checkers.get(grid.ndim) or _Checker(fn, hosts, grid.ndim)
        for case in cases(grid, hosts):
            if checker.failure(case) is not None:
                checker.report(case)


class _Checker:
    """The reference run of one function, and its comparison with each case."""

    def __init__(self, fn: Callable[..., Any], arrays: Sequence[np.ndarray], ndim: int) -> None:
        self.fn, self.arrays = fn, arrays
        self.past_outputs: set[int] = set()
        """The ranks whose outputs were right in the latest run."""
        self.reference: Case | None = None
        try:
            self.expected = self._plain([])
        except Exception as error:
            whole = ((Replicate(),) * ndim,) * len(arrays)
            self.reference = Case(np.zeros((1,) * ndim, int), whole)
            try:
                self.expected = self._plain([])
            except Exception:
                raise AssertionError(f"check_layouts: the plain run raised {error!r}") from error
        self.judge = Judge([*arrays, *self.expected.values()])

    def failure(self, case: Case, traces: Sequence[Trace] = ()) -> Exception | None:
        def compare(name: str, value: np.ndarray) -> None:
            found = "is not in the plain run"
            if name in self.expected:
                found = self.judge.difference(value, self.expected[name]) or ""
            if found:
                raise _Differs(f"on rank {current().rank}, {name} {found}")

        self.past_outputs.clear()
        try:
            simulate(partial(self._run, case, compare, traces), int(case.grid.max()) + 1)
        except Exception as error:
            return error
        return None

    def report(self, case: Case) -> None:
        while smaller := next((each for each in simpler(case) if self.failure(each)), None):
            case = smaller
        plain, traces = Trace(), [Trace() for _ in range(case.grid.max() + 1)]
        self._plain([plain])
        error = self.failure(case, traces)
        what = str(error) if isinstance(error, _Differs) else f"{type(error).__name__}: {error}"
        backward = bool(self.past_outputs) and ", output " not in what
        lines = [
            f"check_layouts: {getattr(self.fn, '__name__', 'the function')} depends on the layout.",
            f"  mesh: shape {case.grid.shape}, ranks {case.grid.tolist()}",
            *(
                f"  input {i}: {array.dtype}{list(array.shape)} {list(placements)}"
                for i, (array, placements) in enumerate(zip(self.arrays, case.placements))
            ),
            textwrap.indent(what, "  "),
            f"  first op that differs: {first_difference(self.judge, plain, traces, backward)}",
        ]
        raise AssertionError("\n".join(lines)) from None if isinstance(error, _Differs) else error

    def _plain(self, traces: Sequence[Trace]) -> Results:
        results: Results = {}
        simulate(partial(self._run, self.reference, results.__setitem__, traces), 1)
        if not results["the number of outputs"]:
            raise TypeError("the function returned no tensor, so there is nothing to compare.")
        return results

    def _run(
        self, case: Case | None, take: Callable[[str, np.ndarray], None], traces: Sequence[Trace]
    ) -> None:
        """One rank's run, which hands each output and then each gradient to `take`."""
        rank = current().rank
        if case is None:
            inputs = [to_tensor(array) for array in self.arrays]
        else:
            mesh = ProcessMesh(case.grid)
            inputs = [placed(a, mesh, each) for a, each in zip(self.arrays, case.placements)]
        floats = {i: x for i, x in enumerate(inputs) if dtypes.is_float(x.dtype)}
        for x in floats.values():
            x.requires_grad = True

        def hand(name: str, x: Tensor) -> None:
            if x._spec.holds(rank) and not x._spec.hollow:
                take(name, x.numpy())

        observers = list(traces[rank : rank + 1])
        with observing(op_observers=observers):
            outputs = tensors_in(self.fn(*inputs))
        for position, y in enumerate(outputs):
            hand(f"output {position}", y)
        take("the number of outputs", np.asarray(len(outputs)))
        self.past_outputs.add(rank)
        taped = {i: y for i, y in enumerate(outputs) if y.requires_grad}
        found: Sequence[Tensor | None] = [None] * len(floats)
        if taped and floats:
            ups = [
                np.asarray(np.random.default_rng(i).normal(size=y.shape)) for i, y in taped.items()
            ]
            with observing(op_observers=observers):
                found = grad([*taped.values()], [*floats.values()], ups, allow_unused=True)
        for (position, x), g in zip(floats.items(), found):
            hand(f"the gradient of input {position}", zeros_like(x) if g is None else g)
