"""A microbatch's share of the whole batch's loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from autodist import ops
from autodist.core.context import Modes, current, resuming, setting
from autodist.core.journal import leaving_no_trace
from autodist.core.rng import rewind_stream, stream_position
from autodist.core.tensor import Tensor, as_tensor, meta_only
from autodist.core.trees import mapped

_PAIR = "have loss_fn return (total, count): the sum of the losses, and how many there are"


class _Counted(BaseException):
    """Leaves the user's loss function once it has shown how much each target counts."""


class _Whole(NamedTuple):
    """How many targets a mean has in the whole batch, and how much they count."""

    size: int
    weight: Tensor


class _Local(NamedTuple):
    """A mean that was taken over one microbatch."""

    mark: int
    total: Tensor
    weight: Tensor
    whole: _Whole | None


class MicrobatchLoss:
    """Microbatches are weighted by their rows, or by the count that comes with their total.

    A loss such as `cross_entropy` divides by a count of targets. In `loss_fn` it is given the whole
    batch's. Where that cannot be known, it must be the loss itself, or have equal counts.
    """

    def __init__(self, loss_fn: Callable[..., Any], targets: Any, rows: int) -> None:
        self._loss_fn, self._targets, self._rows = loss_fn, targets, rows
        self._wholes: dict[int, _Whole | None] = {}
        self._locals: list[_Local] = []
        self._sums: set[int] = set()
        self._unproven: defaultdict[Any, list[tuple[Tensor, int]]] = defaultdict(list)
        self._shares: list[Tensor] = []
        self._counts: list[Tensor] = []
        self.returns_pairs = self._gave_wholes = False

    def watching(self, stage: int, rows: int) -> setting:
        """The modes in which a stage runs on a microbatch."""
        self._locals.clear()
        return setting(mean=None if rows == self._rows else partial(self._in_stage, stage, rows))

    def share(self, output: Any, targets: Any, rows: int) -> Tensor:
        """What this microbatch adds to the loss, but for the factor that `total` gives."""
        position = stream_position()
        result = self._call(output, targets, rows)
        if isinstance(result, tuple) and not self.returns_pairs:
            self.returns_pairs = True
            if self._gave_wholes:  # the user's own count must go with the microbatch's own means
                rewind_stream(position)
                result = self._call(output, targets, rows)
        total, weight = _checked(result)
        local = next((each for each in self._locals if each.mark == total._fingerprint), None)
        if weight is None and local is not None:
            total, weight = local.total, local.weight
            for counts in self._unproven.values():
                counts[:] = [each for each in counts if each[0] is not weight]
        self._locals.clear()

        if weight is None:
            is_whole = rows == self._rows or total._fingerprint in self._sums
            share = total if is_whole else total * (rows / self._rows)
        elif rows == self._rows:
            share = total / weight
        elif local is not None and local.whole is not None and not self.returns_pairs:
            share = total / local.whole.weight
        elif weight.requires_grad:
            raise ValueError("Pipeline: the count that loss_fn gave needs a gradient; detach() it.")
        else:
            share = total / self._rows
            self._counts.append(weight)
        self._shares.append(share.detach())
        return share

    def total(self) -> tuple[Tensor, float]:
        """The step's loss, and the factor by which the shares' gradients become its own."""
        loss, factor = sum(self._shares[1:], self._shares[0]), 1.0
        if self._counts:
            counted = sum(map(_number, self._counts))
            factor = self._rows / counted if counted else math.inf
        return loss if factor == 1 else loss * factor, factor

    def doubt(self) -> str | None:
        """Why the means that were taken over microbatches are not the whole batch's."""
        for counts in self._unproven.values():
            rates = [_number(weight) / rows for weight, rows in counts]
            readable = rates and counts[0][0].device != "meta" and counts[0][0]._data is not None
            if readable and not math.isclose(min(rates), max(rates), rel_tol=1e-6):
                return (
                    "Pipeline: a loss such as cross_entropy was averaged within microbatches whose "
                    "targets count differently, which is not the whole batch's mean. That count "
                    f"is unknown in a stage, and once loss_fn has read the output; {_PAIR}."
                )
        return None

    def _call(self, output: Any, targets: Any, rows: int) -> Any:
        mean = None
        if rows < self._rows and not self.returns_pairs:
            mean = partial(self._in_loss, mapped(partial(self._blank, rows), output), rows, count())
        with setting(mean=mean):
            return self._loss_fn(output, targets)

    def _in_stage(self, stage: int, rows: int, total: Tensor, counts: Tensor | None) -> Tensor:
        return self._local_mean(stage, rows, total, counts, None)

    def _in_loss(
        self, blank: Any, rows: int, numbers: Iterator[int], total: Tensor, counts: Tensor | None
    ) -> Tensor:
        if counts is None:
            return self._local_mean("loss", rows, total, None, None)
        whole = self._whole(current().modes.once(numbers.__next__), blank)
        if whole is None or whole.size * rows != counts.size * self._rows:
            return self._local_mean("loss", rows, total, counts, whole)
        self._gave_wholes = True
        return total * (self._rows / rows) / whole.weight

    def _local_mean(
        self, place: Any, rows: int, total: Tensor, counts: Tensor | None, whole: _Whole | None
    ) -> Tensor:
        if counts is None:
            self._sums.add(total._fingerprint)
            return total
        weight = ops.sum(counts)
        mean = total / weight

        def note() -> None:
            if whole is None or whole.size != counts.size:  # or it is no mean over the batch
                self._unproven[place, len(self._locals)].append((weight, rows))
                self._locals.append(_Local(mean._fingerprint, total, weight, whole))

        current().modes.once(note)
        return mean

    def _blank(self, rows: int, x: Tensor) -> Tensor:
        """What the whole batch's output would be, without its values."""
        if not x.shape or x.shape[0] % rows:
            return meta_only(x._spec)
        return meta_only(x._spec.but(shape=(x.shape[0] // rows * self._rows, *x.shape[1:])))

    def _whole(self, number: int, blank: Any) -> _Whole | None:
        """The loss function's mean of that number. None if it depends on the output's values."""
        if number not in self._wholes:
            context, calls, self._wholes[number] = current(), count(), None

            def mean(total: Tensor, counts: Tensor | None) -> Tensor:
                if counts is not None and next(calls) == number:
                    raise _Counted(counts)
                return total

            modes = Modes(grad_enabled=False, autocast=context.modes.autocast, mean=mean)
            with resuming(modes, context.stream), leaving_no_trace():
                try:
                    self._loss_fn(blank, self._targets)
                except _Counted as found:
                    if not (counts := found.args[0])._spec.hollow:
                        self._wholes[number] = _Whole(counts.size, ops.sum(counts))
                except RuntimeError:
                    pass  # it reads the output's values
        return self._wholes[number]


def _checked(result: Any) -> tuple[Tensor, Tensor | None]:
    total, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    weight = None if weight is None else as_tensor(weight)
    for x in (total,) if weight is None else (total, weight):
        if not isinstance(x, Tensor) or x.size != 1:
            what = f"shape {x.shape}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise ValueError(
                f"Pipeline: loss_fn gave {what}; return the mean, one number, or {_PAIR}."
            )
    return total, weight


def _number(x: Tensor) -> float:
    """One where there is no value to read, as in a dry run."""
    return 1.0 if x.device == "meta" or x._data is None else float(x.item())
