"""Optimizers, loss scaling and learning-rate schedules, as in PyTorch."""

from autodist.optim import lr_scheduler, swa_utils
from autodist.optim.adam import Adam, AdamW
from autodist.optim.adam_variants import Adamax, NAdam, RAdam
from autodist.optim.adaptive import Adadelta, Adagrad, RMSprop
from autodist.optim.grad_scaler import GradScaler
from autodist.optim.lbfgs import LBFGS
from autodist.optim.muon import Muon
from autodist.optim.optimizer import Optimizer
from autodist.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "GradScaler",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
    "swa_utils",
]
