"""Gradients by PyTorch's names."""

from autodist.autograd import Function
from autodist.core.tensor import Tensor
from autodist.debug import detect_anomaly
from autodist.spellings.gradients import backward, grad
from autodist.spellings.modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "grad",
    "inference_mode",
    "no_grad",
    "set_grad_enabled",
]


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """The old spelling of `data.detach().requires_grad_(requires_grad)`."""
    return data.detach().requires_grad_(requires_grad)
