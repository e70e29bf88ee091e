"""The schedule that follows a metric."""

import math
from collections.abc import Sequence
from typing import Literal, SupportsFloat

from autodist.optim.lr_scheduler.base import LRScheduler
from autodist.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Scales the rate by `factor` once a metric has not improved for more than `patience` steps.

    To improve is to beat the best so far by `threshold`, which is a share of it under "rel". No
    step counts for `cooldown` steps after a cut, and a cut smaller than `eps` is not made.
    """

    _unsaved = ("mode_worse",)

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self._require(mode in ("min", "max"), "mode", '"min" or "max"')
        self._require(threshold_mode in ("rel", "abs"), "threshold_mode", '"rel" or "abs"')
        self._require(0 <= factor < 1, "factor", "in [0, 1)")
        self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._set_rates(group["lr"] for group in optimizer.param_groups)

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Takes the metric's new value: a tensor, or a number that is the same on every rank."""
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._for_each_group("min_lr", floors)  # groups may have been added
            cuts = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs)]
            rates = [cut if rate - cut > self.eps else rate for rate, cut in zip(rates, cuts)]
        self._set_rates(rates)

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar
