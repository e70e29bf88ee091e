"""Makes a spelling of an elementwise op that differs from it only in names and promotion."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from autodist.core.tensor import Tensor, as_tensor
from autodist.ops.hints import TensorLike
from autodist.spellings.promotion import promoted

F = TypeVar("F", bound=Callable[..., Any])


class Unary(Protocol):
    __name__: str

    def __call__(self, input: TensorLike) -> Tensor: ...


class Binary(Protocol):
    __name__: str

    def __call__(self, input: TensorLike, other: TensorLike) -> Tensor: ...


def named(function: F, name: str, doc: str | None = None) -> F:
    """A function that a table made, under the name that errors and `help()` show."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or function.__doc__
    return function


def unary(name: str, op: Callable[[Tensor], Tensor], meaning: str) -> Unary:
    def function(input: TensorLike) -> Tensor:
        return op(as_tensor(input))

    return named(function, name, f"{meaning}, element by element.")


def binary(name: str, op: Callable[[Any, Any], Tensor], meaning: str) -> Binary:
    def function(input: TensorLike, other: TensorLike) -> Tensor:
        return op(*promoted(input, other))

    return named(function, name, f"{meaning}, element by element, with broadcasting.")
