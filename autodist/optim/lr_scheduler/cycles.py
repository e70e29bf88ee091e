"""The schedules in which the rate rises again."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from autodist.optim.lr_scheduler.base import LRScheduler
from autodist.optim.optimizer import Optimizer


class CosineAnnealingWarmRestarts(LRScheduler):
    """Takes the rate down to `eta_min` along half a cosine, and starts again: after `T_0` steps,
    and then after `T_mult` times as many each time."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self._require(T_0 > 0, "T_0", "positive")
        self._require(T_mult >= 1, "T_mult", "1 or more")
        self.T_i, self.T_cur = T_0, 0.0
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Moves on by one step, or to `epoch`, which may be a fraction."""
        epoch = self.last_epoch + 1 if epoch is None else epoch
        if epoch < 0:
            raise ValueError(f"CosineAnnealingWarmRestarts.step: epoch is {epoch}; give 0 or more.")
        self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i
        super().step(math.floor(epoch))

    def get_lr(self) -> list[float]:
        """Each group's rate, `T_cur` steps into a cycle of `T_i`. `step` calls this."""
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]


class _WithMomentum(LRScheduler):
    """Moves each group's momentum, or its first beta, against the rate."""

    cycle_momentum: bool

    def _momenta(self, low: Any, high: Any) -> tuple[list[float], list[float]]:
        if not {"momentum", "betas"} & set(self.optimizer.defaults):
            raise ValueError(
                f"{type(self).__name__}: {type(self.optimizer).__name__} has no momentum or betas "
                "to cycle; pass cycle_momentum=False."
            )
        lows = self._for_each_group("base_momentum", low)
        return lows, self._for_each_group("max_momentum", high)

    def _set_momentum(self, group: dict[str, Any], momentum: float) -> None:
        if "betas" in self.optimizer.defaults:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_WithMomentum):
    """Takes the rate from `base_lr` up to `max_lr` and down again, in straight lines, for ever.

    The height stays under "triangular", halves with each cycle under "triangular2", and is scaled
    by `gamma` at each step under "exp_range". A `scale_fn` replaces those: it gives the factor for
    the number of the cycle, or with `scale_mode="iterations"`, of the step.
    """

    _unsaved = ("_scale_fn_custom", "use_beta1")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        down = step_size_up if step_size_down is None else step_size_down
        if step_size_up <= 0 or down < 0:
            raise ValueError(
                f"CyclicLR: a cycle has {step_size_up} steps up and {down} down; give a positive "
                "step_size_up, and a step_size_down of 0 or more."
            )
        self.total_size, self.step_ratio = step_size_up + down, step_size_up / (step_size_up + down)
        self.mode, self.gamma, self.cycle_momentum = mode, gamma, cycle_momentum
        self._scale_fn_custom, self.scale_mode = scale_fn, scale_mode
        modes = ("triangular", "triangular2", "exp_range")
        self._require(scale_fn is not None or mode in modes, "mode", f"one of {modes}")
        self._require(scale_mode in ("cycle", "iterations"), "scale_mode", "cycle or iterations")
        self.max_lrs = self._for_each_group("max_lr", max_lr)
        if cycle_momentum:
            self.base_momentums, self.max_momentums = self._momenta(base_momentum, max_momentum)
        base_lrs = self._for_each_group("base_lr", base_lr)
        if last_epoch == -1:
            self._set_rates(base_lrs)
        super().__init__(optimizer, last_epoch)
        # The rates cycle from these, whatever first rates another schedule has left in the groups.
        self.base_lrs = base_lrs
        self.step(self.last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this, and it sets the momenta."""
        cycles, steps = divmod(self.last_epoch, self.total_size)
        done, peak = steps / self.total_size, self.step_ratio
        height = done / peak if done <= peak else (1 - done) / (1 - peak)
        height *= self._scale(int(cycles) + 1)
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, low, high in zip(groups, self.base_momentums, self.max_momentums):
                self._set_momentum(group, _linear(high, low, height))
        return [_linear(low, high, height) for low, high in zip(self.base_lrs, self.max_lrs)]

    def _scale(self, cycle: int) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(cycle if self.scale_mode == "cycle" else self.last_epoch)
        if self.mode == "exp_range":
            return self.gamma**self.last_epoch
        return 0.5 ** (cycle - 1) if self.mode == "triangular2" else 1


class OneCycleLR(_WithMomentum):
    """Takes the rate from `max_lr / div_factor` up to `max_lr`, over the first `pct_start` of the
    steps, and then down to `final_div_factor` times less than it began with.

    Give `total_steps`, or `epochs` and `steps_per_epoch`. With `three_phase` it first comes back
    down as it rose.
    """

    _unsaved = ("use_beta1",)

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self.total_steps, self.anneal_strategy = steps, anneal_strategy
        self._require(steps > 0, "total_steps", "positive, or give epochs and steps_per_epoch")
        self._require(anneal_strategy in _CURVES, "anneal_strategy", '"cos" or "linear"')
        if not 0 <= pct_start <= 1:
            raise ValueError(f"OneCycleLR: pct_start is {pct_start}; it must be in [0, 1].")
        rise = pct_start * steps - 1
        self.phase_ends = [rise, 2 * rise, steps - 1] if three_phase else [rise, steps - 1]
        self.cycle_momentum = cycle_momentum
        # The bounds are kept in the groups, where PyTorch's saved optimizers have them.
        groups = optimizer.param_groups if last_epoch == -1 else []
        for group, peak in zip(groups, self._for_each_group("max_lr", max_lr)):
            first = peak / div_factor
            group.update(initial_lr=first, max_lr=peak, min_lr=first / final_div_factor)
        if cycle_momentum:
            for group, low, high in zip(groups, *self._momenta(base_momentum, max_momentum)):
                group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this, and it sets the momenta."""
        step, ends = self.last_epoch, self.phase_ends
        if step > self.total_steps:
            raise ValueError(
                f"OneCycleLR: this is step {step} of {self.total_steps}; make total_steps as "
                "large as the number of calls of step()."
            )
        phase = next((at for at, end in enumerate(ends) if step <= end), len(ends) - 1)
        start = ends[phase - 1] if phase else 0
        done = (step - start) / (ends[phase] - start) if ends[phase] != start else 1
        corners = _CORNERS if len(ends) == 3 else [*_CORNERS[:2], _CORNERS[3]]
        (rate, momentum), (next_rate, next_momentum) = corners[phase : phase + 2]
        curve, groups = _CURVES[self.anneal_strategy], self.optimizer.param_groups
        if self.cycle_momentum:
            for group in groups:
                self._set_momentum(group, curve(group[momentum], group[next_momentum], done))
        return [curve(group[rate], group[next_rate], done) for group in groups]

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        state = super()._translated(state_dict)
        if "_schedule_phases" in state:
            state["phase_ends"] = [phase["end_step"] for phase in state.pop("_schedule_phases")]
            state["anneal_strategy"] = state.pop("_anneal_func_type", self.anneal_strategy)
        return state


def _linear(start: float, end: float, done: float) -> float:
    return start + (end - start) * done


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


_CURVES = {"cos": _cosine, "linear": _linear}
_CORNERS = [
    ("initial_lr", "max_momentum"),
    ("max_lr", "base_momentum"),
    ("initial_lr", "max_momentum"),
    ("min_lr", "max_momentum"),
]
"""The keys of a group's rate and momentum at the ends of OneCycleLR's three phases."""
