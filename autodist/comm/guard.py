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

from autodist.comm import reports
from autodist.comm.header import UNKNOWN, Call, read_header
from autodist.comm.transport import Transport


class Probe(NamedTuple):
    """`chain` lists waiting ranks and their headers; the last awaits exchange `number`."""

    wait: int
    chain: tuple[tuple[int, bytes], ...]
    number: int


class Guard:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.begun: defaultdict[int, int] = defaultdict(int)
        """How many exchanges this rank has begun with each peer."""
        self.checks_values = os.environ.get("AUTODIST_CHECK") != "0"
        self.timeout = timeout_seconds()
        self.quits_at = math.inf
        """When a rank whose program has failed stops waiting for the others to end too."""
        self._probes: dict[tuple[int, int], Probe] = {}
        self._passed_on: set[tuple[int, int]] = set()
        self._wait = 0

    def check(self, call: Call, peer: int, message: bytearray) -> None:
        """Judges a header whose leading bytes differ from this rank's."""
        mine, theirs = read_header(call.header), read_header(message)
        sides = (self.transport.rank, mine), (peer, theirs)
        if mine.route != theirs.route:
            self.transport.fail(reports.different_routes(*sides))
        if call.fingerprint == UNKNOWN:
            call.fingerprint = theirs.fingerprint
        elif self.checks_values and theirs.fingerprint not in (UNKNOWN, call.fingerprint):
            self.transport.fail(reports.different_values(*sides))

    def read_notes(self) -> None:
        """Keeps the probes of ranks that still wait for this one."""
        for note in self.transport.notes():
            if isinstance(note, str):  # another rank's report, for this one to print
                self.transport.fail(note)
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
                    self.transport.fail(reports.deadlock(cycle))
                continue
            asker = (ranks[0] if ranks else rank, probe.wait)
            if asker not in self._passed_on:
                self._passed_on.add(asker)
                chain = (*probe.chain, (rank, call.header))
                for peer, number in missing:
                    self.transport.post(peer, Probe(probe.wait, chain, number))

    def expire(self, call: Call, missing: Sequence[tuple[int, int]]) -> NoReturn:
        waiter = self.transport.rank, read_header(call.header)
        self.transport.fail(reports.timed_out(waiter, [p for p, _ in missing], self.timeout))

    def refuse_waiters(self, how: str, site: str | None) -> None:
        """Called once this rank's program has ended: whoever waits for it would wait for ever."""
        self.read_notes()
        for probe in self._probes.values():
            peer, header = probe.chain[-1]
            waiter = peer, read_header(header)
            self.transport.fail(reports.left_early(self.transport.rank, how, site, waiter))
        if time.monotonic() > self.quits_at:
            self.transport.fail(reports.failed_alone(self.transport.rank, how, site))


def timeout_seconds() -> float:
    text = os.environ.get("AUTODIST_TIMEOUT") or "1800"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise ValueError(f"AUTODIST_TIMEOUT is {text!r}; give a positive number of seconds.")
    return seconds
