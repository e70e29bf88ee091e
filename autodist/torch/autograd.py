"""Gradients by PyTorch's names."""

from autodist.autograd import Function
from autodist.spellings.gradients import backward, grad
from autodist.spellings.modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function",
    "backward",
    "enable_grad",
    "grad",
    "inference_mode",
    "no_grad",
    "set_grad_enabled",
]
