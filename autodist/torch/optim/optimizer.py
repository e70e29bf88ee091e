"""For editors and type checkers. At run time this name is `autodist.optim.optimizer`."""

from autodist.optim.optimizer import Optimizer as Optimizer
from autodist.optim.optimizer import required as required
