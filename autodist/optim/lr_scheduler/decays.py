"""Learning-rate schedules, as in PyTorch. Call `step()` after the optimizer's, on every rank.

>>> import autodist as ad
>>> optimizer = ad.optim.SGD([ad.nn.Parameter([1.0])], lr=1.0)
>>> warm_up = LinearLR(optimizer, 0.5, total_iters=2)
>>> schedule = SequentialLR(optimizer, [warm_up, CosineAnnealingLR(optimizer, 2)], [2])
>>> for _ in range(5):
...     print(schedule.get_last_lr())
...     schedule.step()
[0.5]
[0.75]
[1.0]
[0.5]
[0.0]
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from autodist.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """The base of the schedules. A subclass writes `get_lr`, from `last_epoch` and `base_lrs`."""

    _unsaved: tuple[str, ...] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: got {type(optimizer).__name__}; pass the optimizer first.")
        if last_epoch != -1 and not all("initial_lr" in g for g in optimizer.param_groups):
            raise ValueError(
                f'{name}: last_epoch is {last_epoch}, but the optimizer has no "initial_lr" to '
                "resume from; load its state first, or use the schedule's load_state_dict."
            )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method; write one.")

    def get_last_lr(self) -> list[float]:
        """The rate that the last `step` gave each group."""
        return list(self._last_lr)

    def step(self) -> None:
        """Moves on by one step, and sets each group's "lr"."""
        self.last_epoch += 1
        self._last_lr = [float(rate) for rate in self.get_lr()]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position. The present rates are the optimizer's state."""
        return deepcopy({k: v for k, v in vars(self).items() if k not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the settings and position in a `state_dict()` of the same kind of schedule."""
        own = self.state_dict()
        if set(state_dict) != set(own):
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: got the keys {sorted(state_dict)}, not "
                f"{sorted(own)}; load them into the kind of schedule that saved them."
            )
        vars(self).update(deepcopy(dict(state_dict)))

    def _require(self, holds: bool, name: str, need: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {name} is {getattr(self, name)!r}; it must be {need}."
            )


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


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. A list gives each group a function of its own."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        groups = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * groups if callable(lr_lambda) else list(lr_lambda)
        self._require(len(self.lr_lambdas) == groups, "lr_lambdas", f"{groups} functions")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        return [base * f(self.last_epoch) for base, f in zip(self.base_lrs, self.lr_lambdas)]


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


class SequentialLR(LRScheduler):
    """Runs `schedulers` one after another. At each milestone the next starts from its step 0."""

    _unsaved = ("optimizer", "schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        self._require(
            len(milestones) == len(schedulers) - 1 and self.milestones == sorted(milestones),
            "milestones",
            f"in rising order, with one step between each two of the {len(schedulers)} schedulers",
        )
        if any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("SequentialLR: a scheduler has another optimizer; give all the same.")
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        """Steps the schedule whose turn it is, and returns its rates. `step` calls this."""
        active = self.schedulers[bisect_right(self.milestones, self.last_epoch)]
        if self.last_epoch in (0, *self.milestones):
            active.last_epoch = -1
            for group, base in zip(self.optimizer.param_groups, self.base_lrs):
                group["lr"] = base
        active.step()
        return active.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of each schedule."""
        return super().state_dict() | {"schedulers": [s.state_dict() for s in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a `state_dict()` of the same sequence of schedules."""
        schedulers, saved = self.schedulers, state_dict.get("schedulers", ())
        if [set(each) for each in saved] != [set(each.state_dict()) for each in schedulers]:
            raise ValueError(
                "SequentialLR.load_state_dict: the state is not of the schedules "
                f"{[type(each).__name__ for each in schedulers]}; build the ones that saved it."
            )
        super().load_state_dict(state_dict)
        self.schedulers = schedulers
        for each, state in zip(schedulers, saved):
            each.load_state_dict(state)
