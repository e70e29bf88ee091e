"""What a search gives: a plan with its predicted cost, and the next best."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autodist.core.tensor import Tensor
from autodist.core.world import get_world_size
from autodist.costs.comm_mode import table
from autodist.nn import Module
from autodist.optim import Optimizer
from autodist.parallel.auto.arrangement import Arrangement
from autodist.parallel.plans import require_module

_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Strategy:
    """A way to spread a model's training step. Print it to see it beside the next best.

    Attributes:
        seconds: The predicted time of a step and of AdamW's update.
        peak_bytes: The most memory that the tensors of any rank take at one time.
        alternatives: Other strategies that fit, best first.
    """

    seconds: float
    peak_bytes: int
    alternatives: Sequence["Strategy"] = field(compare=False)
    _arrangement: Arrangement = field(hash=False)
    _time: Mapping[str, float] = field(compare=False)
    _loss_fn: Callable[..., Tensor] = field(compare=False)

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The size of "dp", and of those of "pp", "ep", "cp" and "tp" that it uses."""
        return dict(self._arrangement.sizes)

    def apply(self, model: Module, optimizer: Optimizer) -> Callable[..., Tensor]:
        """Lays out a model that is built like the one searched, and its optimizer, in place.

        It returns the step, which takes a global batch, runs forward and backward, and gives the
        loss on every rank. That neither updates the weights nor zeroes their gradients.
        """
        if (ranks := self._arrangement.ranks) != get_world_size():
            raise ValueError(
                f"Strategy.apply: it was found for {ranks} ranks, and the world has "
                f"{get_world_size()}; start that many, or apply it inside debug.dry_run."
            )
        require_unplanned(model, "Strategy.apply")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Strategy.apply: optimizer is a {type(optimizer).__name__}; give one from "
                "autodist.optim, made from this model's parameters."
            )
        return self._arrangement.apply(model, optimizer, self._loss_fn)

    def code(self) -> str:
        """The same in Python: it reads `model`, `optimizer` and `loss_fn`, and defines `step`."""
        return self._arrangement.code()

    def __repr__(self) -> str:
        scale, unit = (1, "s") if self.seconds >= 1 else (1e3, "ms")
        rows = [("", f"time ({unit})", "memory (MiB)", "bound by", "plan")]
        for number, each in enumerate([self, *self.alternatives][:_SHOWN], 1):
            shares = sorted(each._time.items(), key=lambda part: -part[1])
            total = sum(each._time.values()) or 1
            bounds = ", ".join(
                f"{name} {part / total:.0%}" for name, part in shares if part > total / 100
            )
            figures = f"{each.seconds * scale:,.3f}", f"{each.peak_bytes / 2**20:,.1f}"
            rows.append((str(number), *figures, bounds, str(each._arrangement)))
        return table(rows, right=[1, 2])


def require_unplanned(model: Module, caller: str) -> None:
    require_module(model, caller)
    for name, x in model.named_parameters():
        if x._spec.mesh is not None:
            raise ValueError(
                f"{caller}: {name} already lies on {x._spec.mesh}; give the model as it was built, "
                "before any plan."
            )
