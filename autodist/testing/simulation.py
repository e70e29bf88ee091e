"""Runs a whole world inside one process."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from autodist.checkpoint.saving import finish_alone
from autodist.comm.channel import Channel
from autodist.comm.simulated import SimulatedWorld
from autodist.comm.site import is_internal
from autodist.comm.transport import Transport
from autodist.core.context import Context, acting_as

T = TypeVar("T")


def simulate(fn: Callable[[], T], ranks: int) -> list[T]:
    """Runs `fn()` as each rank of a new world in this process, and returns the results by rank.

    The ranks run the same code as under `mpiexec`, guard included, one at a time and in a fixed
    order. The first error on any rank is raised here; a guard report is a RuntimeError.

    >>> import autodist as ad
    >>> def main():
    ...     x = ad.arange(10, mesh=ad.init_mesh(x=3), placements=[ad.Shard(0)])
    ...     return x.local_shape, x.sum().item()
    >>> ad.testing.simulate(main, 3)
    [((4,), 45), ((3,), 45), ((3,), 45)]
    """
    if not hasattr(ranks, "__index__") or (ranks := int(ranks)) < 1:
        raise ValueError(f"simulate: ranks is {ranks!r}; give the world's size, 1 or more.")
    results: list[Any] = [None] * ranks

    def main(transport: Transport) -> None:
        channel, rank = Channel(transport), transport.rank
        with acting_as(Context(rank, ranks, channel if ranks > 1 else None)):
            try:
                results[rank] = fn()
            except SystemExit as stop:
                site = _raised_at(stop)
                channel.leave(
                    f"called sys.exit({'' if stop.code is None else repr(stop.code)})", site
                )
                finish_alone()
                if stop.code:
                    raise
            except Exception as error:
                error.add_note(f"autodist: raised on rank {rank} of {ranks}.")
                raise
            else:
                channel.leave("returned")
                finish_alone()

    SimulatedWorld(ranks).run(main)
    return results


def _raised_at(error: BaseException) -> str | None:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_internal(f.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
