"""Random streams: the global one, and generators that stand apart from it."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from autodist import ops
from autodist.core import rng
from autodist.core.context import current
from autodist.core.tensor import Tensor
from autodist.spellings.options import device_name

__all__ = [
    "Generator",
    "default_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "set_rng_state",
]

Position = tuple[int, int]
"""A seed, and how many random ops have run since."""


def _global_position() -> Position:
    position = rng.stream_position()
    if not isinstance(position, tuple):
        raise NotImplementedError(
            "a Generator's state cannot be used inside to_static; draw from the global stream."
        )
    return position


class Generator:
    """A random stream of its own. Every rank must seed it alike and draw from it alike.

    >>> import autodist.torch as torch
    >>> first, second = (torch.Generator().manual_seed(7) for _ in range(2))
    >>> torch.rand(3, generator=first).tolist() == torch.rand(3, generator=second).tolist()
    True
    """

    def __init__(self, device: str | int = "cpu") -> None:
        self.device = device_name(device)
        self._position: Position = (0, 0)

    def manual_seed(self, seed: int) -> Self:
        """Restarts the stream."""
        self._position = (operator.index(seed), 0)
        return self

    def initial_seed(self) -> int:
        """The seed that the stream last started from."""
        return self._position[0]

    def get_state(self) -> Tensor:
        """Where the stream stands, as bytes for `set_state`."""
        words = np.array([each % 2**64 for each in self._position], "<u8")
        return ops.to_tensor(words.view(np.uint8), device="cpu")

    def set_state(self, new_state: Tensor) -> Self:
        """Returns the stream to where `get_state` found it."""
        if new_state.shape != (16,) or new_state.dtype != np.uint8:
            raise ValueError(
                f"set_state: got {new_state.dtype}{list(new_state.shape)}; give what get_state or "
                "get_rng_state returned. PyTorch's own states do not carry over."
            )
        seed, draws = new_state.numpy().view("<u8").tolist()
        self._position = (seed, draws)
        return self


class _GlobalGenerator(Generator):
    """The stream of whichever rank asks."""

    def __init__(self) -> None:
        self.device = "cpu"

    @property
    def _position(self) -> Position:
        return _global_position()

    @_position.setter
    def _position(self, position: Position) -> None:
        rng.rewind_stream(position)


default_generator: Generator = _GlobalGenerator()


@contextmanager
def drawing_from(generator: Generator | None) -> Iterator[None]:
    """Has random ops take their keys from `generator`, or with None, from the global stream."""
    if generator is None or generator is default_generator:
        yield
        return
    if not isinstance(generator, Generator):
        raise TypeError(f"generator is {generator!r}; give an autodist.torch.Generator.")
    outer = _global_position()
    # A second run of `recompute` draws what the first did, and leaves the generator alone.
    now = [generator._position]
    start = current().modes.once(lambda: now)
    rng.rewind_stream(start[0])
    try:
        yield
        if start is now:
            generator._position = _global_position()
    finally:
        rng.rewind_stream(outer)


def manual_seed(seed: int) -> Generator:
    """Restarts the global stream. Every rank must use the same `seed`."""
    rng.seed(seed)
    return default_generator


def initial_seed() -> int:
    """The seed that the global stream last started from."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """Where the global stream stands, as bytes for `set_rng_state`."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Returns the global stream to where `get_rng_state` found it."""
    default_generator.set_state(new_state)
