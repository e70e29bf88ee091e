"""Reshards many tensors in few collectives, which go on in the background."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autodist.core.bucket import start_bucket
from autodist.core.context import current
from autodist.core.move import Move, move_between
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.distributed.placing import laid_as

BUCKET_BYTES = 4 * 2**20
"""A bucket leaves once the global sizes of its tensors reach this."""
_IN_FLIGHT_BYTES, _IN_FLIGHT_BUCKETS = 128 * 2**20, 3
"""Past both, the oldest bucket is waited for, which bounds the memory of unreduced gradients.
Waiting sooner stalls this rank until its peers come out of their matrix products."""


Deliver = Callable[[Tensor], Any]


class _Bucket:
    __slots__ = ("delivers", "marks", "moves", "nbytes", "parts")

    def __init__(self) -> None:
        self.moves: list[Move] = []
        self.parts: list[Any] = []
        self.marks: list[int] = []
        self.delivers: list[Deliver] = []
        self.nbytes = 0


class Buckets:
    """Buckets fill by the order of `add` and by global sizes, so every rank fills them alike.

    The moves are not taped.
    """

    def __init__(self, op: str) -> None:
        self._op, self._context = op, current()
        self._open: dict[Any, _Bucket] = {}
        self._flying: deque[tuple[_Bucket, Callable[[], list[Any]]]] = deque()
        self._flying_bytes = 0

    def add(self, x: Tensor, spec: Spec, deliver: Deliver, mark: int | None = None) -> None:
        """Has `deliver` called with `x` laid out as `spec`, by the time `finish` returns.

        With `mark`, it gets a new tensor, which has that fingerprint and is off the tape.
        """
        source, key = x._spec, None
        if not (source is spec or source.hollow or spec.hollow or source.mesh is None):
            move = move_between(self._context, self._op, source, spec)
            key = move.bucket_key
        if key is None:
            x = x if mark is None else Tensor(x._data, source, mark)
            y = laid_as(x, spec)
            if spec.mesh is None or spec.mesh == source.mesh:
                y._fingerprint = x._fingerprint  # whether a rank sends can depend on its box
            deliver(y)
            return
        alone = source.nbytes >= BUCKET_BYTES // 4  # packing would cost more than it saves
        bucket = _Bucket() if alone else self._open.get(key)
        if bucket is None:
            bucket = self._open[key] = _Bucket()
        bucket.moves.append(move)
        bucket.parts.append(x._data)
        bucket.marks.append(x._fingerprint if mark is None else mark)
        bucket.delivers.append(deliver)
        bucket.nbytes += source.nbytes
        if alone or bucket.nbytes >= BUCKET_BYTES:
            self._start(bucket if alone else self._open.pop(key))

    def poll(self) -> None:
        """Lets the collectives in flight advance."""
        if self._flying and self._context.channel is not None:
            self._context.channel.poll()

    def flush(self) -> None:
        """Starts the buckets that are not yet full."""
        for key in list(self._open):
            self._start(self._open.pop(key))

    def finish(self) -> None:
        self.flush()
        while self._flying:
            self._land()

    def _start(self, bucket: _Bucket) -> None:
        wait = start_bucket(self._context, bucket.moves, bucket.parts, bucket.marks)
        bucket.parts = []
        self._flying.append((bucket, wait))
        self._flying_bytes += bucket.nbytes
        while self._flying_bytes > _IN_FLIGHT_BYTES and len(self._flying) > _IN_FLIGHT_BUCKETS:
            self._land()

    def _land(self) -> None:
        bucket, wait = self._flying.popleft()
        self._flying_bytes -= bucket.nbytes
        for move, mark, deliver, part in zip(bucket.moves, bucket.marks, bucket.delivers, wait()):
            deliver(Tensor(part, move.target, mark))


def laid_together(op: str, tensors: Sequence[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
    """Each tensor laid out as its spec, through buckets."""
    results, buckets = list(tensors), Buckets(op)
    for index, (x, spec) in enumerate(zip(tensors, specs)):
        if x._spec is not spec:
            buckets.add(x, spec, partial(results.__setitem__, index))
    buckets.finish()
    return results
