"""The trial before a kind of call first goes to cuDNN or cuBLAS, and the veto if it fails.

Ranks cannot vote at a kind's first use, since only some may ever reach it. They need not: what
they have installed is agreed as the job starts, and a trial has fixed data, so equal machines reach
one verdict. A rank that fails all the same posts a veto, for which nobody waits.
"""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

SETTING = "AUTODIST_CUDNN"
SWITCHED_OFF = "0"
MISSING = "missing"


class Veto(NamedTuple):
    """The note that tells another rank."""

    kind: str


@dataclass
class Job:
    offers: dict[str, int] | None = None
    """Each `offer()` among the ranks, with the first rank that made it. None if there is one."""
    vetoed: set[str] = field(default_factory=set)
    unsent: list[str] = field(default_factory=list)
    trade: Callable[[], None] = lambda: None
    """Posts what is unsent and takes in what has arrived, without waiting."""


job = Job()


def offer() -> str:
    """This rank's setting, or that it lacks cuDNN. It loads nothing."""
    setting = os.environ.get(SETTING) or "1"
    found = sys.modules["cudnn"] if "cudnn" in sys.modules else importlib.util.find_spec("cudnn")
    return MISSING if setting == "1" and found is None else setting


def failure_of(action: Callable[[], None]) -> str | None:
    """What `action` raises, in one line."""
    try:
        action()
    except MemoryError:
        raise  # it says nothing of the library, and may strike one rank alone
    except Exception as error:
        return one_line(error)
    return None


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__


class Trials:
    """Those of one library. `instead` tells the user what takes over from it."""

    def __init__(self, library: str, instead: str) -> None:
        self._library, self._instead = library, instead
        self._passed: set[str] = set()

    def allow(self, kind: str, trial: Callable[[], None]) -> bool:
        """Whether calls of this kind may go to it. The first time, `trial` must not raise."""
        job.trade()
        if kind not in self._passed and kind not in job.vetoed:
            if failure := failure_of(trial):
                self.veto(kind, failure)
            else:
                self._passed.add(kind)
                job.trade()  # a veto may have come meanwhile
        return kind not in job.vetoed

    def veto(self, kind: str, failure: str) -> None:
        job.trade()
        if kind not in job.vetoed:
            job.vetoed.add(kind)
            job.unsent.append(kind)
            job.trade()
            message = f"{self._library} is not used for {kind}: {failure}. {self._instead}"
            warnings.warn(f"autodist: {message}", RuntimeWarning, stacklevel=1)
