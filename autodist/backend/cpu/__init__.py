"""The CPU: NumPy, with fused C++ kernels where they were built."""

import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autodist.backend import host
from autodist.backend.base import Array, Backend, Call, Frame, Kernel
from autodist.layout.dtypes import DType, float32, float64


class CpuBackend(Backend):
    device = "cpu"
    xp = np

    def __init__(self) -> None:
        host.keep_freed_memory()
        self.threads = host.share_cores()
        self.kernels: dict[str, Kernel] = {}
        self.preparers: dict[str, Callable[..., Kernel | None]] = {}
        self.any_dtype: set[str] = set()
        """The preparers that are asked for other dtypes than float32 and float64."""
        self.makers: dict[str, Callable[[Call], Kernel | None]] = {}
        self._cast: Callable[[Array, DType], Array | None] = lambda array, dtype: None
        self._multiply: Callable[[Array, Array, Array], bool] = lambda out, x, y: False
        try:
            fused = importlib.import_module("autodist.backend.cpu.kernels")
        except ImportError as error:
            if host.node.rank == 0:
                warnings.warn(
                    f"autodist's fused CPU kernels did not load ({error}), so it runs on slower "
                    "NumPy code. Install a C++17 compiler and reinstall autodist to build them.",
                    stacklevel=1,
                )
        else:
            fused.native.set_threads(self.threads)
            self.kernels |= fused.KERNELS
            self.preparers |= fused.PREPARERS
            self._take_loops()
            self._take_layers()

    def _take_layers(self) -> None:
        from autodist.backend.cpu import channel_norms, indexing, pools, recurrence, sorting

        self.kernels |= pools.KERNELS
        for family in (channel_norms, indexing, pools, recurrence, sorting):
            self.preparers |= family.PREPARERS
        self.any_dtype |= indexing.PREPARERS.keys()

    def _take_loops(self) -> None:
        from autodist.backend.cpu import columns, convolutions, copies, folds, loops, products

        for family in (columns, convolutions, copies, folds, loops, products):
            self.makers |= family.MAKERS
        self.copy_into = copies.copy_into  # type: ignore[method-assign]
        self._cast, self._multiply = loops.cast, products.multiply_into

    def direct(self, name: str, call: Call) -> Kernel | None:
        return self.makers[name](call) if name in self.makers else None

    def cast(self, array: Array, dtype: DType) -> Array:
        looped = self._cast(array, dtype)
        return super().cast(array, dtype) if looped is None else looped

    def multiply_into(self, out: Array, x: Array, y: Array) -> None:
        if not self._multiply(out, x, y):
            super().multiply_into(out, x, y)

    def fused(self, name: str, dtype: DType) -> Kernel | None:
        return self.kernels.get(name) if dtype in (float32, float64) else None

    def prepared(
        self, name: str, dtype: DType, frame: Frame, attrs: Mapping[str, Any]
    ) -> Kernel | None:
        if name in self.preparers and (dtype in (float32, float64) or name in self.any_dtype):
            return self.preparers[name](dtype, frame, **attrs)
        if name == "tanh" and dtype.kind == "c":
            return _complex_tanh
        return super().prepared(name, dtype, frame, attrs)


def _complex_tanh(x: np.ndarray) -> np.ndarray:
    """At inf + bj the array API gives the imaginary zero the sign of b, and C that of sin 2b."""
    out = np.asarray(np.tanh(x))
    np.copysign(out.imag, x.imag, out=out.imag, where=np.isinf(x.real) & np.isfinite(x.imag))
    return out
