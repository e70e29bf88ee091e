"""Counts this rank's collectives."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from autodist.comm.site import short_site, user_site
from autodist.core.context import current
from autodist.core.move import CommEvent


class CommDebugMode:
    """A context that records the collectives that this rank takes part in.

    Moves on the meta device count. Meta-only saves, guard headers and axes of size 1 do not.
    Printed, it is a table by op and source line.

    >>> import autodist as ad
    >>> def main():
    ...     x = ad.ones((4, 3), mesh=ad.init_mesh(x=2), placements=[ad.Shard(0)])
    ...     with ad.debug.CommDebugMode() as comm:
    ...         x.numpy()
    ...     return dict(comm.get_comm_counts()), comm.get_comm_bytes()
    >>> ad.testing.simulate(main, 2)[0]
    ({'all_gather': 1}, 24)
    """

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str, str]] = Counter()
        self._bytes: Counter[tuple[str, str, str, str]] = Counter()

    def __enter__(self) -> Self:
        self._counts.clear()
        self._bytes.clear()
        current().comm_observers.append(self._record)
        return self

    def __exit__(self, *error: object) -> None:
        current().comm_observers.remove(self._record)

    def get_comm_counts(self) -> dict[str, int]:
        """How often each of "all_reduce", "all_gather", "reduce_scatter", "all_to_all" and
        "exchange" ran. One that did not run is not listed, and reads as 0."""
        counts: Counter[str] = Counter()
        for (name, *_), count in self._counts.items():
            counts[name] += count
        return counts

    def get_total_counts(self) -> int:
        """How many collectives ran."""
        return self._counts.total()

    def get_comm_bytes(self) -> int:
        """The payload that this rank sent."""
        return self._bytes.total()

    def __str__(self) -> str:
        rows = [
            (name, axes, op, str(count), f"{self._bytes[name, axes, op, site]:,}", short_site(site))
            for (name, axes, op, site), count in self._counts.items()
        ]
        head = ("collective", "mesh axes", "op", "count", "bytes sent", "line")
        total = ("total", "", "", str(self.get_total_counts()), f"{self.get_comm_bytes():,}", "")
        return table([head, *rows, total], right=(3, 4))

    def _bytes_by_axis(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (_, axes, *_), nbytes in self._bytes.items():
            totals[axes] += nbytes
        return dict(totals)

    def _record(self, event: CommEvent) -> None:
        key = (event.name, ",".join(event.axes) or "between meshes", event.op, user_site())
        self._counts[key] += 1
        self._bytes[key] += event.nbytes


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligned columns; those in `right` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )
