"""Adagrad, RMSprop and Adadelta, which divide the gradient by its past size."""

from collections.abc import Sequence
from typing import Any

from autodist.core.tensor import Tensor
from autodist.ops import sqrt
from autodist.optim.optimizer import Group, Params
from autodist.optim.stepper import Stepper


class Adagrad(Stepper):
    """Divides by the root of the sum of all squared gradients so far, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _moments(self, group: Group) -> Sequence[str]:
        return ["sum"]

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        earlier_steps = state["step"] - 1
        before = state["sum"] if earlier_steps else group["initial_accumulator_value"]
        total = state["sum"] = before + grad * grad
        rate = group["lr"] / (1 + earlier_steps * group["lr_decay"])
        return rate * grad / (sqrt(total) + group["eps"])


class RMSprop(Stepper):
    """Divides by the gradient's running root mean square, or if `centered` by its running standard
    deviation, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _moments(self, group: Group) -> Sequence[str]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ["square_avg", *(name for name, needed in optional.items() if needed)]

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        alpha, momentum = group["alpha"], group["momentum"]
        square = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        if group["centered"]:
            mean = state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
            square = square - mean * mean
        direction = grad / (sqrt(square) + group["eps"])
        if momentum:
            direction = state["momentum_buffer"] = momentum * state["momentum_buffer"] + direction
        return group["lr"] * direction


class Adadelta(Stepper):
    """Scales the gradient by the running size of past changes over its own, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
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
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: rho is {group['rho']}; it must be in [0, 1].")

    def _moments(self, group: Group) -> Sequence[str]:
        return "square_avg", "acc_delta"

    def _change(self, group: Group, grad: Tensor, state: dict[str, Any]) -> Tensor:
        rho, eps = group["rho"], group["eps"]
        square = state["square_avg"] = rho * state["square_avg"] + (1 - rho) * grad * grad
        delta = sqrt(state["acc_delta"] + eps) / sqrt(square + eps) * grad
        state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * delta * delta
        return group["lr"] * delta
