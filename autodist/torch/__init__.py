"""PyTorch's spellings over autodist's tensors and modules. It never imports PyTorch."""

# ruff: noqa: F403
from autodist.spellings import dialect as _dialect
from autodist.spellings.shapes import *
from autodist.torch import _exporting
from autodist.torch import nn as nn

_exporting.share_keywords(globals())
_dialect.speak_pytorch()
