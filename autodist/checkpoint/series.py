"""The last few checkpoints of a run, so that one damaged save does not lose it."""

import operator
import os
import re
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from autodist.checkpoint import index
from autodist.checkpoint.files import DamageError
from autodist.checkpoint.folders import LOCK, Claim
from autodist.checkpoint.loading import load
from autodist.checkpoint.lockstep import on_all
from autodist.checkpoint.saving import Saving, finish_saving, saved_under
from autodist.checkpoint.tree import State

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)


class Series:
    """Checkpoints by step, each an ordinary one in `folder`, of which the newest `keep` are kept.

    >>> import tempfile
    >>> import autodist as ad
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     series, state = ad.checkpoint.Series(folder, keep=2), {"x": ad.zeros(2)}
    ...     for step in (10, 20, 30):
    ...         series.save(step, state)
    ...     series.steps(), series.load(state)
    ([20, 30], 30)
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = 3) -> None:
        if not hasattr(keep, "__index__") or keep < 1:
            raise ValueError(f"Series: keep is {keep!r}; give a positive integer.")
        self.folder, self.keep = Path(folder).absolute(), operator.index(keep)
        self._damaged: set[int] = set()
        """The steps that `load` has passed over."""

    def save(self, step: int, state: State, *, wait: bool = True) -> Saving | None:
        """As `checkpoint.save`. Older steps are removed only once this one is whole."""
        if not hasattr(step, "__index__") or step < 0:
            raise ValueError(f"Series.save: step is {step!r}; give an integer from 0 up.")
        step = operator.index(step)
        if len(set(steps := on_all("Series.save", "comparing the step", lambda: step))) > 1:
            raise ValueError(
                f"Series.save: the ranks give the steps {sorted(set(steps))}; give one."
            )
        return saved_under(
            Claim(self._path(step), self.folder, partial(self._prune, step)), state, wait
        )

    def steps(self) -> list[int]:
        """The steps whose saves have finished, in rising order. It is not collective."""
        while True:
            begun = self._begun()
            finished = [step for step in begun if (self._path(step) / index.INDEX).exists()]
            if begun == self._begun():  # or another job may have replaced all that were listed
                return finished

    def load(self, state: Any) -> int | None:
        """Fills `state` from the newest whole checkpoint, and returns its step. Collective.

        It returns None if no save has ever finished. It warns of a damaged checkpoint that it
        passes over, and raises ValueError if all are damaged.
        """
        finish_saving()
        passed: dict[int, str] = {}
        while steps := self._listed() - passed.keys():
            try:
                load(self._path(step := max(steps)), state)
            except (DamageError, FileNotFoundError) as error:
                if step in self._listed():  # or another job has removed it
                    passed[step] = str(error)
            else:
                self._damaged = set(passed)
                for each, fault in passed.items():
                    message = (
                        f"Series.load: step {each} is damaged, so step {step} was loaded. {fault}"
                    )
                    warnings.warn(message, stacklevel=2)
                return step
        if passed:
            faults = " ".join(passed.values())
            raise ValueError(f"Series.load: every checkpoint in {self.folder} is damaged. {faults}")
        if index.has_own_index(self.folder):
            message = (
                f"Series.load: {self.folder} has no steps, so nothing was loaded. It holds one "
                "checkpoint from checkpoint.save, which checkpoint.load opens."
            )
            warnings.warn(message, stacklevel=2)
        return None

    def _listed(self) -> set[int]:
        return set().union(*on_all("Series.load", "listing", self.steps))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _begun(self) -> list[int]:
        with suppress(FileNotFoundError):
            return sorted(int(m[1]) for m in map(_NAME.fullmatch, os.listdir(self.folder)) if m)
        return []

    def _prune(self, saved: int) -> None:
        """Damaged steps push out no whole one, and nor do later ones, which may be damaged."""
        self._damaged.discard(saved)
        finished = self.steps()
        whole = [step for step in finished if step <= saved and step not in self._damaged]
        oldest = min(whole[-self.keep :], default=saved)
        for step in set(self._begun()) - {step for step in finished if step >= oldest}:
            with suppress(OSError):  # what stays, a later save takes
                folder = self._path(step)
                for each in (folder / index.INDEX, *index.own_files(folder), folder / LOCK):
                    each.unlink(missing_ok=True)
                folder.rmdir()
