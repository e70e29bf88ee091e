"""Joins the job that a launcher started, and makes any way out of the program end it cleanly."""

import atexit
import faulthandler
import importlib
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from autodist.comm.channel import Channel
from autodist.comm.guard import seconds_in, timeout_seconds
from autodist.comm.site import user_site
from autodist.comm.vetoes import trade_vetoes

_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",  # not SLURM_NTASKS, which is the job's, and is set outside srun too
)
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_OWNER = "AUTODIST_RANK_OWNER"
_GRACE_SECONDS = 4.0
"""How long the others have to end by themselves, once a rank has exited with an error."""
_START_SECONDS = 120.0
"""The least time that the ranks get to start, however short AUTODIST_TIMEOUT is."""


def join_job() -> Channel | None:
    """The channel to the other ranks, or None for a world of one, which needs no MPI library."""
    launch = {n: os.environ[n] for n in _SIZE_VARIABLES + _RANK_VARIABLES if n in os.environ}
    promised = next((int(launch[name]) for name in _SIZE_VARIABLES if name in launch), None)
    # A process that a rank starts inherits the launcher's variables, but is no rank itself.
    if os.environ.get(_OWNER) == str(launch):
        return None
    _refuse_torchrun(promised)
    if not launch or promised == 1:
        return None
    try:
        mpi, transport = _wait_for_every_rank_to_import_autodist()
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"autodist was started by an MPI launcher but cannot load an MPI library: {error}\n"
            "On a cluster, load its MPI module. Elsewhere, run `pip install mpich` and use the "
            "mpiexec that it installs."
        ) from None
    os.environ[_OWNER] = str(launch)
    if promised is not None and transport.size == 1:
        raise RuntimeError(
            f"the launcher started {promised} ranks, but MPI sees this one alone: mpi4py loaded "
            f"{mpi.MPI.get_vendor()[0]}, and the launcher belongs to another MPI. Use the mpiexec "
            "of that library, or with srun pick the matching --mpi= option."
        )
    channel = Channel(transport)
    leave = _Exits(channel, transport.close).leave
    trade_vetoes(channel.guard)
    atexit.register(leave)
    mpi.before_finalize(leave)
    return channel


def _refuse_torchrun(promised: int | None) -> None:
    """Each of its processes would be a world of one, and do all the work."""
    size = os.environ.get("WORLD_SIZE", "1")
    if "TORCHELASTIC_RUN_ID" in os.environ and size not in ("1", str(promised)):
        command = shlex.join(["mpiexec", "-n", size, "python", *sys.argv])
        raise RuntimeError(
            f"torchrun started {size} processes, but autodist's ranks talk through MPI, and each "
            f"would be a world of its own. Start it with:\n    {command}"
        )


def _wait_for_every_rank_to_import_autodist() -> tuple[Any, Any]:
    """MPI waits for ever for a rank that has died before its import, and holds the GIL meanwhile.

    Only a timer can end that wait. faulthandler's prints the stack, hence this function's name.
    """
    seconds = seconds_in("AUTODIST_START_TIMEOUT", max(timeout_seconds(), _START_SECONDS))
    seconds = min(seconds, 2.0**30)
    # MPICH's launcher waits for a cut-off host after a rank's exit, but not if a signal killed it.
    alarm_kills = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    is_alarm_free = alarm_kills and not signal.getitimer(signal.ITIMER_REAL)[0]
    if is_alarm_free:
        signal.setitimer(signal.ITIMER_REAL, seconds + 0.5)
    faulthandler.dump_traceback_later(seconds, file=2, exit=not is_alarm_free)
    try:
        mpi = importlib.import_module("autodist.comm.mpi")
        return mpi, mpi.MpiTransport()
    finally:
        faulthandler.cancel_dump_traceback_later()
        if is_alarm_free:
            signal.setitimer(signal.ITIMER_REAL, 0)


class _Witness:
    """Rides on a SystemExit, and reports it if nothing has caught it.

    Python has no hook for that, but only an uncaught one is dropped with no frame on the stack.
    """

    def __init__(self, uncaught: Callable[[], None]) -> None:
        self._uncaught = uncaught

    def __del__(self, stack: Any = sys._getframe) -> None:
        if stack().f_back is None:
            self._uncaught()


class _Exits:
    """Watches the ways in which a rank's program ends."""

    def __init__(self, channel: Channel, close: Any) -> None:
        self._channel, self._close = channel, close
        self._process: int | None = os.getpid()
        self._how: tuple[str, str] | tuple[()] = ()
        self._has_failed = False
        self._exit, self._excepthook = sys.exit, sys.excepthook
        sys.exit, sys.excepthook = self.exit, self.uncaught

    def exit(self, status: Any = None, /) -> NoReturn:
        """`sys.exit`, noting the line: by the time `leave` runs, the stack is gone."""
        try:
            self._exit(status)
        except SystemExit as stop:
            if self._process == os.getpid():
                vars(stop)["_witness"] = _Witness(partial(self._exited, status, user_site()))
            raise

    def _exited(self, status: Any, site: str) -> None:
        self._how = f"called sys.exit({'' if status is None else repr(status)})", site
        self._has_failed = status not in (None, 0)

    def uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if self._process != os.getpid():
            self._excepthook(kind, error, trace)
            return
        rank, details = self._channel.rank, "".join(traceback.format_exception(error)).rstrip()
        what = "was interrupted" if kind is KeyboardInterrupt else f"raised {kind.__name__}"
        self._channel.guard.fail(f"autodist: rank {rank} {what}; ending the job.\n{details}")

    def leave(self) -> None:
        if self._process != os.getpid():
            return
        sys.stdout.flush()
        # The others may be blocked outside autodist, where no probe comes from.
        if self._has_failed:
            self._channel.guard.quits_at = time.monotonic() + _GRACE_SECONDS
        try:
            self._channel.leave(*self._how)
        except KeyboardInterrupt as error:
            self.uncaught(KeyboardInterrupt, error, None)
        self._process = None
        trade_vetoes(None)
        self._close()
