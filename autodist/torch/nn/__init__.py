"""`autodist.nn` itself. The star import is for editors and type checkers."""

from autodist import nn as _nn
from autodist.nn import *  # noqa: F403
from autodist.torch._exporting import stand_for

stand_for(__name__, _nn)
