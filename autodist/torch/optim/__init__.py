"""`autodist.optim` itself. The star import is for editors and type checkers."""

from autodist import optim as _optim
from autodist.optim import *  # noqa: F403
from autodist.torch._exporting import stand_for

stand_for(__name__, _optim)
