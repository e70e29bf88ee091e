"""For editors and type checkers. At run time this name is `autodist.nn.utils` itself."""

from autodist.nn.utils import *  # noqa: F403
