"""Schedules that are made of others."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from autodist.optim.lr_scheduler.base import LRScheduler
from autodist.optim.lr_scheduler.plateau import ReduceLROnPlateau
from autodist.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    _unsaved = ("schedulers", "_schedulers")

    def _take(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name, self.schedulers = type(self).__name__, list(schedulers)
        self._require(bool(self.schedulers), "schedulers", "one or more schedules")
        self._attach(optimizer or self.schedulers[0].optimizer)
        for each in self.schedulers:
            if each.optimizer is not self.optimizer:
                raise ValueError(f"{name}: a scheduler has another optimizer; give all the same.")
            if isinstance(each, ReduceLROnPlateau):
                raise ValueError(
                    f"{name}: ReduceLROnPlateau needs a metric at each step; step it by itself."
                )

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of each schedule."""
        return super().state_dict() | {"schedulers": [s.state_dict() for s in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a `state_dict()` of the same schedules, be it PyTorch's."""
        schedulers, saved = self.schedulers, self._translated(state_dict)["schedulers"]
        if len(saved) != len(schedulers) or any(
            set(each._translated(state)) != set(each.state_dict())
            for each, state in zip(schedulers, saved)
        ):
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: the state is not of the schedules "
                f"{[type(each).__name__ for each in schedulers]}; build the ones that saved it."
            )
        super().load_state_dict(state_dict)
        self.schedulers = schedulers
        for each, state in zip(schedulers, saved):
            each.load_state_dict(state)

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        state = super()._translated(state_dict)
        state["schedulers"] = state_dict.get("schedulers", state_dict.get("_schedulers", ()))
        if "_milestones" in state:
            state["milestones"] = state.pop("_milestones")
        return {"base_lrs": self.base_lrs, "last_epoch": self.last_epoch} | state

    def _get_closed_form_lr(self) -> list[float]:
        raise TypeError(f"{type(self).__name__}.step cannot jump to an epoch; call it with none.")


class SequentialLR(_Combined):
    """Runs `schedulers` one after another. At each milestone the next starts from its step 0."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._take(optimizer, schedulers)
        self.milestones = list(milestones)
        self._require(
            len(milestones) == len(schedulers) - 1 and self.milestones == sorted(milestones),
            "milestones",
            f"in rising order, with one step between each two of the {len(schedulers)} schedulers",
        )
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self.step()

    def get_lr(self) -> list[float]:
        """Steps the schedule whose turn it is, and returns its rates. `step` calls this."""
        active = self.schedulers[bisect_right(self.milestones, self.last_epoch)]
        if self.last_epoch in (0, *self.milestones):
            active._rewind()
            self._set_rates(self.base_lrs)
        active.step()
        return active.get_last_lr()


class ChainedScheduler(_Combined):
    """Steps all of `schedulers` at every step, so that their factors multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._take(optimizer, schedulers)
        # Each has taken its step 0 already.
        self.last_epoch, self.base_lrs = 0, list(self.schedulers[0].base_lrs)
        self._set_rates(group["lr"] for group in self.optimizer.param_groups)

    def get_lr(self) -> list[float]:
        """Steps each schedule, and returns the last one's rates. `step` calls this."""
        for each in self.schedulers:
            each.step()
        return self.schedulers[-1].get_last_lr()

    def _rewind(self) -> None:
        super()._rewind()
        for each in self.schedulers:
            each._rewind()
