"""`autodist.nn` itself. The star imports are for editors and type checkers."""

# ruff: noqa: F403
from autodist import nn as _nn
from autodist.nn import *
from autodist.nn.activations import *
from autodist.nn.dropout import *
from autodist.nn.losses import *
from autodist.nn.recurrent import *
from autodist.nn.spatial import *
from autodist.torch._exporting import stand_for
from autodist.torch.nn import modules as modules

vars(_nn)["modules"] = modules
stand_for(__name__, _nn)
