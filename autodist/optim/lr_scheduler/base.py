"""What all schedules share."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from autodist.optim.optimizer import Optimizer

T = TypeVar("T")
_PYTORCH_BOOKKEEPING = ("_step_count", "_is_initial", "_get_lr_called_within_step", "verbose")


class LRScheduler:
    """The base of the schedules. A subclass writes `get_lr`, from `last_epoch` and `base_lrs`."""

    _unsaved: tuple[str, ...] = ()
    _get_lr_called_within_step = True  # subclasses written for PyTorch read it, and `_step_count`

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        self._attach(optimizer)
        if last_epoch != -1 and not all("initial_lr" in g for g in optimizer.param_groups):
            raise ValueError(
                f'{name}: last_epoch is {last_epoch}, but the optimizer has no "initial_lr" to '
                "resume from; load its state first, or use the schedule's load_state_dict."
            )
        self.last_epoch, self._step_count = last_epoch, last_epoch + 1
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method; write one.")

    def get_last_lr(self) -> list[float]:
        """The rate that the last `step` gave each group."""
        return list(self._last_lr)

    def step(self, epoch: int | None = None) -> None:
        """Moves on by one step, or to step `epoch`, and sets each group's "lr"."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._step_count = self.last_epoch + 1
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position. The present rates are the optimizer's state."""
        unsaved = {"optimizer", "_step_count", *self._unsaved}
        return deepcopy({key: value for key, value in vars(self).items() if key not in unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the settings and position in a `state_dict()` of the same kind of schedule, be it
        PyTorch's."""
        own = self.state_dict()
        state_dict = self._translated(state_dict)
        if set(state_dict) != set(own):
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: got the keys {sorted(state_dict)}, not "
                f"{sorted(own)}; load them into the kind of schedule that saved them."
            )
        vars(self).update(deepcopy(state_dict))
        self._step_count = self.last_epoch + 1

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """A state under this class's keys, from which PyTorch's may differ."""
        ignored = {*_PYTORCH_BOOKKEEPING, *self._unsaved} - set(LRScheduler.state_dict(self))
        return {key: value for key, value in state_dict.items() if key not in ignored}

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch`, after a jump to it."""
        return self.get_lr()

    def _rewind(self) -> None:
        """Has the next `step` be step 0."""
        self.last_epoch = -1

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__}: got {type(optimizer).__name__}; pass the optimizer first."
            )
        self.optimizer = optimizer

    def _set_rates(self, rates: Iterable[float]) -> None:
        self._last_lr = [float(rate) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr):
            group["lr"] = rate

    def _for_each_group(self, name: str, value: T | Sequence[T]) -> list[T]:
        """One setting for all of the optimizer's groups, or a list with one for each."""
        groups = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, Sequence) else [value] * groups
        if len(values) != groups:
            raise ValueError(
                f"{type(self).__name__}: {name} is {value!r}; give one for all of the optimizer's "
                f"groups, or a list of {groups}."
            )
        return values

    def _require(self, holds: bool, name: str, need: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {name} is {getattr(self, name)!r}; it must be {need}."
            )
