"""Mixed precision, in PyTorch's spelling."""

import warnings
from contextlib import ContextDecorator, ExitStack
from typing import Self

from autodist.backend import current_accelerator
from autodist.core import modes
from autodist.layout.dtypes import DType, as_dtype, bfloat16, float16, float32
from autodist.ops.hints import DTypeLike
from autodist.optim import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]

_DEFAULT_DTYPES = {"cpu": bfloat16, "cuda": float16, "meta": bfloat16}


class autocast(ContextDecorator):
    """Inside, matrix products, convolutions and attention run in `dtype`: by default bfloat16 for
    "cpu" and float16 for "cuda". It also works as a decorator.

    `enabled=False`, or float32, turns it off for a block. "cuda" does nothing without a GPU.
    `cache_enabled` changes no result, and goes unused.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DTypeLike | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type not in _DEFAULT_DTYPES:
            raise ValueError(f'autocast: device_type is {device_type!r}; use "cpu" or "cuda".')
        dtype = _DEFAULT_DTYPES[device_type] if dtype is None else as_dtype(dtype)
        if dtype not in (bfloat16, float16, float32):
            raise ValueError(f"autocast: dtype is {dtype}; use bfloat16, float16 or float32.")
        self._dtype = dtype if enabled and dtype != float32 else None
        self._applies = device_type != "cuda" or current_accelerator() is not None
        if self._dtype is not None and not self._applies:
            warnings.warn('autocast: there is no GPU, so "cuda" does nothing.', stacklevel=2)
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._entered.append(stack := ExitStack())
        if self._applies:
            stack.enter_context(modes.autocast(self._dtype))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    def _recreate_cm(self) -> Self:
        """Each call of a decorated function gets a copy, since simulated ranks share it."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _entered=[])
        return twin


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Whether this rank is inside `autocast`, which holds for all devices."""
    return modes.autocast_dtype() is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype of the `autocast` in force, or else the device's default one."""
    dtype = modes.autocast_dtype()
    return _DEFAULT_DTYPES[device_type] if dtype is None else dtype
