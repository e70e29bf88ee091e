"""Modules and layers, as in PyTorch."""

from autodist.nn import activations, dropout, functional, init, spatial, utils
from autodist.nn.activations import *  # noqa: F403
from autodist.nn.containers import ModuleDict, ModuleList, Sequential
from autodist.nn.dropout import *  # noqa: F403
from autodist.nn.layers import GELU, Embedding, Identity, LayerNorm, Linear, RMSNorm
from autodist.nn.members import Buffer
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.nn.parameter_containers import ParameterDict, ParameterList
from autodist.nn.spatial import *  # noqa: F403
from autodist.nn.stateless import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from autodist.transforms.lazy import lazy_init

__all__ = [
    "GELU",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Buffer",
    "CrossEntropyLoss",
    "Embedding",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "RMSNorm",
    "Sequential",
    "SmoothL1Loss",
    "functional",
    "init",
    "lazy_init",
    "utils",
]
__all__ += activations.__all__ + dropout.__all__ + spatial.__all__
