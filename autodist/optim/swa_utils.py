"""Running averages of a model's weights, equal or exponential, as in PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, Literal, TypeAlias

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import int64, is_inexact
from autodist.nn import Module
from autodist.ops import zeros
from autodist.ops.array.views import overwrite
from autodist.optim.lr_scheduler import LRScheduler
from autodist.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The new average, from the old one, a new value, and how many values it holds so far."""
AverageInPlace: TypeAlias = Callable[[list[Tensor], list[Tensor], Tensor], None]
"""The same for lists of tensors, which writes into the averages."""


def get_swa_avg_fn() -> Average:
    """The mean of all values so far."""
    return lambda average, value, count: average + (value - average) / (int(count) + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """The exponential moving average, which keeps `decay` of the old one."""
    if not 0 <= decay <= 1:
        raise ValueError(f"get_ema_avg_fn: decay is {decay}; it must be in [0, 1].")
    return lambda average, value, count: decay * average + (1 - decay) * value


def get_swa_multi_avg_fn() -> AverageInPlace:
    """`get_swa_avg_fn`, for `multi_avg_fn=`."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """`get_ema_avg_fn`, for `multi_avg_fn=`."""
    return _in_place(get_ema_avg_fn(decay))


def _in_place(average: Average) -> AverageInPlace:
    @no_grad()
    def update(averages: list[Tensor], values: list[Tensor], count: Tensor) -> None:
        for old, value in zip(averages, values):
            overwrite(old, average(old, value, count))

    return update


class AveragedModel(Module):
    """A copy of `model`, in `module`, whose parameters are averages and lie as the model's do.

    By default they are plain means. Buffers are copied from the model, or with `use_buffers`,
    averaged too.
    """

    def __init__(
        self,
        model: Module,
        device: str | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: got both avg_fn and multi_avg_fn; give one of them.")
        self.module = deepcopy(model) if device is None else deepcopy(model).to(device)
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers
        self.register_buffer("n_averaged", zeros((), int64, device="cpu"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the averaged model."""
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Adds the model's present weights to the averages. Every rank must call it."""
        count = self.get_buffer("n_averaged")
        averaged: list[tuple[Tensor, Tensor]] = []
        copied: list[tuple[Tensor, Tensor]] = []
        averaged += zip(self.module.parameters(), model.parameters(), strict=True)
        for pair in zip(self.module.buffers(), model.buffers(), strict=True):
            (averaged if self.use_buffers and is_inexact(pair[0].dtype) else copied).append(pair)
        if count.device != "meta" and not count.item():
            averaged, copied = [], averaged + copied
        for own, value in copied:
            overwrite(own, value)
        update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
        if averaged:
            values = [value.to_device(own.device) for own, value in averaged]
            update([own for own, _ in averaged], values, count)
        overwrite(count, count + 1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: str | None = None) -> None:
    """Sets every batch norm's running statistics to their means over the loader's batches.

    Of a batch that is a tuple or a list, the first field is the model's input.
    """
    norms: list[Any] = [each for each in model.modules() if _is_batch_norm(each)]
    if not norms:
        return
    momenta, was_training = [each.momentum for each in norms], model.training
    for each in norms:
        each.reset_running_stats()
        each.momentum = None
    model.train()
    try:
        for batch in loader:
            x = batch[0] if isinstance(batch, list | tuple) else batch
            model(x if device is None else x.to(device))
    finally:
        for each, momentum in zip(norms, momenta):
            each.momentum = momentum
        model.train(was_training)


def _is_batch_norm(module: Module) -> bool:
    """By its base's name, which is PyTorch's too, since a converted module's twin may be one."""
    kind = type(vars(module).get("_twin", module))
    return any(base.__name__ == "_BatchNorm" for base in kind.__mro__)


class SWALR(LRScheduler):
    """Takes the rate from where it stands to `swa_lr`, over `anneal_epochs` steps, and holds it."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        self._require(anneal_epochs >= 0, "anneal_epochs", "0 or more")
        self._require(anneal_strategy in ("cos", "linear"), "_anneal_strategy", "cos or linear")
        for group, rate in zip(optimizer.param_groups, self._for_each_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at step `last_epoch`. `step` calls this."""
        now, before = self._left(self.last_epoch), self._left(max(self.last_epoch - 1, 0))
        kept = now / before if before else 0
        return [g["swa_lr"] + (g["lr"] - g["swa_lr"]) * kept for g in self.optimizer.param_groups]

    def _left(self, step: int) -> float:
        """How much of the way is left at `step`."""
        if step >= self.anneal_epochs:
            return 0
        done = step / self.anneal_epochs
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done
