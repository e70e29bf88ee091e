"""For static tools. At run time this name is `autodist.nn.utils.parametrizations` itself."""

# ruff: noqa: F403
from autodist.nn.utils.parametrizations import *
