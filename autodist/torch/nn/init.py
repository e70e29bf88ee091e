"""For static tools. At run time this name is `autodist.nn.init` itself."""

from autodist.nn.init import *  # noqa: F403
