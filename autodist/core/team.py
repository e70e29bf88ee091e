"""The ranks with which a kernel trades while it runs, as attention's ring and the experts do."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from autodist.backend import backend_for
from autodist.backend.base import Array, Kernel, runs_of
from autodist.comm import collectives
from autodist.comm.channel import Channel
from autodist.comm.header import UNKNOWN, Call
from autodist.core.context import Context
from autodist.core.decide import Decision
from autodist.core.move import CommEvent
from autodist.layout.dtypes import DType
from autodist.layout.mesh import group_along
from autodist.layout.split import Shape

Blank: TypeAlias = tuple[Shape, DType]
"""An array that is to come."""


class Team:
    """This rank and those along the axes that an op's rule names, numbered as a cut would.

    A team of one never trades. Where nothing is sent, as in a dry run, zeros arrive.

    Attributes:
        axes: The names of those axes.
        group: The members' ranks.
        own: This rank's number among them.
        inputs: The specs in which the kernel has its operands.
        outputs: Those of its results.
    """

    def __init__(self, op: str, decision: Decision, rank: int) -> None:
        self.rank, self.inputs, self.outputs = rank, decision.inputs, decision.outputs
        spec, axes, mesh = self.outputs[0], decision.among, self.outputs[0].mesh
        self.backend = backend_for(spec.device)
        self.group = (rank,) if mesh is None else group_along(mesh, axes, rank)
        self.own, self.size = self.group.index(rank), len(self.group)
        self._op, self._digest, self._spec = op, decision.digest, spec
        self.axes = () if mesh is None else tuple(mesh._names[axis] for axis in axes)
        self._where = f"for {op}: {spec} on {mesh}"
        self._observers: Sequence[Callable[[CommEvent], None]] = ()
        self._channel: Channel | None = None
        self._mark = UNKNOWN

    def during(self, context: Context, fingerprint: int) -> "Team":
        """The team for one call of its op."""
        team = copy.copy(self)
        team._observers, team._mark = context.comm_observers, fingerprint
        team._channel = None if self.backend.device == "meta" else context.channel
        return team

    def start(
        self,
        name: str,
        sent: Mapping[int, Sequence[Array]],
        wanted: Mapping[int, Sequence[Blank]],
        overlaps: bool = False,
    ) -> Callable[[], dict[int, list[Array]]]:
        """Begins to send and receive arrays, by member, and returns what waits for them.

        Two members must start their trades with each other in the same order.
        """
        arrived = {member: self._blanks(blanks) for member, blanks in wanted.items()}
        members = [each for each in sorted({*sent, *wanted}) if sent.get(each) or wanted.get(each)]
        if not members:
            return lambda: arrived
        ranks = [self.group[member] for member in members]
        nbytes = sum(x.nbytes for arrays in sent.values() for x in arrays)
        self._announce(name, nbytes, [*ranks, self.rank], overlaps)
        if (channel := self._channel) is None:
            return lambda: arrived
        call, tasks = self._call(name), []
        pairs = [zip_longest(sent.get(each, ()), arrived.get(each, ())) for each in members]
        for layer in zip_longest(*pairs):
            peers, pieces, slots = zip(*((rank, *pair) for rank, pair in zip(ranks, layer) if pair))
            tasks.append(channel.start(channel.swap(call, self.backend, peers, pieces, slots)))

        def finish() -> dict[int, list[Array]]:
            for task in tasks:
                channel.finish(task)
            return arrived

        return finish

    def poll(self) -> None:
        """Lets what has been started move on."""
        if self._channel is not None:
            self._channel.poll()

    def all_to_all(
        self, rows: Array, sent: Sequence[int], received: Sequence[int], bound: int
    ) -> Array:
        """Sends each member its count of consecutive `rows`, and gives what arrives, in order.

        `bound` is at least any member's bytes, and is the same on all.
        """
        if self.size == 1:
            return rows
        backend, own, row_bytes = self.backend, self.own, rows.nbytes // max(rows.shape[0], 1)
        self._announce("all_to_all", (sum(sent) - sent[own]) * row_bytes, self.group, False)
        (out,) = self._blanks([((sum(received), *rows.shape[1:]), rows.dtype)])
        if backend.device == "meta":
            return out
        pieces = [rows[run] for run in runs_of(sent)]
        slots = [out[run] for run in runs_of(received)]
        backend.copy_into(slots[own], pieces[own])
        if (channel := self._channel) is not None:
            trade = backend, "all_to_all", self.group, pieces, slots, bound
            channel.run(collectives.exchange(channel, self._call("all_to_all"), *trade))
        return out

    def _blanks(self, blanks: Sequence[Blank]) -> list[Array]:
        if self._channel is None:
            return [self.backend.full(shape, 0, dtype) for shape, dtype in blanks]
        return [self.backend.empty(*blank) for blank in blanks]

    def _call(self, name: str) -> Call:
        return Call(self._digest, self._mark, f"{name} {self._where}".encode())

    def _announce(self, name: str, nbytes: int, ranks: Sequence[int], overlaps: bool) -> None:
        for observer in self._observers:
            what = name, self.axes, nbytes, self._op, self._spec, self._spec
            observer(CommEvent(*what, group=tuple(ranks), overlaps=overlaps))


class Teamwork:
    """A kernel that trades. Its first argument is the team."""

    def __init__(self, team: Team, kernel: Kernel) -> None:
        self._team, self._kernel = team, kernel

    def start(self, context: Context, parts: list[Array], fingerprint: int) -> Any:
        with np.errstate(all="ignore"):
            return self._kernel(self._team.during(context, fingerprint), *parts)
