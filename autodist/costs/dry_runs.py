"""Planning a large job on one process."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from autodist.backend.meta import Storage, planning
from autodist.comm.site import short_site
from autodist.core.context import Context, acting_as, current
from autodist.core.resolve import Step
from autodist.costs.clock import timed
from autodist.costs.comm_mode import CommDebugMode, table
from autodist.costs.diary import Diary, Entry, keeping
from autodist.costs.flops import flops_of
from autodist.costs.ledger import Ledger
from autodist.costs.machine import Machine

MAX_RANKS = 2**20
_LINES_SHOWN = 5


@contextmanager
def fake_world(size: int, rank: int = 0) -> Iterator[None]:
    """Inside, this process acts as one rank of a world of `size`, and nothing is sent.

    Shapes, layouts and collectives are those of the real job. A collective's result is zeros.

    >>> import autodist as ad
    >>> with ad.debug.fake_world(1024, rank=9):
    ...     mesh = ad.init_mesh(dp=-1, tp=8)
    ...     ad.ones((256, 80), mesh=mesh, placements=[ad.Shard(0), ad.Shard(1)]).local_slices
    (slice(2, 4, None), slice(10, 20, None))
    """
    try:
        size, rank = operator.index(size), operator.index(rank)
    except TypeError:
        raise TypeError(f"a fake world's size and rank are integers: {size!r}, {rank!r}.") from None
    if not 1 <= size <= MAX_RANKS:
        raise ValueError(f"a fake world's size is {size}; give 1 to {MAX_RANKS:,} ranks.")
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is outside a fake world of {size}; use 0 to {size - 1}.")
    with acting_as(Context(rank, size)):
        yield


@contextmanager
def planning_with(allocated: Callable[[Storage], None]) -> Iterator[None]:
    """In a fake world, makes every device the meta device, and reports each allocation."""
    current().quiet.run(planning.set, allocated)  # where kernels run; it ends with the world
    token = planning.set(allocated)
    try:
        yield
    finally:
        planning.reset(token)


@dataclass(frozen=True, repr=False)
class Report:
    """What one rank would need. Print it.

    Attributes:
        memory: The bytes of "parameters", "gradients", "optimizer" and "activations" at the peak.
        flops: Its floating-point operations in matrix products and attention.
        comm: Its collectives, as a `CommDebugMode` records them.
        bytes_by_axis: The payload that it sends along each mesh axis.
        memory_by_line: The bytes at the peak by the line of your code that made them, most first.
        time: With a machine, its seconds of "compute", of "communication" that no compute hides,
            and "idle", in which it waits for ranks that have other work.
    """

    size: int
    rank: int
    memory: dict[str, int]
    flops: int
    comm: CommDebugMode
    bytes_by_axis: dict[str, int]
    memory_by_line: dict[str, int] = field(default_factory=dict)
    time: dict[str, float] | None = None

    @property
    def seconds(self) -> float | None:
        """This rank's time for all of the run, its waits included; None without a machine."""
        return None if self.time is None else sum(self.time.values())

    @property
    def peak_bytes(self) -> int:
        """The most memory that its tensors take at one time."""
        return sum(self.memory.values())

    def __repr__(self) -> str:
        rows = [
            ("peak memory", *_size(self.peak_bytes)),
            *((f"  {role}", *_size(nbytes)) for role, nbytes in self.memory.items()),
            ("compute", *_scaled(self.flops, 1000, "FLOP kFLOP MFLOP GFLOP TFLOP PFLOP EFLOP")),
            ("sent", *_size(self.comm.get_comm_bytes())),
            *((f"  {axes}", *_size(nbytes)) for axes, nbytes in self.bytes_by_axis.items()),
        ]
        if self.time is not None:
            parts = {"time": sum(self.time.values())}
            parts |= {f"  {part}": seconds for part, seconds in self.time.items()}
            rows += [(part, *_duration(seconds, parts["time"])) for part, seconds in parts.items()]
        lines = [(*_size(nbytes), line) for line, nbytes in self.memory_by_line.items()]
        sections = [f"Dry run as rank {self.rank} of {self.size:,}", table(rows, right=[1])]
        if lines:
            sections.append(
                f"memory at the peak, by line\n{table(lines[:_LINES_SHOWN], right=[0])}"
            )
        if self.bytes_by_axis:
            sections.append(str(self.comm))
        return "\n\n".join(sections)


def dry_run(
    fn: Callable[[], object], size: int, rank: int = 0, *, machine: Machine | None = None
) -> Report:
    """Runs `fn()` as one rank of a fake world, with no memory, and reports what that rank needs.

    `fn` makes its mesh and model, and takes a step or two. Inside it every device is "meta", and
    reading a value gives 1, or False for a bool. With a `parallel.Machine` the report has times.

    >>> import autodist as ad
    >>> def step():
    ...     mesh = ad.init_mesh(dp=-1)
    ...     layer = ad.parallel.parallelize(ad.nn.Linear(8192, 8192, bias=False), mesh)
    ...     x = ad.randn((4096, 8192), mesh=mesh, placements=[ad.Shard(0)])
    ...     layer(x).sum().backward()
    >>> report = ad.debug.dry_run(step, 1024)
    >>> report.flops == 2 * (2 * 4 * 8192 * 8192), dict(report.comm.get_comm_counts())
    (True, {'all_reduce': 2})
    """
    if not callable(fn):
        raise TypeError(f"dry_run: fn is {fn!r}; give a function that takes no arguments.")
    if machine is None:
        return _run(fn, size, rank, None)
    if not isinstance(machine, Machine):
        raise TypeError(
            f"dry_run: machine is {machine!r}; give a parallel.Machine, such as "
            f'Machine.preset("h100-80gb", {size}) or Machine.measure().'
        )
    report, entries = recorded(fn, size, rank)
    return replace(report, time=timed(entries, rank, machine))


def recorded(fn: Callable[[], object], size: int, rank: int = 0) -> tuple[Report, list[Entry]]:
    """A dry run's report, and its diary, which `clock.timed` can time on many machines."""
    diary = Diary(rank, size)
    return _run(fn, size, rank, diary), diary.entries()


def _run(fn: Callable[[], object], size: int, rank: int, diary: Diary | None) -> Report:
    flops = 0

    def computed(step: Step, *_: object) -> None:
        nonlocal flops
        flops += flops_of(step)

    with fake_world(size, rank), CommDebugMode() as comm:
        ledger = Ledger(context := current())
        context.op_observers += [ledger.observe, computed]
        if diary is not None:
            context.op_observers.append(diary.ran)
            context.comm_observers.append(diary.sent)
        token = keeping.set(diary)
        try:
            with planning_with(ledger.allocated):
                fn()
        finally:
            keeping.reset(token)
    roles, sites = ledger.at_peak()
    lines = {short_site(site): nbytes for site, nbytes in sites.most_common() if nbytes}
    return Report(size, rank, roles, flops, comm, comm._bytes_by_axis(), lines)


def _duration(seconds: float, total: float) -> tuple[str, str]:
    """In the unit that suits `total`."""
    scale, unit = (1, "s") if total >= 1 else (1e3, "ms") if total >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.2f}", unit


def _size(nbytes: int) -> tuple[str, str]:
    return _scaled(nbytes, 1024, "B KiB MiB GiB TiB PiB")


def _scaled(count: int, base: int, units: str) -> tuple[str, str]:
    names = units.split()
    power = sum(count >= base**power for power in range(1, len(names)))
    return f"{count / base**power:.{2 if power else 0}f}", names[power]
