"""What CuPy has no binding for in the cuBLAS that it has loaded."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autodist.backend.base import Array
from autodist.backend.cuda.vetoes import Trials

ALIGNMENT = 16


class Library:
    """C functions by name. A bad status raises."""

    def __init__(self, path: str, signatures: Mapping[str, Sequence[Any]]) -> None:
        loaded = ctypes.CDLL(path)  # its dependencies are searched too
        self._functions = {name: getattr(loaded, name) for name in signatures}
        for name, function in self._functions.items():
            function.argtypes = signatures[name]

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise RuntimeError(f"{name} failed with status {status}")


def trials() -> Trials:
    return Trials("cuBLAS", "All ranks keep its plain products, which take more launches.")


def require_equal(found: Array, right: np.ndarray) -> None:
    """For a trial, whose small whole numbers no dtype rounds."""
    if not np.array_equal(found.get().astype(float), right):
        raise ArithmeticError("its result for a small case is wrong")
