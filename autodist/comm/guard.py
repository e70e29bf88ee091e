"""Tells a mistake from slowness.

Two ranks number the exchanges between them, and each opens with a header. A header that differs
is a divergence. A header that does not come is a question for the peer: the waiting rank posts a
probe, and a peer that is itself waiting, and has not begun that exchange, passes it on. A probe
that comes home has found a circle of waits. A busy peer never answers, so it is never accused.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from autodist.backend.cuda import vetoes
from autodist.comm import reports
from autodist.comm.header import UNKNOWN, Call, read_header
from autodist.comm.transport import Transport


class Probe(NamedTuple):
    """`chain` lists waiting ranks and their headers; the last awaits exchange `number`."""

    wait: int
    chain: tuple[tuple[int, bytes], ...]
    number: int


class Pause(NamedTuple):
    """A rank has stopped at a debugger's prompt, or gone on from it."""

    begins: bool


class Guard:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.begun: defaultdict[int, int] = defaultdict(int)
        """How many exchanges this rank has begun with each peer."""
        self.checks_values = os.environ.get("AUTODIST_CHECK") != "0"
        self.timeout = timeout_seconds()
        self.quits_at = math.inf
        """When a rank whose program has failed stops waiting for the others to end too."""
        self._resumed_at = -math.inf
        """When a rank last went on from a prompt; infinite while it is there."""
        self._probes: dict[tuple[int, int], Probe] = {}
        self._passed_on: set[tuple[int, int]] = set()
        self._wait = 0

    def fail(self, report: str, *peers: int) -> NoReturn:
        """Ends the job with a report about this rank and these others."""
        hosts, ranks = self.transport.hosts, sorted({self.transport.rank, *peers})
        self.transport.fail(f"{report}\n{reports.hosts_of(ranks, hosts)}" if hosts else report)

    def check(self, call: Call, peer: int, message: bytearray) -> None:
        """Judges a header whose leading bytes differ from this rank's."""
        mine, theirs = read_header(call.header), read_header(message)
        sides = (self.transport.rank, mine), (peer, theirs)
        if mine.route != theirs.route:
            self.fail(reports.different_routes(*sides), peer)
        if call.fingerprint == UNKNOWN:
            call.fingerprint = theirs.fingerprint
        elif self.checks_values and theirs.fingerprint not in (UNKNOWN, call.fingerprint):
            self.fail(reports.different_values(*sides), peer)

    def read_notes(self) -> None:
        """Keeps the probes of ranks that still wait for this one."""
        for note in self.transport.notes():
            if isinstance(note, str):  # another rank's report, for this one to print
                self.transport.fail(note)
            if isinstance(note, vetoes.Veto):
                vetoes.job.vetoed.add(note.kind)
                continue
            if isinstance(note, Pause):
                self._resumed_at = math.inf if note.begins else time.monotonic()
                continue
            origin, sender = note.chain[0][0], note.chain[-1][0]
            self._probes[origin, sender] = note
        self._probes = {
            key: probe for key, probe in self._probes.items() if self.begun[key[1]] <= probe.number
        }

    def begin_wait(self) -> None:
        self._wait += 1
        self._passed_on.clear()

    def ask(self, call: Call, missing: Sequence[tuple[int, int]]) -> None:
        """Probes the `missing` (peer, exchange number) pairs, for this rank and for its waiters."""
        self.read_notes()
        rank = self.transport.rank
        for probe in (Probe(self._wait, (), 0), *self._probes.values()):
            ranks = [each for each, _ in probe.chain]
            if rank in ranks:
                # The circle still stands only if this rank has not moved since it asked.
                if ranks[0] == rank and probe.wait == self._wait:
                    cycle = [(each, read_header(header)) for each, header in probe.chain]
                    self.fail(reports.deadlock(cycle), *ranks)
                continue
            asker = (ranks[0] if ranks else rank, probe.wait)
            if asker not in self._passed_on:
                self._passed_on.add(asker)
                chain = (*probe.chain, (rank, call.header))
                for peer, number in missing:
                    self.transport.post(peer, Probe(probe.wait, chain, number))

    def is_overdue(self, waited: float) -> bool:
        """Time that a rank spends in the debugger does not count."""
        return min(waited, time.monotonic() - self._resumed_at) > self.timeout

    def expire(self, call: Call, missing: Sequence[tuple[int, int]]) -> NoReturn:
        waiter = self.transport.rank, read_header(call.header)
        peers = [peer for peer, _ in missing]
        self.fail(reports.timed_out(waiter, peers, self.timeout), *peers)

    def refuse_waiters(self, how: str, site: str | None) -> None:
        """Called once this rank's program has ended: whoever waits for it would wait for ever."""
        self.read_notes()
        for probe in self._probes.values():
            peer, header = probe.chain[-1]
            waiter = peer, read_header(header)
            self.fail(reports.left_early(self.transport.rank, how, site, waiter), peer)
        if time.monotonic() > self.quits_at:
            self.fail(reports.failed_alone(self.transport.rank, how, site))


def timeout_seconds() -> float:
    return seconds_in("AUTODIST_TIMEOUT", 1800)


def seconds_in(variable: str, default: float, off: bool = False) -> float:
    """A positive number from the environment. With `off` it may be 0."""
    text = os.environ.get(variable) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not (seconds > 0 or (off and seconds == 0)):
        advice = "a positive number of seconds" + ", or 0 for none" * off
        raise ValueError(f"{variable} is {text!r}; give {advice}.")
    return seconds
