"""Writing state: what the ranks agree on, and each rank's share, at once or in the background."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, overload
from weakref import WeakKeyDictionary

import numpy as np

from autodist.checkpoint import index
from autodist.checkpoint.background import Receipt, Writer
from autodist.checkpoint.files import write_file
from autodist.checkpoint.folders import Claim, require_shared
from autodist.checkpoint.lockstep import drained, on_all
from autodist.checkpoint.offers import Offer, Value, compared, diverged, offer_of, on_host
from autodist.checkpoint.optimizers import Order
from autodist.checkpoint.stored import checksums, tile_for
from autodist.checkpoint.tree import Keys, State, has_state
from autodist.comm.guard import timeout_seconds
from autodist.comm.transport import before_abort
from autodist.core.context import Context, current
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import as_dtype
from autodist.layout.split import Box, box_shape
from autodist.ops.distributed.placing import reduced

_SAVE = "checkpoint.save"
_QUIET_SECONDS = 2.0
_unfinished: WeakKeyDictionary[Context, "Saving"] = WeakKeyDictionary()


@overload
def save(path: str | os.PathLike[str], state: State, *, wait: Literal[True] = True) -> None: ...
@overload
def save(path: str | os.PathLike[str], state: State, *, wait: Literal[False]) -> "Saving": ...
def save(path: str | os.PathLike[str], state: State, *, wait: bool = True) -> "Saving | None":
    """Saves `state` and the random stream in the folder `path`, which all ranks must see.

    `state` is a nested dict of tensors, arrays, objects with `state_dict`, and JSON values. Every
    rank must call it. Each writes its own parts, replicas once. It is complete on return, and if
    it fails or is killed, the checkpoint that was in the folder stays whole. If another job is
    saving there, it waits for its turn.

    With `wait=False` a thread writes the values as they are now, and this returns a handle at once.
    The handle's `wait()` finishes the save; so does the next save or load, and the program's end.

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
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"checkpoint.save: path is a {type(path).__name__}; the state comes second."
        )
    return saved_under(Claim(Path(path)), state, wait)


@no_grad()
def saved_under(claim: Claim, state: State, wait: bool) -> "Saving | None":
    finish_saving()
    try:
        saving = Saving(claim, state)
        if wait:
            saving._write_now()
        else:
            saving._start()
    except BaseException:
        claim.release()
        raise
    return None if wait else saving


def finish_saving() -> None:
    """Waits for this job's background save, if it has one. Collective."""
    if (saving := _unfinished.get(current())) is not None:
        saving.wait()


def finish_alone() -> None:
    """The same at the program's end, where the other ranks cannot be asked."""
    if (saving := _unfinished.pop(current(), None)) is not None:
        saving._writer.finish()


