"""Swaps the hottest functions for their compiled twins in `kernels/core/*`, where those were built.

The Python function stays the reference. Its twin gives the same results, bit for bit and
fingerprint for fingerprint, and hands it every call that is not the usual one. A change to either
needs the same change in the other; tests/core/test_twins.py compares them.
"""

import importlib
from typing import Any, TypeVar

T = TypeVar("T")

try:
    compiled: Any = importlib.import_module("autodist.core._twins")
except ImportError:  # there was no compiler, of which the CPU back end warns
    compiled = None


def twinned(function: T) -> T:
    """The compiled function of the same name, or `function` itself."""
    return function if compiled is None else compiled.twin(function)


def shared(definition: T) -> T:
    """Hands the twins a class whose slots they use, or a function that they call, by its name."""
    return definition if compiled is None else compiled.learn(definition)
