"""Global batches that are the same on any mesh, and a position that survives a restart."""

import itertools
import operator
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autodist.core.context import current
from autodist.core.tensor import Tensor
from autodist.core.world import ProcessMesh
from autodist.data.collate import Listed, fields_of, map_fields
from autodist.data.order import Shuffle
from autodist.data.sources import Indexed, Source
from autodist.layout.dtypes import DType, int64
from autodist.layout.layout import Layout
from autodist.layout.placement import Partial, Placement, Replicate, Shard
from autodist.layout.spec import Spec, digest, placed_spec
from autodist.layout.split import Shape, box_slices
from autodist.ops import from_local, reshard, shard_tensor, to_tensor, zeros

_EMPTY_EPOCH = (
    "DataLoader: this iteration is empty, since the state was saved inside the loop, at the "
    "epoch's last batch. The next one begins a new epoch; save after the loop to resume there."
)


class DataLoader:
    """Iterates over global batches of `batch_size` items, of which each rank reads only its part.

    `dataset` has a length and items by index, or is a tuple or dict of arrays or tensors with a
    row for each item. Items are arrays or numbers, or tuples and dicts of those, and a batch is the
    same structure of tensors. A field that holds no numbers, such as a string, arrives as a list of
    the whole batch. `collate_fn` makes the batch from the list of all its items, on every rank.

    `placements` defaults to Shard(0) on the mesh axis "dp", or else on the first; a Shard of a dim
    that a field lacks replicates that field. With no mesh the tensors are plain.

    Each iteration is a new epoch. Its shuffled order follows from the epoch's number and the seed
    in force when the loader was made, and draws nothing from the random stream.

    >>> import autodist as ad
    >>> def main():
    ...     loader = ad.data.DataLoader(range(5), 4, mesh=ad.init_mesh(dp=2))
    ...     return [batch.to_local().tolist() for batch in loader]
    >>> ad.testing.simulate(main, 2)
    [[[0, 1], [4]], [[2, 3], []]]
    """

    _source_of: type[Source] = Source

    def __init__(
        self,
        dataset: Indexed,
        batch_size: int,
        *,
        mesh: ProcessMesh | None = None,
        placements: Sequence[Placement] | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise ValueError(f"DataLoader: batch_size is {batch_size!r}; give a positive integer.")
        if mesh is None and placements is not None:
            raise ValueError("DataLoader: got placements but no mesh; pass mesh= too.")
        self.dataset: Any = dataset
        self.batch_size = operator.index(batch_size)
        self._source = self._source_of(dataset, collate_fn)
        self._shuffle, self._drop_last = bool(shuffle), drop_last
        self._mesh = mesh
        self._cuts = () if mesh is None else _cuts(mesh, placements)
        self._seed, self._epoch, self._position = current().stream.seed, 0, 0
        self._resumes = False
        """Whether the next batch comes from a loaded position."""
        self._sample: Any = None

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        whole, rest = divmod(len(self._source), self.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._position and not self._resumes:  # the last epoch was broken off
            self._epoch, self._position = self._epoch + 1, 0
        begun, first = False, self._position
        while True:
            if self._resumes or not begun:
                epoch, start = self._epoch, self._position
                self._resumes, begun, batches = False, True, self._indices(epoch, start)
            indices = next(batches, None)
            if indices is None:
                if start and start == first:
                    warnings.warn(_EMPTY_EPOCH, stacklevel=2)
                break
            batch = self._batch(indices, digest(f"items {self._seed} {epoch}") + start)
            start += len(indices)
            self._epoch, self._position = epoch, start
            try:
                yield batch
            except GeneratorExit:
                # A loop that is left after the last batch, as by islice, has ended its epoch too.
                stands = (self._epoch, self._position, self._resumes) == (epoch, start, False)
                if stands and self._is_end(start):
                    self._epoch, self._position = epoch + 1, 0
                raise
        self._epoch, self._position = epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its items have been handed out. No mesh enters into it."""
        place = {"seed": self._seed, "epoch": self._epoch, "position": self._position}
        return {"length": len(self._source), "shuffle": self._shuffle, **place}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Has the next iteration finish the saved epoch. The mesh and batch size may differ."""
        own = self.state_dict()
        if set(state_dict) != set(own):
            raise ValueError(
                f"DataLoader.load_state_dict: got the keys {sorted(state_dict)}, not "
                f"{sorted(own)}; pass a DataLoader's state_dict()."
            )
        for name in ("length", "shuffle"):
            if state_dict[name] != own[name]:
                raise ValueError(
                    f"DataLoader.load_state_dict: the saved {name} is {state_dict[name]} and this "
                    f"loader's is {own[name]}, so the saved position means nothing here; resume "
                    "with the same dataset and settings, or leave the loader out."
                )
        self._seed, self._epoch = state_dict["seed"], state_dict["epoch"]
        self._position, self._resumes = state_dict["position"], True

    def _is_end(self, position: int) -> bool:
        """Whether no batch follows in the epoch."""
        return len(self._source) - position < (self.batch_size if self._drop_last else 1)

    def _indices(self, epoch: int, start: int) -> Iterator[Any]:
        """The indices of the items in each batch of an epoch, after its first `start` items."""
        length = len(self._source)
        order = Shuffle(length, self._seed, epoch) if self._shuffle else None
        while not self._is_end(start):
            places = np.arange(start, min(start + self.batch_size, length))
            yield places if order is None else order[places]
            start += len(places)

    def _batch(self, indices: Any, stream: int) -> Any:
        mesh, source, count = self._mesh, self._source, len(indices)
        if mesh is None:
            return map_fields(_plain, source.read(indices, stream))
        rows = self._spec((count,), int64).box(current().rank)[0]
        own = slice(rows.start, rows.stop)
        fields = None if source.whole else self._own_rows(indices, own, stream)
        is_whole = fields is None
        if is_whole:
            fields = source.read(indices, stream)
        ndim = max((getattr(field, "ndim", 1) for field in fields_of(fields)), default=1)
        if len(self._cuts) > max(ndim, 1):
            raise ValueError(
                f"DataLoader: the placements cut dim {len(self._cuts) - 1}, but no field of a "
                f"batch has more than {ndim} dims; dim 0 is the batch."
            )
        marks = itertools.count(_mark(indices))

        def placed(field: Any) -> Any:
            if not isinstance(field, source.tensor_kinds):
                return list(field) if isinstance(field, Listed) else field
            if is_whole and (isinstance(field, Tensor) or source.collate_fn is not None):
                placements = self._spec(field.shape, field.dtype).placements or ()
                place = reshard if isinstance(field, Tensor) else shard_tensor
                return place(field, mesh, placements)
            return self._placed(field[own] if is_whole else field, count, mesh, next(marks))

        return map_fields(placed, fields)

    def _own_rows(self, indices: Any, own: slice, stream: int) -> Any:
        """This rank's rows of a batch, or None if a field turns out to need all of them."""
        source = self._source
        if len(indices[own]) and self._mesh is not None and self._mesh.device != "meta":
            fields = source.read(indices[own], stream + own.start)
        else:
            # With nothing to read, a rank still needs the fields' shapes and dtypes.
            if self._sample is None:
                self._sample = map_fields(_no_rows, source.sample(indices, stream))
            fields = self._sample
        # Empty lists may be lists of strings in another rank's rows.
        source.whole = not all(
            isinstance(field, np.ndarray | Tensor) and 0 not in field.shape[1:]
            for field in fields_of(fields)
        )
        return None if source.whole else fields

    def _spec(self, shape: Shape, dtype: DType) -> Spec:
        """How a field of this global shape lies."""
        mesh, dims = self._mesh, (*self._cuts, *[()] * len(shape))[: len(shape)]
        device = "cpu" if mesh is None else mesh.device
        return Spec(shape, dtype, device, mesh, Layout(dims))

    def _placed(self, rows: Any, count: int, mesh: ProcessMesh, mark: int) -> Tensor:
        """The field of `count` items of which this rank has `rows`."""
        spec = self._spec((count, *rows.shape[1:]), rows.dtype)
        placements = spec.placements or ()
        if mesh.device == "meta":
            return zeros(spec.shape, spec.dtype, mesh=mesh, placements=placements)
        part = rows[(slice(None), *box_slices(spec.box(current().rank)[1:]))]
        x = from_local(part, mesh, placements, shape=spec.shape)
        # The guard then tells ranks that are at different places in the data, or in other orders.
        return Tensor(x._data, x._spec, hash((spec.digest, mark)))


def _plain(field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return to_tensor(field)
    return list(field) if isinstance(field, Listed) else field


def _no_rows(field: Any) -> Any:
    return field[:0] if isinstance(field, np.ndarray | Tensor) else field


def _mark(indices: Any) -> int:
    """What tells a batch from one of other items, the same in every process."""
    return zlib.crc32(indices.data) if isinstance(indices, np.ndarray) else digest(repr(indices))


def _cuts(mesh: ProcessMesh, placements: Sequence[Placement] | None) -> tuple[tuple[int, ...], ...]:
    """The mesh axes that cut each dim of a batch, up to the last that is cut."""
    if placements is None:
        names = getattr(mesh, "dim_names", [])
        axis = names.index("dp") if "dp" in names else 0
        placements = [Shard(0) if each == axis else Replicate() for each in range(len(names))]
    listed = placements if isinstance(placements, list | tuple) else []
    dims = [each.dim for each in listed if isinstance(each, Shard)]
    if min(dims, default=0) < 0 or any(isinstance(each, Partial) for each in listed):
        raise ValueError(
            f"DataLoader: placements is {list(placements)}; use Replicate(), or Shard(dim) with "
            "dim counted up from 0, the batch."
        )
    shape = (1,) * (max(dims, default=0) + 1)
    return placed_spec(shape, int64, mesh, placements, "DataLoader").layout.dims
