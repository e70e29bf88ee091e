"""Adam and AdamW, on one fused kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from autodist.core.tensor import Tensor
from autodist.ops.optim.adam import adam_step
from autodist.optim.optimizer import Optimizer, Update


class Adam(Optimizer):
    """Adam, as in PyTorch: `weight_decay` is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _check(self, group: dict[str, Any]) -> None:
        super()._check(group)
        betas = group["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"{type(self).__name__}: betas is {betas}; give two numbers in [0, 1)."
            )

    def _moments(self, group: dict[str, Any]) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def _update(self, group: dict[str, Any], updates: Sequence[Update]) -> None:
        batches: defaultdict[tuple[Any, ...], list[Sequence[Tensor]]] = defaultdict(list)
        for weight, grad, state in updates:
            state["step"] += 1
            spec = weight._spec
            batch = batches[state["step"], spec.mesh, spec.dtype, spec.device, spec.hollow]
            batch.append((weight, grad, state["exp_avg"], state["exp_avg_sq"]))
        decays = (group["weight_decay"], 0) if self._decoupled else (0, group["weight_decay"])
        options = [float(each) for each in (group["lr"], *group["betas"], group["eps"], *decays)]
        for (step, *_), batch in batches.items():
            adam_step([*options, step], batch)


class AdamW(Adam):
    """Adam with decoupled weight decay, as in PyTorch."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
