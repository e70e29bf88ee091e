"""Where CuPy or a launcher would by itself differ from what the CPU does."""

import numpy as np
import pytest

import autodist as ad
from tests.support.jobs import mpiexec


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("name", ["cholesky", "inv", "solve"])
def test_a_factorisation_that_fails_raises_as_on_the_cpu(cuda, name, batch):
    def message(device):
        x = ad.zeros((*batch, 2, 2), device=device)
        with pytest.raises(np.linalg.LinAlgError) as raised:
            getattr(ad.linalg, name)(*[x] * (1 + (name == "solve")))
        return str(raised.value)

    assert message("cuda") == message("cpu")


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("second", "setting", "direct"), [("0", "", True), ("1", "", False), ("1", "1", True)]
)
def test_ranks_that_cannot_open_each_others_cards_stage_and_say_why(
    tmp_path, second, setting, direct
):
    for card in "01":
        (tmp_path / f"nvidia{card}").touch()
    program = f"""if True:
        import ctypes, glob
        from mpi4py import MPI

        card = ["0", "{second}"][MPI.COMM_WORLD.rank]
        find, load = glob.glob, ctypes.CDLL
        glob.glob = lambda x: ["{tmp_path}/nvidia" + card] if "/dev/nvidia" in x else find(x)
        load.MPIX_Query_cuda_support = lambda self: 1
        from autodist.backend.base import Backend

        assert Backend.cuda_aware_mpi is {direct}
    """
    job = mpiexec(2, "-c", program, env={"AUTODIST_CUDA_AWARE": setting}).ok()
    assert job.err.count("--gpus-per-node=N --gpu-bind=none") == (not direct)


def test_this_folder_does_not_hide_nvidias_package_of_its_name():
    """CuPy imports `cuda.pathfinder`."""
    assert __name__ == "tests.cuda.test_mismatches"
