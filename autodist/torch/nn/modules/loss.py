"""The losses, with the base that losses of one's own derive from."""

from autodist.nn.losses import *  # noqa: F403
from autodist.nn.losses.base import _Loss as _Loss
