"""For static tools. At run time this name is `autodist.nn.utils.parametrize` itself."""

# ruff: noqa: F403
from autodist.nn.utils.parametrize import *
