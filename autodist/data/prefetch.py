"""Makes an iterator's values ahead of their use, on a thread that never talks to other ranks."""

import atexit
import contextvars
import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from autodist.backend import resolve_device
from autodist.comm.channel import ClosedChannel
from autodist.core.context import Context, Modes, acting_as, current

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
"""How long `stop` waits for the value in hand. A source may block for ever."""
_running: set["Prefetcher[Any]"] = set()
_SENDS_NOTHING = (
    "DataLoader: the dataset or collate_fn needs other ranks, as a tensor on a mesh does, and the "
    "prefetch thread sends nothing; use host data there, or pass prefetch=0."
)


class _Failure(NamedTuple):
    error: BaseException


class Prefetcher(Generic[T]):
    """Iterates over `values`, of which a thread keeps up to `depth` ready; with 0 there is none.

    An error is raised in its value's turn. `first` is what another prefetcher left `unused`.
    """

    def __init__(self, values: Generator[T, None, None], depth: int, first: Iterable[Any] = ()):
        self._values, self._depth, self._ready = values, depth, deque(first)
        self._changed = threading.Condition()
        self._is_done = self.is_stopped = False
        self._thread = None
        # Where buffers are only counted, a thread would make the count depend on timing.
        if depth and resolve_device("cpu") != "meta":
            self._thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._work, _context_apart(current())),
                name="autodist prefetch",
                daemon=True,
            )
            _running.add(self)
            self._thread.start()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        if self._thread is None and not self._ready:
            return next(self._values)
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._is_done)
            if not self._ready:
                raise StopIteration
            value = self._ready.popleft()
            self._changed.notify_all()
        if isinstance(value, _Failure):
            raise value.error
        return value

    def stop(self) -> None:
        """Makes no more values. The thread ends once it has finished the one in hand."""
        with self._changed:
            was_stopped, self.is_stopped = self.is_stopped, True
            self._changed.notify_all()
        if self._thread is None:
            self._values.close()
        elif not was_stopped and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE_SECONDS)  # the collector may call this on any thread

    def unused(self) -> list[Any]:
        """What has been made and not taken. It waits until the thread has let go of `values`."""
        with self._changed:
            if self._thread is not None:
                self._changed.wait_for(lambda: self._is_done or len(self._ready) >= self._depth)
            return list(self._ready)

    def finish(self) -> list[Any]:
        """Stops, however long that takes, and gives what is `unused`."""
        self.stop()
        if self._thread is not None:
            self._thread.join()
        return list(self._ready)

    def _work(self, context: Context) -> None:
        with acting_as(context):
            try:
                while self._wait_for_room():
                    self._put(next(self._values))
                self._values.close()
            except StopIteration:
                pass
            except BaseException as error:
                self._put(_Failure(error))
            finally:
                with self._changed:
                    self._is_done = True
                    self._changed.notify_all()
                _running.discard(self)

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopped or len(self._ready) < self._depth)
            return not self.is_stopped

    def _put(self, value: Any) -> None:
        with self._changed:
            self._ready.append(value)
            self._changed.notify_all()


def _context_apart(rank: Context) -> Context:
    """The same rank, with modes, a random stream, caches and observers of its own."""
    context = Context(rank.rank, rank.size)
    context.channel = rank.channel and ClosedChannel(_SENDS_NOTHING)  # type: ignore[assignment]
    context.checks_values, context.tape_order = rank.checks_values, rank.tape_order
    context.modes = Modes(grad_enabled=rank.modes.grad_enabled, autocast=rank.modes.autocast)
    return context


@atexit.register
def _stop_all() -> None:
    """A thread that is inside a library while Python shuts down can crash the process."""
    for prefetcher in list(_running):
        prefetcher.stop()
