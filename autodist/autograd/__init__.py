"""The backward engine, and the ways to extend it."""

from autodist.autograd.function import Function
from autodist.autograd.gradients import grad
from autodist.autograd.mapping import local_map
from autodist.core.tape import TensorWrapper

__all__ = ["Function", "TensorWrapper", "grad", "local_map"]
