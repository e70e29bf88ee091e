"""The transport between real processes. Importing this module starts MPI."""

import atexit
import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NoReturn

import mpi4py

from autodist.backend import host
from autodist.comm.device_buffers import agree_on_device_buffers, stage_if_cards_are_hidden
from autodist.comm.heartbeat import Heartbeat
from autodist.comm.machines import agree_on_threads, warn_if_unlike
from autodist.comm.transport import Buffer, GroupCollectives, Request, Transport, before_abort
from autodist.comm.vetoes import agree_on_cudnn
from autodist.layout.dtypes import DType

# One thread at a time calls MPI. mpi4py would ask for "multiple", for which libraries take locks
# or give up their fastest transports. The user's own choice wins, as does an earlier import.
vars(mpi4py.rc).setdefault("thread_level", "serialized")
# mpi4py would finalise in a forked worker too, in its rank's name, which breaks the job.
_FINALIZES = "mpi4py.MPI" not in sys.modules and mpi4py.rc.finalize is None
if _FINALIZES:
    mpi4py.rc.finalize = False
from mpi4py import MPI  # noqa: E402

_YIELD_SECONDS = 0.05
_PATIENCE_SECONDS = 0.5
_REPORT_SECONDS = 2.0
_MAX_COMMUNICATORS = 256
_DATATYPES = {
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
    "complex64": MPI.C_FLOAT_COMPLEX,
    "complex128": MPI.C_DOUBLE_COMPLEX,
}


class MpiCollectives(GroupCollectives):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def sum(self, source: Buffer, target: Buffer, dtype: DType) -> Request:
        datatype = _DATATYPES[dtype.name]
        return self.comm.Iallreduce([source, datatype], [target, datatype])

    def sum_scatter(
        self, source: Buffer, target: Buffer, counts: Sequence[int], dtype: DType
    ) -> Request:
        datatype = _DATATYPES[dtype.name]
        return self.comm.Ireduce_scatter([source, datatype], [target, datatype], counts)

    def gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> Request:
        return self.comm.Iallgatherv([source, MPI.BYTE], _segmented(target, counts))

    def transpose(
        self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]
    ) -> Request:
        return self.comm.Ialltoallv(_segmented(source, sent), _segmented(target, received))


def _segmented(buffer: Buffer, counts: Sequence[int]) -> Any:
    return [buffer, (counts, list(accumulate(counts[:-1], initial=0))), MPI.BYTE]


class MpiTransport(Transport):
    """Uses communicators of its own, so that a user's mpi4py calls never meet its messages."""

    def __init__(self) -> None:
        self._data = MPI.COMM_WORLD.Dup()
        self._control = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._data.Get_rank(), self._data.Get_size()
        node = self._data.Split_type(MPI.COMM_TYPE_SHARED)
        host.node.rank, neighbours = node.Get_rank(), node.Get_size()
        cores = len(set().union(*node.allgather(host.allowed_cores())))
        self._crowded = neighbours > cores
        self.hosts = self._control.allgather(socket.gethostname())
        agree_on_device_buffers(self._control)
        stage_if_cards_are_hidden(self._control, node)
        node.Free()
        agree_on_cudnn(self._control)
        agree_on_threads(self._control, cores, neighbours)
        self._heartbeat = Heartbeat(self._control, self.hosts)
        warn_if_unlike(self._control, self.hosts)
        self._groups: dict[tuple[int, ...], MpiCollectives | None] = {}
        self._posted: list[Request] = []

    def send(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self._data.Isend(buffer, peer, tag)

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self._data.Irecv(buffer, peer, tag)

    def done(self, requests: list[Request]) -> bool:
        return MPI.Request.Testall(requests)

    def idle(self, rounds: int, waited: float) -> bool:
        # A yield reaches only processes of the same session, and launchers give each rank its own.
        # So where there are more ranks than cores, a waiting rank sleeps.
        if waited < _YIELD_SECONDS and not self._crowded:
            os.sched_yield()
        elif waited < _YIELD_SECONDS or rounds % 32 == 0:
            time.sleep(min(waited / 100, 0.005))
        return waited > _PATIENCE_SECONDS

    def post(self, peer: int, note: object) -> None:
        self._posted = [request for request in self._posted if not request.Test()]
        self._posted.append(self._control.isend(note, peer))

    def notes(self) -> list[Any]:
        notes = []
        while (message := self._control.improbe()) is not None:
            notes.append(message.recv())
        return notes

    def leave(self) -> Request:
        return self._control.Ibarrier()

    def fail(self, report: str) -> NoReturn:
        """Several ranks often see one mistake. To print it once, they leave that to rank 0, and
        print it themselves, lowest rank first, only if rank 0 is too busy to end the job."""
        with suppress(Exception, KeyboardInterrupt):
            for finish in before_abort:
                finish()
        if self.rank != 0:
            self.post(0, report)
            deadline = time.monotonic() + _REPORT_SECONDS + min(self.rank, 8) / 4
            while time.monotonic() < deadline:
                MPI.Request.Testall(self._posted)
                time.sleep(0.01)
        _stop_capturing()
        sys.stdout.flush()
        os.write(2, f"\n{report}\n".encode(errors="replace"))
        time.sleep(0.2)  # the launcher drops what it has not yet forwarded
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)  # MPICH's abort only asks the launcher, and returns

    def collectives(self, group: tuple[int, ...]) -> GroupCollectives | None:
        if group not in self._groups:
            members = self._data.Get_group().Incl(group)
            comm = self._data.Create_group(members)
            members.Free()
            # Libraries run out of communicators, so past a limit on any member none is kept.
            if comm.allreduce(len(self._groups), MPI.MAX) < _MAX_COMMUNICATORS:
                self._groups[group] = MpiCollectives(comm)
            else:
                self._groups[group] = None
                comm.Free()
        return self._groups[group]

    def close(self) -> None:
        self._heartbeat.leave()
        for collectives in filter(None, self._groups.values()):
            collectives.comm.Free()
        self._groups.clear()


def before_finalize(action: Any) -> None:
    """Runs `action` if the user finalises MPI: the standard deletes this attribute first."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: action()), None)


@atexit.register
def _finalize(process: int = os.getpid()) -> None:
    if _FINALIZES and os.getpid() == process and not MPI.Is_finalized():
        MPI.Finalize()


def _stop_capturing() -> None:
    """pytest holds standard error in a file that an abort would lose."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "wrap_session" and "config" in frame.f_locals:
            capture = frame.f_locals["config"].pluginmanager.getplugin("capturemanager")
            if capture is not None:
                capture.stop_global_capturing()
        frame = frame.f_back
