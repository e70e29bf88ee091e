"""Stops a whole job at one rank's debugger."""

import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any

from autodist.comm.channel import Channel, ClosedChannel
from autodist.comm.guard import Pause
from autodist.comm.site import short_site, user_site
from autodist.core.context import current, resuming
from autodist.core.world import confirm

_ALONE = (
    "debug.breakpoint: this needs the other ranks, and only rank 0 runs what is typed here. Look "
    "at this rank's part with x.to_local(), or call x.numpy() in the program, before the "
    "breakpoint."
)


def breakpoint() -> None:
    """Opens `pdb` on rank 0, in the caller's frame. Every rank must call it.

    The others wait, with no timeout, whenever rank 0 is at a prompt. A collective typed there
    raises and sends nothing. `quit` ends the job; at the end of input the program goes on.
    """
    _meet()
    if current().rank != 0:
        _meet()  # rank 0 comes when it leaves its first prompt
        return
    debugger = _Debugger(short_site(user_site()))
    debugger.message(
        f"autodist: rank 0 of {current().size} is at the breakpoint at {debugger.site}"
    )
    debugger.set_trace(sys._getframe(1))


def _meet() -> None:
    confirm("debug.breakpoint()", tuple(range(current().size)))


@contextmanager
def _paused(channel: Channel | None) -> Iterator[None]:
    """A block that may take any time, and after which this rank is still in step with the rest."""
    context = current()
    _announce(channel, Pause(begins=True))
    # An exchange at the prompt would meet one of the program's.
    context.channel = channel and ClosedChannel(_ALONE)  # type: ignore[assignment]
    try:
        with resuming(context.modes, context.stream):
            yield
    finally:
        context.channel = channel
        _announce(channel, Pause(begins=False))


def _announce(channel: Channel | None, note: Pause) -> None:
    if channel is not None:
        for peer in range(1, channel.transport.size):
            channel.transport.post(peer, note)


class _Debugger(pdb.Pdb):
    def __init__(self, site: str) -> None:
        # Ctrl-C reaches every rank, so after `continue` it must go on ending the job.
        super().__init__(nosigint=True)
        self.site, self._channel = site, current().channel
        self._is_awaited = True

    def interaction(self, frame: FrameType | None, traceback: TracebackType | Any) -> None:
        with _paused(self._channel):
            super().interaction(frame, traceback)
        if self.quitting and self._channel is not None:
            self._channel.guard.fail(
                f"autodist: rank 0 quit the debugger opened at {self.site}; ending the job."
            )
        if self._is_awaited:  # the next line may be a collective, for which the others must run
            self._is_awaited = False
            _meet()

    def do_EOF(self, arg: str) -> bool | None:
        """Goes on with the program, since a batch job has no input."""
        self.message("\nautodist: the debugger has no more input; going on.")
        for filename in list(self.breaks):
            self.clear_all_file_breaks(filename)
        return self.do_continue("")
