"""The guard leaves correct programs alone, and long ones stay flat."""

import gc
import resource
import sys
import time

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard, nn
from autodist.comm import collectives
from autodist.core.context import current
from tests.support import jobs, layouts


def random_program(seed):
    """Ops, reshards and gradients on overlapping meshes, among things that only one rank does.

    NumPy follows along on dense arrays.
    """
    rng, rank, size = np.random.default_rng(seed), ad.get_rank(), ad.get_world_size()
    meshes = [ad.ProcessMesh(rng.permutation(size)[: rng.integers(1, size + 1)]) for _ in range(2)]
    meshes.append(ad.ProcessMesh(rng.permutation(size).reshape(2, -1), ["dp", "tp"]))

    def somewhere():
        mesh = meshes[rng.integers(3)]
        return mesh, layouts.random_placements(rng, mesh.ndim, 2)

    dense = rng.normal(size=(5, 5))
    x = leaf = layouts.place(rng, dense, *somewhere(), stop_gradient=False)
    for _ in range(8):
        choice, alone, other = rng.integers(8), rank == rng.integers(size), rng.normal(size=(5, 5))
        if choice < 2:
            x = ad.reshard(x, *somewhere())
        elif choice == 2:
            x, dense = ad.tanh(x @ other), np.tanh(dense @ other)
        elif choice == 3:
            x, dense = x.T[::-1] - x.mean(0), dense.T[::-1] - dense.mean(0)
        elif choice == 4:
            noise = ad.rand((5, 5))
            x, dense = x * noise, dense * noise.numpy()
        elif choice == 5 and alone:
            time.sleep(0.002)
            with ad.fork_rng():
                repr(x), (x._local_value().sum() * rank + ad.randn(3)).numpy()
        elif choice == 6:
            group = meshes[2]["tp"]
            own = ad.shard_tensor(other + group.process_ids[0], group, [Shard(1)])
            assert own.mean().item() == pytest.approx(other.mean() + group.process_ids[0])
        elif choice == 7:
            assert ad.from_local(np.array([rank]), meshes[2], [Partial()] * 2).item() == sum(
                range(size)
            )
    x.sum().backward()
    for result, expected in ((x, dense), (leaf.grad, None)):
        value = ad.reshard(result, meshes[2], [Replicate()] * 2).numpy()
        assert expected is None or np.allclose(value, expected)


def random_programs():
    from autodist.comm import mpi

    mpi._PATIENCE_SECONDS = 0  # every wait asks its peers, which is when a false alarm could come
    for seed in range(200):
        collectives.SMALL_GROUP = 8 if seed % 2 else 1
        random_program(seed)


@pytest.mark.mpi
def test_200_random_programs_raise_no_false_alarm_on_real_ranks():
    jobs.run_function(random_programs, 4)


def test_random_programs_raise_no_false_alarm_in_simulate():
    ad.testing.simulate(lambda: [random_program(seed) for seed in range(200, 230)], 6)


@pytest.mark.mpi
def test_slow_ranks_and_the_users_own_mpi_calls_are_left_alone(tmp_path):
    source = """
        import multiprocessing, subprocess, sys, time
        import numpy as np
        from mpi4py import MPI
        import autodist as ad

        world, rank, mesh = MPI.COMM_WORLD, ad.get_rank(), ad.init_mesh(a=2, b=2)
        inbox = np.zeros(1, int)
        pending = world.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
        for slow, axis in ((3, "a"), (0, "b")):
            time.sleep(1.5 * (rank == slow))
            assert ad.ones(4, mesh=mesh[axis], placements=[ad.Shard(0)]).sum().item() == 4
            ad.barrier()
        world.Send(np.array([rank]), (rank + 1) % 4)
        pending.Wait()
        assert inbox[0] == (rank - 1) % 4 and world.allreduce(1) == 4
        if rank == 0:  # goes on alone after the others have ended, and starts processes of its own
            time.sleep(1)
            child = [sys.executable, "-c", "import autodist; print(autodist.get_world_size())"]
            assert subprocess.check_output(child) == b"1\\n"
            with multiprocessing.Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
        MPI.Finalize()
    """
    assert not jobs.run_source(tmp_path, 4, source).ok().err


def long_run():
    collectives.SMALL_GROUP = 1
    gc.disable()
    current().channel.transport._crowded = (
        True  # or it spins while other tests have its peer's core
    )
    model = ad.parallel.parallelize(nn.Linear(4, 3), ad.init_mesh(dp=-1))
    optimizer, rng, marks = ad.optim.AdamW(model.parameters()), np.random.default_rng(0), []
    for step in range(10_000):
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
        x = ad.shard_tensor(rng.normal(size=(5, 4)), ad.init_mesh(dp=-1), [Shard(0)], "float32")
        (nn.functional.dropout(model(x)).mean() * step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (999, 9999):
            # Collecting empties Python's free lists, and must find no cycle from the later steps.
            assert gc.collect() == 0 or step == 999
            channel, peak = current().channel, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            counts = len(current().cache), len(channel.transport._groups), len(channel._tasks)
            marks.append((counts, sys.getallocatedblocks(), peak))
    (counts, blocks, peak), (later_counts, later_blocks, later_peak) = marks
    assert later_counts == counts and counts[1:] == (1, 0)
    assert later_blocks - blocks < 200 and later_peak - peak < 1024, marks


@pytest.mark.mpi
def test_10_000_steps_leave_memory_caches_and_communicators_flat():
    jobs.run_function(long_run, 2, limit=240)


def huge_message():
    length, pattern = 2**31 + 4099, np.arange(251, dtype=np.uint8)
    first, second = ad.ProcessMesh([0]), ad.ProcessMesh([1])
    x = ad.zeros(length, "uint8", mesh=first)
    whole = length // 251 * 251
    if ad.get_rank() == 0:
        x._data[:whole].reshape(-1, 251)[:], x._data[whole:] = pattern, 7
    arrived = ad.reshard(x, second, [Replicate()])._data
    if ad.get_rank() == 1:
        assert arrived.size == length and (arrived[whole:] == 7).all()
        for rows in np.array_split(arrived[:whole].reshape(-1, 251), 512):
            assert (rows == pattern).all()


@pytest.mark.mpi
def test_a_message_above_two_gibibytes_arrives_whole():
    jobs.run_function(huge_message, 2)


def test_messages_do_not_grow_linearly_with_the_ranks_for_the_header():
    def main():
        ad.barrier()
        return sum(current().channel.guard.begun.values())

    assert 6 <= max(ad.testing.simulate(main, 64)) <= 2 * 6


@pytest.mark.mpi
def test_a_missing_mpi_library_is_named_with_its_fix(tmp_path):
    job = jobs.run_source(tmp_path, 2, "import autodist", env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert job.status != 0
    assert "cannot load an MPI library" in job.err and "pip install mpich" in job.err
