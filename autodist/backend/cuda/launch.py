"""Compiles the kernels in `kernels/cuda` on first use, and launches them with checked arguments."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from autodist.backend.base import Array
from autodist.layout.dtypes import DType, accumulator

OPTIONS = ("--std=c++17",)
WARP, BLOCK, QUAD = 32, 256, 4
TABLE_WORDS = 384
_FIXED_TYPES: dict[str, Any] = {
    "bool": bool,
    "u8": "uint8",
    "i32": "int32",
    "u32": "uint32",
    "u64": "uint64",
    "i64": "int64",
}
_STRUCTS = ("Planes", "Rows", "Windows")
"""Their callers make them with `by_value`."""


@cache
def _files() -> dict[str, str]:
    package = Path(__file__).parents[2]
    installed = package / "_kernels"
    folder = installed if installed.is_dir() else package.parent / "kernels"  # in a checkout
    wanted = [*folder.glob("*.h"), *folder.glob("cuda/*.cu*")]
    return {file.name: file.read_text(encoding="utf-8") for file in wanted}


def kernel_text(file: str) -> str:
    return _files()[file]


@cache
def declarations() -> dict[str, tuple[str, list[str]]]:
    """Each kernel's file, and its parameters as they are written there."""
    return {
        name: (file, [each.strip() for each in parameters.split(",")])
        for file, text in sorted(_files().items())
        if file.endswith(".cu")
        for name, parameters in re.findall(r"^KERNEL (\w+)\((.*?)\)", text, re.M | re.S)
    }


def source(file: str, dtype: DType) -> str:
    """A file for one storage type, with its headers pasted in: CuPy's cache sees only this text."""
    seen: set[str] = set()

    def pasted(path: str) -> str:
        name = path.removeprefix("../")
        text = "" if name in seen else _files()[name].replace("#pragma once\n", "")
        seen.add(name)
        return re.sub(r'^#include "(.+)"$', lambda found: pasted(found[1]), text, flags=re.M)

    return f"#define AD_STORAGE {dtype.name}\n{pasted(file)}"


def _pointer(where: str, dtype: DType, array: Array | None) -> Array | None:
    if array is not None and not (array.dtype == dtype and array.flags.c_contiguous):
        raise TypeError(
            f"{where} takes a contiguous {dtype} array, but got {array.dtype}{list(array.shape)} "
            f"with strides {array.strides}."
        )
    return array


def by_value(words: np.ndarray) -> np.ndarray:
    """These words as a struct: CuPy passes a host array of one element by value. It would take
    longer over one with fields."""
    return words.view(f"V{words.nbytes}")


def _table(words: Sequence[int]) -> np.ndarray:
    table = np.zeros(TABLE_WORDS, np.uint64)
    table[: len(words)] = words
    return by_value(table)


def _converter(kernel: str, parameter: str, dtype: DType) -> Callable[[Any], Any]:
    """CuPy passes whatever bytes it is given, so each argument is brought to its C type here."""
    kind = parameter.removeprefix("const ").split()[0]
    if kind == "Table":
        return _table
    if kind in _STRUCTS:
        return np.asarray
    element = np.dtype({**_FIXED_TYPES, "T": dtype, "A": accumulator(dtype)}[kind.rstrip("*")])
    if "*" in kind:
        return partial(_pointer, f"{kernel}({parameter})", element)
    # Sizes repeat, and finding one is quicker than making it.
    return element.type if element.kind == "f" else lru_cache(maxsize=64)(element.type)


def _threads(wanted: int) -> int:
    return min(BLOCK, max(WARP, -(-wanted // WARP) * WARP))


class Launcher:
    """Runs kernels on CuPy's current stream. `dtype` is the storage type, `T` in the source."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._modules: dict[tuple[Any, ...], Any] = {}
        self._kernels: dict[tuple[str, DType], tuple[Any, list[Callable[[Any], Any]]]] = {}

    def grid(self, name: str, dtype: DType, blocks: int, threads: int, *arguments: Any) -> None:
        if blocks:
            kernel, converters = self._kernels.get((name, dtype)) or self._load(name, dtype)
            pairs = zip(converters, arguments, strict=True)
            kernel((blocks,), (threads,), tuple(starmap(operator.call, pairs)))

    def threads(self, name: str, dtype: DType, count: int, *arguments: Any) -> None:
        """At least `count` threads."""
        self.grid(name, dtype, -(-count // BLOCK), _threads(count), *arguments)

    def quads(self, name: str, dtype: DType, size: int, *arguments: Any) -> None:
        """A thread for every four of `size` elements."""
        self.threads(name, dtype, -(-size // QUAD), *arguments)

    def rows(self, name: str, dtype: DType, rows: int, width: int, *arguments: Any) -> None:
        """A block for every row, whose threads take about four quads each."""
        self.grid(name, dtype, rows, _threads(width // (4 * QUAD)), *arguments)

    def variant(self, name: str, dtype: DType, define: str) -> Any:
        """CuPy's own kernel, compiled with one more option. Its caller types the arguments."""
        return self._module(declarations()[name][0], dtype, define).get_function(name)

    def _module(self, file: str, dtype: DType, *options: str) -> Any:
        if (key := (file, dtype, *options)) not in self._modules:
            code = source(file, dtype)
            self._modules[key] = self._cupy.RawModule(code=code, options=OPTIONS + options)
        return self._modules[key]

    def _load(self, name: str, dtype: DType) -> tuple[Any, list[Callable[[Any], Any]]]:
        file, parameters = declarations()[name]
        kernel = self._module(file, dtype).get_function(name)
        self._kernels[name, dtype] = kernel, [_converter(name, p, dtype) for p in parameters]
        return self._kernels[name, dtype]
