"""Adam and AdamW, on one fused kernel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from autodist.core.tensor import Tensor
from autodist.ops import maximum, sqrt
from autodist.ops.optim.adam import adam_step
from autodist.optim.optimizer import Group, Params
from autodist.optim.stepper import Stepper, Update


class Adam(Stepper):
    """Adam, as in PyTorch: `weight_decay` is added to the gradient, unless it is decoupled."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in [self.defaults, *self.param_groups]:  # earlier releases' pickles lack it
            group.setdefault("decoupled_weight_decay", isinstance(self, AdamW))

    def _moments(self, group: Group) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]

    def _update(self, group: Group, updates: Sequence[Update]) -> None:
        if group.get("amsgrad"):
            return super()._update(group, updates)
        batches: defaultdict[tuple[Any, ...], list[Sequence[Tensor]]] = defaultdict(list)
        for weight, grad, state in updates:
            state["step"] += 1
            spec = weight._spec
            batch = batches[state["step"], spec.mesh, spec.dtype, spec.device, spec.hollow]
            batch.append((weight, grad, state["exp_avg"], state["exp_avg_sq"]))
        decay = group["weight_decay"]
        decays = (decay, 0) if group["decoupled_weight_decay"] else (0, decay)
        options = [float(each) for each in (group["lr"], *group["betas"], group["eps"], *decays)]
        for (step, *_), batch in batches.items():
            adam_step([*options, step], batch)

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        """AMSGrad's, which divides by the largest mean square so far."""
        (beta1, beta2), step = group["betas"], state["step"]
        mean, square = averaged(group, grad, state)
        largest = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        spread = sqrt(largest / (1 - beta2**step)) + group["eps"]
        return group["lr"] / (1 - beta1**step) * mean / spread


class AdamW(Adam):
    """Adam with decoupled weight decay, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            decoupled_weight_decay=True,
            maximize=maximize,
            master_weights=master_weights,
            differentiable=differentiable,
        )

    def _loaded_group(self, group: Group, saved: Mapping[str, Any]) -> Group:
        """It stays AdamW when it is given an Adam's state."""
        decoupled = group["decoupled_weight_decay"]
        return super()._loaded_group(group, saved) | {"decoupled_weight_decay": decoupled}


def averaged(group: Group, grad: Tensor, state: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Adds a gradient to the running mean and mean square in the state, and returns them."""
    beta1, beta2 = group["betas"]
    state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * grad
    state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
    return state["exp_avg"], state["exp_avg_sq"]
