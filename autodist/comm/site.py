"""Finds the line of the user's code that is running."""

import contextlib
import copy
import os
import pickle
import sys

_INTERNAL: tuple[str, ...] = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    copy.__file__,
    pickle.__file__,
    "<frozen ",
)


def pass_over(folder: str) -> None:
    """Has reports look past a library that runs between the user's code and autodist."""
    global _INTERNAL
    _INTERNAL = (*_INTERNAL, folder + os.sep)


def is_internal(filename: str) -> bool:
    return filename.startswith(_INTERNAL)


def user_site() -> str:
    """`file:line` of the innermost frame outside autodist."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_INTERNAL) and frame.f_back is not None:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_depth() -> int:
    """The `stacklevel` at which the caller's warning names the innermost frame outside autodist."""
    frame, depth = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_INTERNAL) and frame.f_back is not None:
        frame, depth = frame.f_back, depth + 1
    return depth


def short_site(site: str) -> str:
    """A site for printing: relative to the working directory, if it lies below it."""
    return site.removeprefix(os.getcwd() + os.sep)