class Saving:
    """A save that is under way."""

    def __init__(self, claim: Claim, state: State) -> None:
        context = current()
        self._claim, self._rank, self._size = claim, context.rank, context.size
        self._checks_values, self._tensors = context.checks_values, dict[str, Value]()
        offers = on_all(_SAVE, "comparing the state", partial(self._offer, state))
        if any(offer.orders != offers[0].orders for offer in offers):
            again = partial(self._offer, state, offers[0].orders)
            offers = on_all(_SAVE, "following rank 0's order", again)
        holders, self._generation = compared(_SAVE, offers), offers[0].generation
        if context.checks_values:
            _require_one_stream(offers)
        writers = _writers(holders, self._tensors)
        self._index_of = partial(_index_of, claim.folder, offers[0], holders, writers)
        self._contents = {
            name: (as_dtype(self._tensors[name].dtype), box_shape(boxes[self._rank]))
            for name, boxes in writers.items()
            if self._rank in boxes
        }
        on_all(_SAVE, "waiting for the folder", self._on_rank_0(claim.acquire, self._generation))
        self._error: Exception | None = None
        self._has_tried = self._is_finished = False

    def wait(self) -> None:
        """Returns once the checkpoint is on the disk, or raises the save's error. Collective."""
        if not self._is_finished:
            try:
                self._finish(self._writer.receipt, self._writer.dismiss)
            except Exception as error:
                self._error = error
            self._is_finished = True
            _unfinished.pop(current(), None)
        if self._error is not None:
            raise self._error

    def _offer(self, state: State, orders: Mapping[Keys, Order] | None = None) -> Offer:
        if not (isinstance(state, Mapping) or has_state(state)):
            raise TypeError(f"state is a {type(state).__name__}; give a dict, such as {{'x': x}}.")
        self._tensors.clear()
        return offer_of(state, self._tensors, orders)

    def _on_rank_0(self, work: Callable[..., None], *args: Any) -> Callable[[], None]:
        return partial(work, *args) if self._rank == 0 else lambda: None

    def _parts(self) -> Iterator[tuple[str, Value]]:
        """What this rank writes or checks. Reducing a Partial is collective."""
        for name, x in self._tensors.items():
            if isinstance(x, Tensor):
                x = reduced(x)
                if x._data is None or not x._data.size:
                    continue
            if name in self._contents or (self._checks_values and x.size):
                yield name, x

    def _write(self, parts: Iterator[tuple[str, Value]]) -> Receipt:
        sums = {}

        def arrays() -> Iterator[np.ndarray]:
            for name, x in parts:
                part = on_host(x)
                sums[name] = checksums(part)
                if name in self._contents:
                    yield part
                del part, x

        path, each = self._claim.folder / index.shard_name(self._generation, self._rank), arrays()
        write = partial(write_file, path, self._contents, each, {"generation": self._generation})
        return drained(each, write if self._contents else lambda: None), sums

    def _check_the_folder(self) -> None:
        check = partial(require_shared, self._claim.folder, self._generation, self._rank)
        on_all(_SAVE, "finding the folder", check)

    def _write_now(self) -> None:
        self._check_the_folder()
        self._finish(lambda: self._write(self._parts()))

    def _finish(self, write: Callable[[], Receipt], met: Callable[[], None] = lambda: None) -> None:
        try:
            receipts = on_all(_SAVE, "writing", write)
            met()
            on_all(_SAVE, "publishing", self._on_rank_0(self._publish, receipts))
        except Exception:
            met()
            on_all(_SAVE, "cleaning up", self._claim.release)
            raise

    def _publish(self, receipts: Sequence[Receipt]) -> None:
        """Only the first call tries: after a failed fsync, a second one proves nothing."""
        if not self._has_tried:
            self._has_tried = True
            try:
                self._claim.publish(self._index_of(receipts))
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error

    def _start(self) -> None:
        self._check_the_folder()
        # A buffer is never written while it is shared, so holding a tensor's is enough.
        held = [
            (n, x._snapshot()._join(None) if isinstance(x, Tensor) else x.copy())
            for n, x in self._parts()
        ]
        self._tensors = {}
        write = partial(self._write, (held.pop(0) for _ in range(len(held))))
        self._writer = Writer(self._claim.folder, self._generation, write, self._publish)
        _unfinished[current()] = self
        _finish_at_exit(os.getpid())


def _finish_before_abort() -> None:
    """The state that is being written is older than the fault that ends the job."""
    if (saving := _unfinished.get(current())) and not saving._writer.outlast(_QUIET_SECONDS):
        notice = f"{_SAVE}: rank {current().rank} ends the job once this save is written.\n"
        os.write(2, notice.encode())
        saving._writer.outlast(timeout_seconds() / 2)


@cache
def _finish_at_exit(process: int) -> None:
    before_abort.append(_finish_before_abort)

    @atexit.register
    def finish() -> None:
        try:
            if os.getpid() == process:
                finish_alone()
        except Exception as error:  # which would otherwise leave the exit status at 0
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os.write(2, f"{_SAVE} on rank {current().rank}: {error}\n".encode(errors="replace"))
            os._exit(1)


os.register_at_fork(after_in_child=_unfinished.clear)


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


def _index_of(
    folder: Path,
    offer: Offer,
    holders: Mapping[str, Mapping[Box, Sequence[int]]],
    writers: Mapping[str, Mapping[int, Box]],
    written: Sequence[Receipt],
) -> bytes:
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
    return index.sealed(contents | ({"optimizers": offer.optimizers} if offer.optimizers else {}))
