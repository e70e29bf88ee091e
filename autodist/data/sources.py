"""Reads a batch's items from a dataset, or its rows from columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from autodist.core.rng import fork_rng, seed
from autodist.core.tensor import Tensor
from autodist.data.collate import as_field, as_fields, like, stacked
from autodist.layout.dtypes import int64
from autodist.ops import take, to_tensor


class Indexed(Protocol):
    """What a dataset needs. Its length is looked up when a loader is made."""

    def __getitem__(self, index: Any, /) -> Any: ...


class Source:
    """A dataset: anything with a length and items, or a tuple or dict of equally long columns.

    Attributes:
        whole: Whether every rank must read all of a batch, and not just its own rows.
    """

    tensor_kinds: tuple[type[Any], ...] = (np.ndarray, Tensor)
    """The kinds of field that arrive as tensors."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"DataLoader: a {type(dataset).__name__} has no length or no items by index, so "
                "a rank cannot read just its part; give the dataset __len__ and __getitem__."
            )
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(
                f"DataLoader: collate_fn is {collate_fn!r}; give a function of a list of items."
            )
        self.dataset, self.collate_fn, self._columns = dataset, collate_fn, _columns(dataset)
        if len(lengths := sorted(set(map(len, self._columns)))) > 1:
            raise ValueError(
                f"DataLoader: the dataset's arrays have lengths {lengths}; give each one row for "
                "every item."
            )
        # Ops on a tensor must be the same on every rank.
        self.whole = collate_fn is not None or any(isinstance(c, Tensor) for c in self._columns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_dataset" in state:  # a pickle from an earlier release
            state = vars(Source(state["_dataset"]))
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._columns[0] if self._columns else self.dataset)

    def read(self, indices: Any, stream: int) -> Any:
        """The items at one or more indices, as one batch. See `drawn_apart` for `stream`."""
        if self._columns and self.collate_fn is None:
            return self._map_columns(lambda column: _rows(column, indices))
        numbers = indices.tolist()
        items = drawn_apart(self._item, numbers, stream)
        if self.collate_fn is None:
            return stacked(items, numbers)
        return as_fields(self.collate_fn(items))

    def sample(self, indices: Any, stream: int) -> Any:
        """A batch of one item, with the fields that the batch at `indices` has."""
        return self.read(np.zeros(1, int64), stream)

    def _item(self, index: int) -> Any:
        if self._columns:
            return self._map_columns(lambda column: column[index])
        return self.dataset[index]

    def _map_columns(self, fn: Callable[[Any], Any]) -> Any:
        if isinstance(self.dataset, Mapping):
            return {key: fn(column) for key, column in self.dataset.items()}
        if isinstance(self.dataset, tuple):
            return like(self.dataset, [fn(column) for column in self.dataset])
        return fn(self.dataset)


def drawn_apart(read: Callable[[Any], Any], indices: Sequence[Any], stream: int) -> list[Any]:
    """`read` of each index. Each call draws from a random stream of its own, seeded from `stream`
    upwards, so that an item is the same whichever rank reads it."""
    items = []
    with fork_rng():
        for offset, index in enumerate(indices):
            seed(stream + offset)
            items.append(read(index))
    return items


def _columns(dataset: Any) -> list[Any]:
    """The dataset's columns, with a row for each item, or none if it holds items."""
    if isinstance(dataset, np.ndarray | Tensor):
        return [dataset]
    if not isinstance(dataset, Mapping | tuple):
        return []
    values = list(dataset.values() if isinstance(dataset, Mapping) else dataset)
    arrays = [bool(getattr(value, "shape", ())) for value in values]
    if not all(array or isinstance(value, list | range) for array, value in zip(arrays, values)):
        return []
    is_named = isinstance(dataset, Mapping) and 0 not in dataset
    return values if is_named or any(arrays) else []


def _rows(column: Any, indices: np.ndarray) -> Any:
    if isinstance(column, Tensor):
        return take(column, to_tensor(indices, device=column.device), axis=0)
    if isinstance(column, np.ndarray):
        return as_field(column[indices])
    numbers = indices.tolist()
    return stacked([column[number] for number in numbers], numbers)
