"""The stages of a route, as one rank carries them out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from autodist.layout.placement import ReduceType
from autodist.layout.split import Index, Shape, part_range

DIRECT_LIMIT = 32 * 1024
"""Up to this many bytes to all peers together, an all-reduce sends whole parts in one round."""


@dataclass(frozen=True)
class Take:
    """Keeps a block of the local part."""

    index: Index
    shape: Shape


@dataclass(frozen=True)
class Fill:
    """Replaces the local part by a reduction's identity, so that a value counts once."""

    value: int
    shape: Shape


@dataclass(frozen=True)
class AllReduce:
    """Combines the parts of `group`, in that order."""

    axes: tuple[str, ...]
    group: tuple[int, ...]
    reduce: ReduceType
    shape: Shape
    name = "all_reduce"


@dataclass(frozen=True)
class Exchange:
    """Sends `sends[i]` of the local part to `group[i]`, and puts its reply at `receives[i]`.

    None stands for nothing. With `reduce`, every reply has the result's shape and they are
    combined in group order. A rank that only sends has no result, and its `shape` is None.

    The indices are worked out when first used, so a dry run of a huge group lists no peers.
    `known_elements` is what `sends` adds up to, where that is known without them.
    """

    name: str
    axes: tuple[str, ...]
    group: tuple[int, ...]
    own: int | None
    send_to: Callable[[int], Index | None]
    receive_from: Callable[[int], Index | None]
    shape: Shape | None
    reduce: ReduceType | None = None
    known_elements: int | None = None

    @cached_property
    def sends(self) -> tuple[Index | None, ...]:
        return tuple(map(self.send_to, self.group))

    @cached_property
    def receives(self) -> tuple[Index | None, ...]:
        return tuple(map(self.receive_from, self.group))

    @cached_property
    def sent_elements(self) -> int:
        if self.known_elements is not None:
            return self.known_elements
        return sum(
            math.prod(index_shape(index))
            for position, index in enumerate(self.sends)
            if index is not None and position != self.own
        )


Collective: TypeAlias = AllReduce | Exchange
Stage: TypeAlias = Take | Fill | Collective


def index_shape(index: Index) -> Shape:
    return tuple(span.stop - span.start for span in index[:-1])


def reduces_directly(nbytes: int, ranks: int) -> bool:
    """Whether an all-reduce takes one round, as opposed to a scatter and a gather."""
    return nbytes * (ranks - 1) <= DIRECT_LIMIT


def all_reduce_bytes(elements: int, itemsize: int, ranks: int, own: int) -> int:
    """The payload that the rank at position `own` sends in an all-reduce."""
    if reduces_directly(elements * itemsize, ranks):
        return elements * itemsize * (ranks - 1)
    share = len(part_range(elements, ranks, own))
    return (elements - share + share * (ranks - 1)) * itemsize
