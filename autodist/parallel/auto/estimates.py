"""Puts a profile together with replicas, ZeRO, recomputing and a pipeline, by formulas.

The figures are only good enough to choose what to dry-run.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from autodist.costs.machine import Machine
from autodist.costs.prices import collective_seconds, work_seconds
from autodist.costs.work import Work
from autodist.layout.dtypes import accumulator
from autodist.ops.distributed.buckets import BUCKET_BYTES
from autodist.parallel.auto.arrangement import Plan
from autodist.parallel.auto.dims import Cut
from autodist.parallel.auto.profiles import BACKWARD, FORWARD, KEPT, RESULT, SPIKE
from autodist.parallel.auto.subject import Subject

_MOST_MICROBATCHES = 512
_FILLINGS = (1.12, 1.06, 1.0, 0.94, 0.87, 0.75)
"""The shares of the memory to aim at by recomputing. Below the last, no more need be saved."""
_SCHEDULES = (("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("zero-bubble", 2), ("gpipe", 1))
"""Each with the number of stages on a mesh."""
BYTES, TRAINED, STATE, COUNT = range(4)
"""The columns of a table of weights."""


@dataclass(frozen=True, eq=False)
class Family:
    """The cuts inside one replica, and its profile for any rows: `fixed + rows * per_row`."""

    sizes: Mapping[str, int]
    plans: Mapping[str, Plan]
    fixed: np.ndarray
    per_row: np.ndarray
    weights: np.ndarray
    """By section: this rank's dense weights, and its experts'."""
    tied_bytes: float

    @cached_property
    def ranks(self) -> int:
        return math.prod(self.sizes.values())


def weights_table(
    subject: Subject, sizes: Mapping[str, int], inner: Cut
) -> tuple[np.ndarray, float]:
    """A family's `weights` and `tied_bytes`."""
    table, tied = np.zeros((2 * len(subject.blocks) + 1, 2, 4)), 0.0
    cuts = {"tp": inner, "ep": subject.threads.experts, "cp": subject.threads.sequence}
    for x, section in subject.homes.items():
        nbytes, learns = float(x.spec.nbytes), subject.trace.weights[x].learns
        for axis, cut in cuts.items():
            if x in cut:
                nbytes *= -(-x.spec.shape[cut[x]] // sizes[axis]) / x.spec.shape[cut[x]]
        state = 2 * nbytes * accumulator(x.spec.dtype).itemsize / x.spec.dtype.itemsize
        table[section, int(x in cuts["ep"])] += nbytes, nbytes * learns, state * learns, learns
        tied += nbytes * (x in subject.tied)
    return table, tied


class Choice(NamedTuple):
    """All that a search decides. `bounds` has the first block of each stage but the first."""

    family: Family
    pp: int
    dp: int
    zero: int
    recomputed: float
    microbatches: int
    schedule: str
    bounds: tuple[int, ...]

    @property
    def likenesses(self) -> tuple[Hashable, Hashable]:
        """Choices with the same first have about the same error in their estimates, and with the
        same second, very nearly."""
        rough = self.zero, self.pp > 1, self.microbatches > 1, self.schedule
        return rough, (*rough, self.family, self.pp, len(self.bounds), self.recomputed > 0)


class Estimate(NamedTuple):
    """`fullest` is the mesh that needs the most memory."""

    seconds: float
    nbytes: float
    fullest: int
    choice: Choice


def recomputed_blocks(count: int, share: float) -> list[int]:
    """So many of the blocks, evenly spread."""
    return [
        at
        for at in range(count)
        if math.ceil(round((at + 1) * share, 6)) > math.ceil(round(at * share, 6))
    ]


class _Load(NamedTuple):
    """One mesh's sums.

    Attributes:
        kept: What forward leaves of each microbatch.
        casts: What it leaves whatever the rows, which is mostly casts of weights.
        besides: The most that a pass needs on top.
        again: What is added to `backward`, `kept`, `casts` and `besides` if all blocks recompute.
    """

    number: int
    forward: float
    backward: float
    kept: float
    casts: float
    besides: float
    result: float
    blocks: int
    again: Sequence[float]

    def recomputing(self, share: float) -> "_Load":
        if not share:
            return self
        backward, kept, casts, besides = self.again
        return self._replace(
            backward=self.backward + share * backward,
            kept=self.kept + share * kept,
            casts=self.casts + share * casts,
            besides=self.besides + besides,
        )


class Estimator:
    def __init__(self, subject: Subject, machine: Machine, family: Family) -> None:
        self._subject, self._machine, self._family = subject, machine, family
        self._narrowing = 0.5 if subject.autocasts else 1
        self._loads = lru_cache(maxsize=None)(self._sums)
        self._weights = lru_cache(maxsize=None)(self._weight_costs)
        self._partitions = lru_cache(maxsize=None)(self._ways_to_part)

    def everything(self, pipelines: bool) -> Iterator[Estimate]:
        """The choices of this family, less those that save memory for nothing."""
        subject, family = self._subject, self._family
        spare = self._machine.ranks // family.ranks
        for pp in divisors(spare):
            shapes = _SCHEDULES if pp > 1 else _SCHEDULES[:1]
            has_replicas = spare // pp * family.ranks > family.sizes["tp"]
            for (schedule, chunks), zero in product(shapes, (0, 1, 3) if has_replicas else (0,)):
                if pp == 1 or (pipelines and pp * chunks <= len(subject.stack)):
                    for bounds in self._partitions(pp * chunks):
                        yield from self._savings(
                            Choice(family, pp, spare // pp, zero, 0, 1, schedule, bounds)
                        )

    def _savings(self, choice: Choice) -> Iterator[Estimate]:
        memory, blocks = self._machine.memory, len(self._subject.blocks)
        for count in self._microbatches(choice):
            yield (plain := self.of(choice._replace(microbatches=count)))
            if plain.nbytes < _FILLINGS[-1] * memory and choice.pp == 1:
                return
            if plain.nbytes < _FILLINGS[-1] * memory or not blocks:
                continue
            yield (lean := self.of(plain.choice._replace(recomputed=1)))
            saved = max(plain.nbytes - lean.nbytes, 1)
            counts = {
                math.ceil((plain.nbytes - aim * memory) / saved * blocks) for aim in _FILLINGS
            }
            for each in sorted(each for each in counts if 0 < each < blocks):
                yield self.of(plain.choice._replace(recomputed=each / blocks))

    def _microbatches(self, choice: Choice) -> list[int]:
        if not self._subject.splits:
            return [1]
        rows = -(-self._subject.rows // (choice.dp * self._family.sizes["ep"]))
        counts = {*divisors(rows), *(2**power for power in range(rows.bit_length()))}
        least = 1 if choice.pp == 1 else 2
        return sorted(each for each in counts if least <= each <= _MOST_MICROBATCHES)

    def _ways_to_part(self, count: int) -> list[tuple[int, ...]]:
        """The stack in stages of equal time, and in stages of equally many blocks."""
        stack = self._subject.stack
        if count == 1:
            return [()]
        table = self._family.fixed + self._family.per_row
        ends = np.cumsum(table[:, FORWARD] + table[:, BACKWARD])
        before = [float(ends[2 * block]) for block in stack[1:]]
        even = tuple(stack[len(stack) * stage // count] for stage in range(1, count))
        return list(
            dict.fromkeys(
                [tuple(stack[1 + at] for at in _balanced(before, float(ends[-1]), count)), even]
            )
        )

    def of(self, choice: Choice, batch: int | None = None) -> Estimate:
        """For the subject's batch, or one of so many rows."""
        machine, family = self._machine, self._family
        pp, count, zero = choice.pp, choice.microbatches, choice.zero
        chunks = (len(choice.bounds) + 1) // pp
        rows = -(-(batch or self._subject.rows) // (count * choice.dp * family.sizes["ep"]))
        neighbours = 0, machine.ranks // pp
        period = work = ending = peak = 0.0
        fullest = 0
        loads = [
            each.recomputing(choice.recomputed) for each in self._loads(pp, choice.bounds, rows)
        ]
        for load in loads:
            costs = self._weights(pp, choice.bounds, load.number, choice.dp, zero)
            own, after = load.forward + load.backward, costs.update
            if zero == 3:
                gather = costs.gather * self._narrowing
                own += self._exposed(gather, load.forward, load.blocks)
                own += self._exposed(gather + costs.reduce, load.backward, load.blocks)
            else:
                after += self._exposed(costs.reduce, load.backward, load.blocks) + costs.gather
            own += costs.accumulate * (count - 1) / count
            links = 0 if pp == 1 else 4 * chunks - 2 * (load.number in (0, pp - 1))
            own += links * collective_seconds(machine, "exchange", load.result, neighbours)
            period, work, ending = max(period, own), work + own / len(loads), max(ending, after)

            activations = load.kept * _in_flight(choice, load.number, chunks)
            activations += 0 if zero == 3 else load.casts
            gradients = costs.whole_gradients if count > 1 and zero != 3 else costs.gradients
            both = activations + gradients if count > 1 else max(activations, gradients)
            if (nbytes := costs.resident + both + load.besides) > peak:
                peak, fullest = nbytes, load.number
        idle = (pp - 1) * work / chunks
        if choice.schedule == "zero-bubble":
            idle *= 1 / 3 if count >= pp else 2 / 3
        loan = 2 * collective_seconds(machine, "exchange", family.tied_bytes, neighbours) * (pp > 1)
        seconds = max(count * work + idle, count * period + idle / 2) + ending + loan
        return Estimate(seconds, peak, fullest, choice)

    def _exposed(self, sending: float, computing: float, blocks: int) -> float:
        """What is left of collectives that go on beside a pass. The last block's hides nowhere."""
        hidden = sending * self._machine.overlap
        return sending - hidden + max(hidden - computing * (1 - 1 / blocks), hidden / blocks)

    def _sections(self, pp: int, bounds: Sequence[int], number: int) -> np.ndarray:
        ends = [0, *(2 * block + 1 for block in bounds), len(self._family.fixed)]
        return np.concatenate(
            [np.arange(*ends[at : at + 2]) for at in range(number, len(ends) - 1, pp)]
        )

    def _sums(self, pp: int, bounds: tuple[int, ...], rows: int) -> list[_Load]:
        family = self._family
        table, is_block = family.fixed + rows * family.per_row, np.arange(len(family.fixed)) % 2
        kept, casts = rows * family.per_row[:, KEPT], family.fixed[:, KEPT]
        again = np.stack([table[:, FORWARD], table[:, RESULT] - kept, -casts]) * is_block
        added = np.stack([table[:, FORWARD], table[:, BACKWARD], kept, casts, *again], 1)
        spikes = table[:, SPIKE]
        largest = np.stack([spikes, spikes + is_block * table[:, KEPT], table[:, RESULT]], 1)
        # Of the meshes in the middle, only the first and the busiest can set the pace or the peak.
        stages = np.add.reduceat(added[:, 0] + added[:, 1], [0, *(2 * at + 1 for at in bounds)])
        loads = []
        for number in sorted({0, 1 % pp, int(stages.reshape(-1, pp).sum(0).argmax()), pp - 1}):
            own = self._sections(pp, bounds, number)
            forward, backward, held, cast, *more = added[own].sum(0).tolist()
            spike, replay, result = largest[own].max(0).tolist()
            rest = spike, result, max(len(own) // 2, 1), (*more, replay - spike)
            loads.append(_Load(number, forward, backward, held, cast, *rest))
        return loads

    def _weight_costs(
        self, pp: int, bounds: tuple[int, ...], number: int, dp: int, zero: int
    ) -> "_Costs":
        machine, sizes = self._machine, self._family.sizes
        table = self._family.weights[self._sections(pp, bounds, number)]
        groups = _replicas(dp, sizes["ep"], sizes["cp"], sizes["tp"])
        costs = np.zeros(len(_Costs._fields))
        for kind, group in enumerate(groups):
            nbytes, trained, state, count = table[:, kind].sum(0).tolist()
            parts = len(group) if zero else 1
            buckets = max(min(count, trained * sizes["tp"] // BUCKET_BYTES), 1)

            def moving(
                name: str, total: float, group: Sequence[int] = group, buckets: float = buckets
            ) -> float:
                sent = total / buckets * (len(group) - 1) / len(group)
                return buckets * collective_seconds(machine, name, sent, group) if total else 0.0

            gathered = (
                2 * table[:, kind, BYTES].max() * self._narrowing + table[:, kind, TRAINED].max()
            )
            update = Work("adam", nbytes=int((3 * trained + 2 * state) / parts))
            adding = Work("add", nbytes=int(3 * trained / (parts if zero == 3 else 1)))
            costs += _Costs(
                reduce=moving("reduce_scatter", trained)
                if zero
                else moving("all_reduce", 2 * trained),
                gather=moving("all_gather", {0: 0, 1: trained, 3: nbytes}[zero]),
                update=work_seconds(machine, update) * bool(count),
                accumulate=(work_seconds(machine, adding) + count * machine.dispatch_latency)
                * bool(count),
                resident=state / parts + (nbytes / parts + gathered if zero == 3 else nbytes),
                gradients=trained / parts,
                whole_gradients=trained,
            )
        return _Costs(*costs.tolist())


class _Costs(NamedTuple):
    """What a mesh's weights cost: four times, and three sizes."""

    reduce: float
    gather: float
    update: float
    accumulate: float
    resident: float
    gradients: float
    whole_gradients: float


@lru_cache(maxsize=256)
def _replicas(dp: int, ep: int, cp: int, tp: int) -> list[tuple[int, ...]]:
    """The ranks that have rank 0's dense weights, and those that have its experts."""
    ranks = np.arange(0, dp * ep * cp * tp, tp).reshape(dp, ep, cp)
    return [tuple(each.ravel().tolist()) for each in (ranks, ranks[:, 0])]


def _in_flight(choice: Choice, number: int, chunks: int) -> float:
    """How many microbatches' activations a mesh holds at most."""
    pp, later = choice.pp, choice.pp - 1 - number
    if choice.schedule == "gpipe":
        return choice.microbatches
    later = pp - 1 if choice.schedule == "zero-bubble" else later
    ahead = 1 + later if chunks == 1 else ((chunks - 1) * pp + 1 + 2 * later) / chunks
    return min(ahead, choice.microbatches)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


def _balanced(cuts: Sequence[float], total: float, count: int) -> list[int]:
    """Which of the rising `cuts` part `total` into `count` pieces, with the longest least."""

    def chosen(limit: float) -> list[int] | None:
        found, start, at = [], 0.0, -1
        for left in range(count - 1, 0, -1):
            furthest = min(bisect_right(cuts, start + limit) - 1, len(cuts) - left)
            if furthest <= at:
                return None
            found.append(at := furthest)
            start = cuts[at]
        return found if total - start <= limit else None

    low, high = 0.0, total * 1.01
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (middle, high) if chosen(middle) is None else (low, middle)
    return chosen(high) or list(range(count - 1))
