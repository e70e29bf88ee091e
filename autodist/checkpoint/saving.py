"""Writing state. New files go beside the old ones, and one rename makes them the checkpoint."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autodist.checkpoint import index
from autodist.checkpoint.files import sync_folder, write_file, write_through
from autodist.checkpoint.lockstep import drained, on_all
from autodist.checkpoint.offers import Offer, Value, compared, diverged, offer_of, on_host
from autodist.checkpoint.optimizers import Order
from autodist.checkpoint.stored import checksums, tile_for
from autodist.checkpoint.tree import Keys, State, has_state
from autodist.core.context import current
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import DType, as_dtype
from autodist.layout.split import Box, Shape, box_shape
from autodist.ops.distributed.placing import laid_as

_SAVE = "checkpoint.save"


@no_grad()
def save(path: str | os.PathLike[str], state: State) -> None:
    """Saves `state` and the random stream in the folder `path`, which all ranks must see.

    `state` is a nested dict of tensors, arrays, objects with `state_dict`, and JSON values. Every
    rank must call it. Each writes its own parts, replicas once. It is complete on return, and if
    it fails or is killed, the checkpoint that was in the folder stays whole.

    >>> import tempfile
    >>> import autodist as ad
    >>> def on_three():
    ...     x = ad.arange(5, mesh=ad.init_mesh(x=3), placements=[ad.Shard(0)])
    ...     ad.checkpoint.save(folder, {"x": x, "step": 7})
    >>> def on_two():
    ...     x = ad.zeros(5, "int64", mesh=ad.init_mesh(x=2), placements=[ad.Shard(0)])
    ...     state = ad.checkpoint.load(folder, {"x": x, "step": 0})
    ...     return x.to_local().tolist(), state["step"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = ad.testing.simulate(on_three, 3)
    ...     ad.testing.simulate(on_two, 2)
    [([0, 1, 2], 7), ([3, 4], 7)]
    """
    folder, leads = Path(path), current().rank == 0
    tensors: dict[str, Value] = {}

    def prepare(orders: Mapping[Keys, Order] | None = None) -> Offer:
        if not (isinstance(state, Mapping) or has_state(state)):
            raise TypeError(f"state is a {type(state).__name__}; give a dict, such as {{'x': x}}.")
        tensors.clear()
        offer = offer_of(state, tensors, orders)
        if leads:
            _claim(folder)
        return offer

    offers = on_all(_SAVE, "comparing the state", prepare)
    if any(offer.orders != offers[0].orders for offer in offers):
        offers = on_all(_SAVE, "following rank 0's order", partial(prepare, offers[0].orders))
    holders = compared(_SAVE, offers)
    if current().checks_values:
        _require_one_stream(offers)
    writers = _writers(holders, tensors)
    try:
        write = partial(_write_shard, folder, offers[0].generation, tensors, writers)
        written = on_all(_SAVE, "writing", write)
        publish = partial(_publish, folder, offers[0], holders, writers, written)
        on_all(_SAVE, "publishing", publish if leads else lambda: None)
    except Exception:
        on_all(_SAVE, "cleaning up", lambda: _sweep(folder) if leads else None)
        raise


def _require_one_stream(offers: Sequence[Offer]) -> None:
    for rank, offer in enumerate(offers):
        if offer.random != offers[0].random:
            raise RuntimeError(
                f"{_SAVE}: the ranks have diverged: (seed, draws) is {offers[0].random} on rank 0 "
                f"and {offer.random} on rank {rank}, so nothing was saved. Use one seed, and make "
                "draws on only some ranks inside fork_rng()."
            )


def _writers(
    holders: Mapping[str, Mapping[Box, Sequence[int]]], tensors: Mapping[str, Value]
) -> dict[str, dict[int, Box]]:
    """Gives each part to the holder that has the least to write so far."""
    loads = [0] * current().size
    writers: dict[str, dict[int, Box]] = {name: {} for name in holders}
    for name in sorted(holders, key=lambda name: -tensors[name].size):
        for box, ranks in holders[name].items():
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += math.prod(box_shape(box)) * tensors[name].dtype.itemsize
            writers[name][writer] = box
    return writers


def _write_shard(
    folder: Path,
    generation: str,
    tensors: Mapping[str, Value],
    writers: Mapping[str, Mapping[int, Box]],
) -> tuple[dict[str, int] | None, dict[str, str]]:
    """The facts of this rank's file, and the checksums of its parts, written by it or not."""
    context, sums = current(), {}
    contents: dict[str, tuple[DType, Shape]] = {
        name: (as_dtype(tensors[name].dtype), box_shape(boxes[context.rank]))
        for name, boxes in writers.items()
        if context.rank in boxes
    }

    def parts() -> Iterator[np.ndarray]:
        for name, x in tensors.items():
            if isinstance(x, Tensor):
                x = laid_as(x, x._spec.reduced)
                if x._data is None or not x._data.size:
                    continue
            if name in contents or (context.checks_values and x.size):
                part = on_host(x)
                sums[name] = checksums(part)
                if name in contents:
                    yield part
                del part

    arrays, path = parts(), folder / index.shard_name(generation, context.rank)
    write = partial(write_file, path, contents, arrays, {"generation": generation})
    return drained(arrays, write if contents else lambda: None), sums


def _publish(
    folder: Path,
    offer: Offer,
    holders: Mapping[str, Mapping[Box, Sequence[int]]],
    writers: Mapping[str, Mapping[int, Box]],
    written: Sequence[tuple[Any, Mapping[str, str]]],
) -> None:
    files, tensors = {}, {}
    for rank, (facts, _) in enumerate(written):
        path = folder / index.shard_name(offer.generation, rank)
        if facts is not None:
            if not path.is_file() or path.stat().st_size != facts["bytes"]:
                raise OSError(
                    f"rank {rank} wrote {path.name}, which rank 0 does not find in {folder}; "
                    "give all ranks one path, on a file system that they share."
                )
            files[path.name] = facts
    for name, held in offer.tensors.items():
        parts = []
        for writer, box in writers[name].items():
            sums = written[writer][1][name]
            for rank in holders[name][box]:
                if written[rank][1].get(name, sums) != sums:
                    raise RuntimeError(diverged(name, writer, rank, "come to hold"))
            place = {"start": [span.start for span in box], "shape": box_shape(box)}
            tiles = {"tile": tile_for(box_shape(box), as_dtype(held.dtype)), "crc32": sums}
            parts.append({"file": index.shard_name(offer.generation, writer), **place, **tiles})
        tensors[name] = {"dtype": held.dtype, "shape": held.shape, "parts": parts}
    random = dict(zip(("seed", "draws"), offer.random))
    contents = {"random": random, "state": offer.tree, "files": files, "tensors": tensors}
    text = index.sealed(contents | ({"optimizers": offer.optimizers} if offer.optimizers else {}))
    draft = folder / index.draft_name(offer.generation)
    write_through(draft, [text])
    sync_folder(folder)  # the index must never reach the disk before the files that it names
    os.replace(draft, folder / index.INDEX)
    sync_folder(folder)
    _sweep(folder)


def _claim(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True)
        sync_folder(folder.parent)
    if (folder / index.INDEX).exists() and not index.has_own_index(folder):
        raise FileExistsError(
            f"{folder / index.INDEX} is not a checkpoint's, and saving would replace it; move it, "
            "or choose another folder."
        )
    _sweep(folder)


def _sweep(folder: Path) -> None:
    """Removes the files of earlier and unfinished saves. What stays, a later sweep takes."""
    with suppress(OSError, ValueError):
        path = folder / index.INDEX
        needed = index.read_index(path)["files"] if path.exists() else ()
        if stale := [each for each in index.own_files(folder) if each.name not in needed]:
            sync_folder(folder)  # an index that names them may still be the one on the disk
            for each in stale:
                each.unlink()
