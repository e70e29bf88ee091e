"""`Module`, where PyTorch defines it."""

from autodist.nn import Module as Module
