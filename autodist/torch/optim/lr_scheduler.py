"""For editors and type checkers. At run time this name is `autodist.optim.lr_scheduler`."""

from autodist.optim.lr_scheduler import *  # noqa: F403
from autodist.optim.lr_scheduler import _LRScheduler as _LRScheduler
