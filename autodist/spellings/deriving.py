"""Derives `Tensor`'s methods, in-place forms and shared keywords from plain functions.

A function is written once, with PyTorch's name and arguments. Its file's `__all__` puts it in
`autodist.torch`; `@method` makes it `x.name(...)`; `@in_place` makes `x.name_(...)` as well.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

from autodist.core.tensor import Tensor
from autodist.ops.array.views import rebind, write
from autodist.ops.hints import spell_out_keywords

F = TypeVar("F", bound=Callable[..., Any])

METHODS: dict[str, Callable[..., Any]] = {}
"""What `autodist.methods` attaches to `Tensor`, by name."""

ATTRIBUTES: dict[str, Callable[[Tensor], Any]] = {}
"""Likewise, the functions that become properties."""

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


def method(function: F) -> F:
    """Makes `function(x, ...)` available as `x.function(...)`."""
    if METHODS.setdefault(function.__name__, function) is not function:
        raise ValueError(f"Tensor already has a method named {function.__name__!r}.")
    return function


def attribute(function: F) -> F:
    """Makes `function(x)` available as `x.function`."""
    ATTRIBUTES[function.__name__] = function
    return function


def in_place(function: F) -> F:
    """`method`, and also `x.function_(...)`, which writes the result into `x`."""

    @functools.wraps(function)
    def writing(input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return write(input, lambda x: function(x, *args, **kwargs))

    writing.__name__ = writing.__qualname__ = f"{function.__name__}_"
    writing.__doc__ = f"`{function.__name__}`, in place."
    method(writing)
    return method(function)


def named(function: F, name: str, doc: str | None = None) -> F:
    """A function that a table made, under the name that errors and `help()` show."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or function.__doc__
    return function


def alias(name: str, function: F) -> F:
    """`function` under a second name, with the same methods."""
    for suffix in ("", "_"):
        if function.__name__ + suffix in METHODS:
            METHODS[name + suffix] = METHODS[function.__name__ + suffix]
    return function


def with_shared_keywords(function: F, *, out: bool = False) -> F:
    """`function`, also taking `axis` for `dim`, `keepdims` for `keepdim`, and perhaps `out`."""
    if not isinstance(function, FunctionType):
        return function
    spell_out_keywords(function)
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    synonyms = {old: new for old, new in _SYNONYMS.items() if new in names and old not in names}
    out = out and "out" not in names
    if not synonyms and not out:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        for old, new in synonyms.items():
            if old in kwargs and new not in kwargs:
                kwargs[new] = kwargs.pop(old)
        target = kwargs.pop("out", None) if out else None
        result = function(*args, **kwargs)
        return result if target is None else _written(function.__name__, target, result)

    return cast(F, call)


def share_keywords(namespace: dict[str, Any]) -> None:
    """Has a module's spellings take `out`, `axis` and `keepdims`, as PyTorch's functions do."""
    for name, value in namespace.items():
        if isinstance(value, FunctionType) and value.__module__.startswith("autodist.spellings."):
            namespace[name] = with_shared_keywords(value, out=True)


def _written(name: str, target: Any, result: Any) -> Any:
    if not isinstance(result, Tensor):
        outs = [_written(name, *pair) for pair in zip(target, result, strict=True)]
        return getattr(result, "_make", tuple)(outs)
    if target.shape != result.shape:
        if not target.size:
            return rebind(target, result.astype(target.dtype))
        raise NotImplementedError(
            f"{name}: out has shape {target.shape} and the result {result.shape}; only empty "
            "tensors are resized, so give one of the result's shape, or use the returned tensor."
        )
    return write(target, lambda _: result)
