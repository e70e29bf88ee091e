"""Adamax, NAdam and RAdam."""

import math
from collections.abc import Sequence
from typing import Any

from autodist.core.tensor import Tensor
from autodist.ops import maximum, sqrt
from autodist.optim.adam import averaged
from autodist.optim.optimizer import Group, Params
from autodist.optim.stepper import Stepper


class Adamax(Stepper):
    """Adam with a decaying maximum in place of the root mean square, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_inf"

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * grad
        peak = state["exp_inf"] = maximum(beta2 * state["exp_inf"], abs(grad) + group["eps"])
        return group["lr"] / (1 - beta1 ** state["step"]) * mean / peak


class NAdam(Stepper):
    """Adam with Nesterov's momentum, which warms up at the pace `momentum_decay`, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        (beta1, beta2), step, pace = group["betas"], state["step"], group["momentum_decay"]
        now, following = (beta1 * (1 - 0.96 ** (at * pace) / 2) for at in (step, step + 1))
        product = state["mu_product"] = state.get("mu_product", 1.0) * now
        mean, square = averaged(group, grad, state)
        ahead = (1 - now) / (1 - product) * grad + following / (1 - product * following) * mean
        return group["lr"] * ahead / (sqrt(square / (1 - beta2**step)) + group["eps"])


class RAdam(Stepper):
    """Adam that adapts its rate only as far as it has seen enough gradients, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        (beta1, beta2), step = group["betas"], state["step"]
        mean, square = averaged(group, grad, state)
        rate, filled = group["lr"] / (1 - beta1**step), 1 - beta2**step
        # The mean square is worth a plain average of `length` gradients, and at most of `limit`.
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / filled
        if length <= 5:
            return rate * mean
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return rate * math.sqrt(trust * filled) * mean / (sqrt(square) + group["eps"])
