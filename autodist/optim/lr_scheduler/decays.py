"""The schedules that scale the rate by a function of the step."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from autodist.optim.lr_scheduler.base import LRScheduler
from autodist.optim.optimizer import Optimizer


class _Scaling(LRScheduler):
    """Scales the present rate rather than the first, so that schedules on one optimizer combine."""

    eta_min = 0.0

    def _factor(self, step: int) -> float:
        """How much is left, at `step`, of the first rate's height above `eta_min`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        step, floor, groups = self.last_epoch, self.eta_min, self.optimizer.param_groups
        now, before = self._factor(step), self._factor(step - 1) if step else 1
        if before == 0:
            return [g["lr"] + (base - floor) * now for g, base in zip(groups, self.base_lrs)]
        return [floor + (group["lr"] - floor) * (now / before) for group in groups]

    def _get_closed_form_lr(self) -> list[float]:
        floor, factor = self.eta_min, self._factor(self.last_epoch)
        return [floor + (base - floor) * factor for base in self.base_lrs]


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. A list gives each group a function of its own."""

    _unsaved = ("lr_lambdas",)

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda)
        self._require(all(map(callable, self.lr_lambdas)), "lr_lambdas", "functions of the step")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        return [base * f(self.last_epoch) for base, f in zip(self.base_lrs, self.lr_lambdas)]


class MultiplicativeLR(LambdaLR):
    """Scales the present rate by `lr_lambda(step)` at every step."""

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        step, rates = self.last_epoch, [group["lr"] for group in self.optimizer.param_groups]
        return [rate * f(step) for rate, f in zip(rates, self.lr_lambdas)] if step else rates


class ConstantLR(_Scaling):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor, self.total_iters = factor, total_iters
        self._require(0 <= factor <= 1, "factor", "in [0, 1]")
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1


class LinearLR(_Scaling):
    """Scales the rate from `start_factor` to `end_factor` over `total_iters` steps: a warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        self._require(0 <= start_factor <= 1, "start_factor", "in [0, 1]")
        self._require(0 <= end_factor <= 1, "end_factor", "in [0, 1]")
        self._require(total_iters >= 0, "total_iters", "0 or more")
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        if step >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * step / self.total_iters


class PolynomialLR(_Scaling):
    """Takes the rate down to 0 over `total_iters` steps, as (1 - step / total_iters) ** power."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        self._require(total_iters > 0, "total_iters", "positive")
        self._require(power >= 0, "power", "0 or more")
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return max(1 - step / self.total_iters, 0) ** self.power


class CosineAnnealingLR(_Scaling):
    """Takes the rate down to `eta_min` along half a cosine, over `T_max` steps."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        self._require(T_max > 0, "T_max", "positive")
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.T_max)) / 2


class StepLR(_Scaling):
    """Scales the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        self._require(step_size > 0, "step_size", "positive")
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    """Scales the rate by `gamma` every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return {"step_size": 1, **super()._translated(state_dict)}


class MultiStepLR(_Scaling):
    """Scales the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** bisect_right(self.milestones, step)

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        state = super()._translated(state_dict)
        if isinstance(state.get("milestones"), Mapping):
            state["milestones"] = sorted(Counter(state["milestones"]).elements())
        return state
