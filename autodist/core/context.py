"""Everything that differs between ranks lives here, so that a world can be simulated on threads.

It has three parts: the rank's own `Context`, and in it the `Modes` and the random `Stream`. Those
two are values, so whoever runs code again later saves and restores them whole.
"""

import contextvars
import itertools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from autodist.comm.channel import Channel
from autodist.comm.launch import join_job
from autodist.core.twins import shared
from autodist.layout.mesh import Mesh

_CACHE_ENTRIES = 32768


@shared
class Modes(NamedTuple):
    """What holds for a block of code. `setting` changes it.

    Attributes:
        interpreters: What gives ops their meaning, innermost last; see `core.interpreters`.
        autocast: The dtype in which matrix products run.
        lowered: What `autocast` takes in place of casting a tensor, by its `lowering_key`.
        excerpt: In a microbatch, from a draw's shape to its `rng.Excerpt` of the batch's draw.
        mean: What takes a loss's mean over its targets, in place of dividing by their count.
        compares_replicas: Off in `gradcheck`, which reports a wrong gradient better than the guard.
        marks_content: Whether host data is known by its content even with the guard off.
        rebuilds: By fingerprint, values that the tape need not keep: each gives a function that
            makes the value anew, if it has the given spec.
        on_save: Is handed every other buffer that the tape saves, and may take it away.
        on_write: Each is called with a tensor that is about to change in place.
        on_use: Each is called with a module that is about to run or to change.
        scopes: What must be entered again, for code of this block to run a second time.
        once: Calls a function; in a second run, gives what it gave in the first.
        pretends: Whether a dry run may read another mesh's tensors, as it follows another stage.
    """

    grad_enabled: bool = True
    interpreters: tuple[Any, ...] = ()
    sync_gradients: bool = True
    in_backward: bool = False
    autocast: Any = None
    lowered: Mapping[Any, Any] = {}
    excerpt: Callable[[Any], Any] | None = None
    mean: Callable[[Any, Any], Any] | None = None
    compares_replicas: bool = True
    marks_content: bool = False
    rebuilds: Mapping[int, Callable[[Any], Callable[[], Any] | None]] = {}
    on_save: Callable[[Any], None] | None = None
    on_write: tuple[Callable[[Any], None], ...] = ()
    on_use: tuple[Callable[[Any], None], ...] = ()
    scopes: tuple[Callable[[], AbstractContextManager[Any]], ...] = ()
    once: Callable[[Callable[[], Any]], Any] = operator.call
    pretends: bool = False


IN_A_VJP: Mapping[str, Any] = {"autocast": None, "excerpt": None, "mean": None}
"""The modes that belong to a forward pass, as every VJP expects to find them."""
_POSITIONS = {name: position for position, name in enumerate(Modes._fields)}


class Stream(NamedTuple):
    """The seed, and the number of random ops that have run since it was set.

    `assembled` counts the tensors that `from_local` has made on each mesh, to tell them apart.
    """

    seed: int = 0
    draws: int = 0
    assembled: Mapping[Mesh | None, int] = {}


@shared
class Context:
    """One rank of one world. With no channel, nothing is ever sent."""

    __slots__ = (
        *("__weakref__", "cache", "channel", "checks_values", "comm_observers"),
        *("gradient_observers", "inboxes", "modes", "op_began", "op_observers"),
        *("quiet", "rank", "results", "size", "stream", "tape_order"),
    )

    def __init__(self, rank: int = 0, size: int = 1, channel: Channel | None = None) -> None:
        self.rank, self.size, self.channel = rank, size, channel
        self.modes, self.stream = Modes(), Stream()
        self.checks_values = channel is not None and channel.guard.checks_values
        self.tape_order = itertools.count()
        self.cache: dict[Any, Any] = {}
        """Resolved ops and moves. What is cached never changes what is sent."""
        self.results: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        """The living buffers that ops declared as `shared` have read and made."""
        self.inboxes: list[Any] = []
        """On the meta device, what the newest collective in flight would receive into."""
        self.op_observers: list[Callable[..., None]] = []
        """Each is called as `observer(step, operands, outputs)` after every op."""
        self.op_began = 0.0
        """When the op that is being observed began."""
        self.gradient_observers: list[Callable[..., None]] = []
        """Each is called as `observer(node, gradients)` after every node's VJPs."""
        self.comm_observers: list[Callable[..., None]] = []
        # Kernels run in a copy of this, where NumPy does not warn: a warning, or the error that
        # a filter makes of it, would depend on which rank holds the infinity.
        self.quiet = contextvars.Context()
        self.quiet.run(np.seterr, all="ignore")

    def remember(self, key: Any, value: Any) -> Any:
        """Caches `value`. A full cache drops entries of every age: dropping the oldest would leave
        a loop over slightly too many shapes with no hit at all."""
        if len(self.cache) >= _CACHE_ENTRIES:
            self.cache = dict(each for at, each in enumerate(self.cache.items()) if at % 8)
        self.cache[key] = value
        return value


def _process_context() -> Context:
    if (channel := join_job()) is None:
        return Context()
    context = Context(channel.rank, channel.transport.size, channel)

    def leave_the_world() -> None:
        """A forked worker must not use its rank's channel."""
        context.rank, context.size, context.channel = 0, 1, None
        context.cache, context.checks_values = {}, False

    os.register_at_fork(after_in_child=leave_the_world)
    return context


_current = contextvars.ContextVar("autodist", default=_process_context())  # noqa: B039
current: Callable[[], Context] = shared(_current.get)


@contextmanager
def acting_as(context: Context) -> Iterator[Context]:
    """Makes `context` the current one on this thread."""
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


class setting:
    """Changes the named modes for a block. A class, since a generator is slower to enter."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._entered: list[tuple[Modes, Modes]] = []

    def __enter__(self) -> None:
        context = current()
        before, fields = context.modes, list(context.modes)
        for name, value in self._changes.items():  # `_replace` takes three times as long
            fields[_POSITIONS[name]] = value
        context.modes = tuple.__new__(Modes, fields)
        self._entered.append((before, context.modes))

    def __exit__(self, *error: object) -> None:
        context, (before, inside) = current(), self._entered.pop()
        if context.modes is not inside:  # blocks in generators need not nest
            before = context.modes._replace(**{n: getattr(before, n) for n in self._changes})
        context.modes = before


@contextmanager
def resuming(modes: Modes, stream: Stream) -> Iterator[None]:
    """Runs a block with modes and a stream from another time, and leaves today's as they are."""
    context = current()
    before = context.modes, context.stream
    context.modes, context.stream = modes, stream
    try:
        yield
    finally:
        context.modes, context.stream = before


@contextmanager
def observing(**observers: Sequence[Callable[..., None]]) -> Iterator[None]:
    """Replaces the named lists of observers for a block. They watch the rank, whatever it runs."""
    context = current()
    before = {name: getattr(context, name) for name in observers}
    for name, value in observers.items():
        setattr(context, name, list(value))
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(context, name, value)
