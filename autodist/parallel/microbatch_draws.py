"""Finds where a microbatch's random draw lies in the draw that the whole batch would make.

A shape such as (rows, length, width) that is no parameter's is cut along dim 0. Others do not say
which dim is the batch, if any is. The stages are then stepped through once with the whole batch's
shapes, and no values.
"""

import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import suppress
from typing import Any

from autodist.comm.site import user_depth
from autodist.core.context import Modes, current, resuming
from autodist.core.interpreters import Interpreter
from autodist.core.journal import leaving_no_trace
from autodist.core.rng import Excerpt, elements_before
from autodist.layout.split import Shape

Shapes = dict[Hashable, Shape]


class _Listener(Interpreter):
    def __init__(self, note: Callable[[Shape], None]) -> None:
        self.note = note


@_Listener.handles(elements_before)
def _noted(listener: _Listener, shape: Shape) -> int:
    listener.note(shape)
    return 0


class WholeDraws:
    """The draws of one step. `shapes` may come from an earlier step, and is filled if need be."""

    def __init__(
        self, run_whole: Callable[[], Any], rows: int, shapes: Shapes, weights: Container[Shape]
    ) -> None:
        self._run_whole, self._rows, self._shapes, self._weights = run_whole, rows, shapes, weights
        self._start, self._has_looked = current().stream, False

    def excerpt(self, rows: range, shape: Shape) -> Excerpt | None:
        """Where the draw that has just taken its key lies. None if it is the whole draw."""
        if not any(length % len(rows) == 0 for length in shape):
            return None
        is_plain = shape[0] == len(rows) and len(rows) not in shape[1:2] and len(shape) > 1
        dims = (
            [0] if is_plain and shape not in self._weights else self._batch_dims(len(rows), shape)
        )
        if dims is None and not self._has_looked:
            self._look()
            dims = self._batch_dims(len(rows), shape)
        if dims is None:
            dims = [0] if shape and shape[0] % len(rows) == 0 else []
            warnings.warn(
                f"Pipeline: a draw of shape {shape} may differ from the unpipelined one, since a "
                "stage reads values or draws row by row; give draws the batch as dim 0.",
                stacklevel=user_depth(),
            )
        if not dims:
            return None
        per_row = shape[dims[0]] // len(rows)
        return Excerpt(dims[0], rows.start * per_row, self._rows * per_row)

    def _number(self) -> Hashable:
        seed, draws, _ = current().stream
        return draws - self._start.draws if seed == self._start.seed else (seed, draws)

    def _batch_dims(self, rows: int, shape: Shape) -> Sequence[int] | None:
        whole = self._shapes.get(self._number())
        if whole is None or len(whole) != len(shape):
            return None
        dims = [dim for dim, length in enumerate(shape) if length != whole[dim]]
        fits = len(dims) < 2 and all(whole[dim] * rows == shape[dim] * self._rows for dim in dims)
        return dims if fits else None

    def _look(self) -> None:
        def note(shape: Shape) -> None:
            self._shapes[self._number()] = shape

        self._has_looked = True
        self._shapes.clear()
        modes = Modes(False, (_Listener(note),), autocast=current().modes.autocast)
        with resuming(modes, self._start), leaving_no_trace(), suppress(RuntimeError):
            self._run_whole()
