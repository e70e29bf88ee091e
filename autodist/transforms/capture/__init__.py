"""Capturing a function as a program, with control flow."""

from autodist.transforms.capture import python_calls as _python_calls  # noqa: F401  adds rules
from autodist.transforms.capture.branches import cond
from autodist.transforms.capture.loops import while_loop
from autodist.transforms.capture.program import Program, load_program
from autodist.transforms.capture.static import to_static

__all__ = ["Program", "cond", "load_program", "to_static", "while_loop"]
