"""Stochastic gradient descent."""

from collections.abc import Sequence

from autodist.optim.optimizer import Group, Params
from autodist.optim.stepper import Stepper, Update


class SGD(Stepper):
    """Gradient descent with optional momentum, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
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
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, options, differentiable, master_weights)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"]):
            raise ValueError("SGD: nesterov needs a positive momentum and no dampening.")

    def _moments(self, group: Group) -> Sequence[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _update(self, group: Group, updates: Sequence[Update]) -> None:
        momentum = group["momentum"]
        for weight, grad, state in updates:
            if group["weight_decay"]:
                grad = grad + group["weight_decay"] * weight
            if momentum:
                damped = grad * (1 - group["dampening"]) if state["step"] else grad
                velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + damped
                grad = grad + momentum * velocity if group["nesterov"] else velocity
            state["step"] += 1
            weight -= group["lr"] * grad
