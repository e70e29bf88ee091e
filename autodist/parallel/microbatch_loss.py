"""A microbatch's share of the whole batch's loss."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from autodist import ops
from autodist.core.context import current, setting
from autodist.core.tensor import Tensor, meta_only
from autodist.nn.counting import counting_by
from autodist.ops.array.slicing import slice_along
from autodist.transforms.recompute import replaying, within


class _Counted(BaseException):
    """Leaves the user's loss function once it has shown how much each target counts."""


class MicrobatchLoss:
    """Microbatches are weighted by their rows. A loss such as `cross_entropy` divides by a count
    of targets instead, and is given the whole batch's."""

    def __init__(self, loss_fn: Callable[..., Tensor], targets: Any, rows: int) -> None:
        self._loss_fn, self._targets, self._rows = loss_fn, targets, rows
        self._wholes: dict[int, tuple[int, Tensor] | None] = {}

    def __call__(self, output: Any, rows: range) -> Tensor:
        targets = _each(lambda x: slice_along(x, 0, rows), self._targets)
        if len(rows) == self._rows:
            return self._loss_fn(output, targets)
        blank = _each(partial(self._blank, len(rows)), output)
        calls, numbers = count(), {}

        def mean(total: Tensor, counts: Tensor) -> Tensor:
            if not replaying():
                numbers[total._fingerprint] = next(calls)
            whole = self._whole(numbers[total._fingerprint], blank)
            if whole is None or whole[0] * len(rows) != counts.size * self._rows:
                return total / ops.sum(counts)  # a mean over something other than the batch
            return total * (self._rows / len(rows)) / whole[1]

        with within(partial(counting_by, mean)):
            return self._loss_fn(output, targets) * (len(rows) / self._rows)

    def _blank(self, rows: int, x: Any) -> Any:
        """What the whole batch's output would be, without its values."""
        if not isinstance(x, Tensor):
            return x
        if not x.shape or x.shape[0] % rows:
            return meta_only(x._spec)
        return meta_only(x._spec.but(shape=(x.shape[0] // rows * self._rows, *x.shape[1:])))

    def _whole(self, number: int, blank: Any) -> tuple[int, Tensor] | None:
        """How many targets the loss function's mean of that number has in the whole batch, and
        how much they count. It is None if that depends on the output's values."""
        if number not in self._wholes:
            calls, self._wholes[number] = count(), None

            def mean(total: Tensor, counts: Tensor) -> Tensor:
                if next(calls) == number:
                    raise _Counted(counts)
                return total

            with setting(grad_enabled=False, draws=current().draws, rows=0, rows_before=0):
                try:
                    with counting_by(mean):
                        self._loss_fn(blank, self._targets)
                except _Counted as found:
                    if not (counts := found.args[0])._spec.hollow:
                        self._wholes[number] = counts.size, ops.sum(counts)
        return self._wholes[number]


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each(function, each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [_each(function, each) for each in value]
        return getattr(value, "_make", type(value))(items)
    return function(value)
