"""Batches of sequences that differ in length: padded, or packed step by step."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor, from_host
from autodist.nn.functional.batching import cut_like
from autodist.ops.hints import TensorLike

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class PackedSequence(NamedTuple):
    """The first elements of all sequences, then the second ones, and so on, longest first.

    Attributes:
        data: The elements. Its dim 0 is cut as the batch was.
        batch_sizes: How many sequences have each step. It lies on the CPU.
        sorted_indices: The sequences' places in the batch, by falling length; None if in order.
        unsorted_indices: The inverse of that.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> "PackedSequence":
        """The same sequences, with `data.to(...)`."""
        return self._replace(data=self.data.to(*args, **kwargs))


def _indices(array: np.ndarray, like: Tensor) -> Tensor:
    return ops.to_tensor(array, "int64", device=like.device)


def _reordered(places: Tensor, order: Tensor | None) -> Tensor:
    return places if order is None else ops.take(ops.asarray(order, device=places.device), places)


def packed_like(padded: Tensor, model: PackedSequence) -> PackedSequence:
    """The elements of (time, batch, ...) that `model` has, packed as it is."""
    sizes = model.batch_sizes.numpy()
    times, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    places = _reordered(_indices(ranks, padded), model.sorted_indices)
    data = padded[_indices(times, padded), places]
    return model._replace(data=cut_like(data, 0, padded, [0, 1]))


def padded_with_mask(sequence: PackedSequence) -> tuple[Tensor, Tensor]:
    """The sequences as (time, batch, ...) padded with zeros, and where they are not padding."""
    data, sizes = sequence.data, sequence.batch_sizes.numpy()
    ranks = _reordered(_indices(np.arange(sizes[0]), data), sequence.unsorted_indices)
    present = ranks < _indices(sizes[:, None], data)
    rows = ops.where(present, _indices((np.cumsum(sizes) - sizes)[:, None], data) + ranks, 0)
    rows, present = (cut_like(each, 1, data, [0]) for each in (rows, present))
    padded = cut_like(ops.take(data, rows, 0), 1, data, [0])
    return _filled(padded, present, 0), present


def _filled(padded: Tensor, present: Tensor, value: float) -> Tensor:
    mask = ops.reshape(present, present.shape + (1,) * (padded.ndim - 2))
    return ops.where(mask, padded, ops.full((), value, padded.dtype, device=padded.device))


def pack_padded_sequence(
    input: TensorLike, lengths: TensorLike, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs (time, batch, ...). The lengths are read, and must fall unless not `enforce_sorted`."""
    name, x, known = "pack_padded_sequence", as_tensor(input), _read(lengths)
    x = ops.moveaxis(x, 0, 1) if batch_first and x.ndim > 1 else x
    fits = x.ndim > 1 and known.shape == x.shape[1:2] and known.size
    if not fits or not 0 < known.min() <= known.max() <= len(x):
        raise ValueError(
            f"{name}: got lengths {known.tolist()} for (time, batch) of {x.shape[:2]}; give one "
            "for each sequence, from 1 to the number of steps."
        )
    sizes = from_host((np.arange(known.max())[:, None] < known).sum(1))
    if not enforce_sorted:
        order = np.argsort(-known, kind="stable")
        orders = _indices(order, x), _indices(np.argsort(order), x)
        return packed_like(x, PackedSequence(x, sizes, *orders))
    if (np.diff(known) > 0).any():
        raise ValueError(
            f"{name}: the lengths {known.tolist()} do not fall; pass enforce_sorted=False."
        )
    return packed_like(x, PackedSequence(x, sizes))


def _read(lengths: Any) -> np.ndarray:
    if isinstance(lengths, Tensor):
        return lengths.numpy().astype(np.int64)
    return np.array([int(each) for each in lengths], np.int64)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded batch, and its lengths on the CPU."""
    padded, present = padded_with_mask(sequence)
    if padding_value != 0:
        padded = _filled(padded, present, padding_value)
    if total_length is not None:
        if total_length < len(padded):
            raise ValueError(
                f"pad_packed_sequence: total_length is {total_length}; give {len(padded)} or more."
            )
        padded = _lengthened(padded, (0, total_length - len(padded)), padding_value)
    sizes = sequence.batch_sizes.numpy()
    lengths = from_host((np.arange(sizes[0]) < sizes[:, None]).sum(0))
    if sequence.unsorted_indices is not None and padded.device != "meta":
        lengths = ops.take(lengths, sequence.unsorted_indices.numpy())
    return ops.moveaxis(padded, 0, 1) if batch_first else padded, lengths


def _lengthened(x: Tensor, counts: tuple[int, int], value: float) -> Tensor:
    return ops.pad(x, [counts, *[(0, 0)] * (x.ndim - 1)], constant_values=value)


def pad_sequence(
    sequences: Iterable[TensorLike],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks tensors of (length, ...) into (longest, batch, ...), padding the shorter ones.

    >>> import autodist as ad
    >>> ad.nn.utils.rnn.pad_sequence([[1, 2], [3]], batch_first=True).tolist()
    [[1, 2], [3, 0]]
    """
    tensors = [ops.asarray(each) for each in sequences]
    if not tensors or padding_side not in ("left", "right"):
        raise ValueError(
            f"pad_sequence: got {len(tensors)} sequences and padding_side={padding_side!r}; give "
            'at least one, and "left" or "right".'
        )
    longest, padded = max(map(len, tensors)), []
    for x in tensors:
        lacking = longest - len(x)
        counts = (0, lacking) if padding_side == "right" else (lacking, 0)
        padded.append(_lengthened(x, counts, padding_value))
    return ops.stack(padded, axis=0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: TensorLike, lengths: TensorLike, batch_first: bool = False
) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    rows = ops.unstack(padded_sequences, 0 if batch_first else 1)
    return [row[:length].clone() for row, length in zip(rows, _read(lengths), strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs a list of tensors of (length, ...)."""
    lengths = [len(each) for each in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
