"""The inner names of `torch.nn` that models often import."""

from autodist.nn import Module as Module
from autodist.torch.nn.modules import batchnorm as batchnorm
from autodist.torch.nn.modules import loss as loss
from autodist.torch.nn.modules import module as module
from autodist.torch.nn.modules import utils as utils
