"""Everything that differs between ranks lives here, so that a world can be simulated on threads."""

import contextvars
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodist.comm.channel import Channel
from autodist.comm.launch import join_job
from autodist.core.twins import shared
from autodist.layout.mesh import Mesh

_CACHE_ENTRIES = 8192


@shared
class Context:
    """One rank of one world. With no channel, nothing is ever sent."""

    __slots__ = (
        *("__weakref__", "assembled", "autocast", "cache", "channel", "checks_values"),
        *("comm_observers", "compares_replicas", "draws", "grad_enabled", "gradient_observers"),
        *("in_backward", "inboxes", "interceptor", "op_began", "op_observers", "quiet", "rank"),
        *("rows", "rows_before", "seed", "size", "sync_gradients", "tape_order", "tracer"),
    )

    def __init__(self, rank: int = 0, size: int = 1, channel: Channel | None = None) -> None:
        self.rank = rank
        self.size = size
        self.channel = channel
        self.checks_values = channel is not None and channel.guard.checks_values
        self.compares_replicas = True
        """Off inside `gradcheck`, which gives a wrong gradient a better report than the guard."""
        self.grad_enabled = True
        self.sync_gradients = True
        self.tape_order = itertools.count()
        self.seed = 0
        self.draws = 0
        """How many random ops have run since the seed was set."""
        self.rows_before = 0
        """Rows of the whole batch that precede the microbatch now running, for random ops."""
        self.rows = 0
        """The rows of that microbatch; 0 outside a pipeline."""
        self.autocast: Any = None
        """The dtype in which matrix products run, inside `autocast`."""
        self.assembled: dict[Mesh | None, int] = {}
        """How many tensors `from_local` has made on each mesh, to tell them apart."""
        self.inboxes: list[Any] = []
        """On the meta device, what the newest collective in flight would receive into."""
        self.cache: dict[Any, Any] = {}
        """Resolved ops and moves. What is cached never changes what is sent."""
        self.interceptor: Callable[..., Any] | None = None
        """If set, dispatch calls `interceptor(op, operands, attrs)` in place of running an op."""
        self.tracer: Any = None
        """While a function is captured, what must hear of tensors touched outside dispatch."""
        self.op_observers: list[Callable[..., None]] = []
        """Each is called as `observer(step, operands, outputs)` after every op."""
        self.op_began = 0.0
        """When the op that is being observed began."""
        self.in_backward = False
        self.gradient_observers: list[Callable[..., None]] = []
        """Each is called as `observer(node, gradients)` after every node's VJPs."""
        self.comm_observers: list[Callable[..., None]] = []
        # Kernels run in a copy of this, where NumPy does not warn: a warning, or the error that
        # a filter makes of it, would depend on which rank holds the infinity.
        self.quiet = contextvars.Context()
        self.quiet.run(np.seterr, all="ignore")

    def remember(self, key: Any, value: Any) -> Any:
        """Caches `value`, dropping the older half of the cache when it is full."""
        if len(self.cache) >= _CACHE_ENTRIES:
            self.cache = dict(itertools.islice(self.cache.items(), _CACHE_ENTRIES // 2, None))
        self.cache[key] = value
        return value


def _process_context() -> Context:
    channel = join_job()
    return Context() if channel is None else Context(channel.rank, channel.transport.size, channel)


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


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Sets fields of the current context, and restores them on exit."""
    context = current()
    before = {name: getattr(context, name) for name in values}
    for name, value in values.items():
        setattr(context, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(context, name, value)
