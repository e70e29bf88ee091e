"""For static tools. At run time this name is `autodist.nn.utils` itself."""

# ruff: noqa: F403
from autodist.nn.utils import *
