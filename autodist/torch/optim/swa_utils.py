"""For editors and type checkers. At run time this name is `autodist.optim.swa_utils`."""

from autodist.optim.swa_utils import *  # noqa: F403
