"""Has all ranks keep the same calls from cuDNN. `backend/cuda/vetoes.py` has the rule."""

import threading
from typing import Any

from autodist.backend.cuda import vetoes
from autodist.comm.guard import Guard


def agree_on_cudnn(world: Any) -> None:
    """Called once by every rank as the job starts, with an mpi4py communicator of all ranks."""
    mine = {vetoes.offer(): world.Get_rank()}
    vetoes.job.offers = world.allreduce(mine, op=lambda left, right: right | left)


def trade_vetoes(guard: Guard | None) -> None:
    """Has each use of cuDNN post and read vetoes among the guard's notes, or with None no longer.

    Only this thread does so, since another may run an op while this one is inside MPI.
    """
    thread = threading.get_ident()

    def trade() -> None:
        if guard is None or threading.get_ident() != thread:
            return
        transport = guard.transport
        while vetoes.job.unsent:
            veto = vetoes.Veto(vetoes.job.unsent.pop())
            for peer in set(range(transport.size)) - {transport.rank}:
                transport.post(peer, veto)
        guard.read_notes()

    vetoes.job.trade = trade
