"""For editors and type checkers. At run time this name is `autodist.nn.functional` itself."""

from autodist.nn.functional import *  # noqa: F403
