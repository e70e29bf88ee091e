"""Learning-rate schedules, as in PyTorch. Call `step()` after the optimizer's, on every rank.

>>> import autodist as ad
>>> optimizer = ad.optim.SGD([ad.nn.Parameter([1.0])], lr=1.0)
>>> warm_up = LinearLR(optimizer, 0.5, total_iters=2)
>>> schedule = SequentialLR(optimizer, [warm_up, CosineAnnealingLR(optimizer, 2)], [2])
>>> for _ in range(5):
...     print(schedule.get_last_lr())
...     schedule.step()
[0.5]
[0.75]
[1.0]
[0.5]
[0.0]
"""

from autodist.optim.lr_scheduler.base import LRScheduler
from autodist.optim.lr_scheduler.combining import ChainedScheduler, SequentialLR
from autodist.optim.lr_scheduler.cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from autodist.optim.lr_scheduler.decays import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from autodist.optim.lr_scheduler.plateau import ReduceLROnPlateau

_LRScheduler = LRScheduler  # the name by which older PyTorch code subclasses it

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
