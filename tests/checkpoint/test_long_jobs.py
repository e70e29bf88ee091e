"""Background saves, series, and folders that two jobs use at once."""

import contextlib
import errno
import json
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import autodist as ad
from autodist import checkpoint
from autodist.checkpoint import saving
from autodist.testing import simulate
from tests.checkpoint.test_faults import save_step, state_at, step_in
from tests.support import jobs


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writing of shards until it is set."""
    event, write = threading.Event(), saving.write_file
    monkeypatch.setattr(saving, "write_file", lambda *given: event.wait(30) and write(*given))
    return event


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_background_save_has_the_values_at_its_call(ranks, tmp_path, gate):
    def main():
        layer = ad.parallel.parallelize(ad.nn.Linear(4, 5), ad.init_mesh(dp=-1))
        optimizer = ad.optim.AdamW(ad.parallel.fully_shard(layer, "dp").parameters())
        state = {**state_at(1), "layer": layer, "optimizer": optimizer, "array": np.ones(2)}
        for saves in (True, False):
            layer(ad.ones((2, 4))).sum().backward()
            optimizer.step()
            if saves:
                weight, handle = layer.weight.numpy(), checkpoint.save(tmp_path, state, wait=False)
        state["rows"][1], state["array"][:], state["step"] = 7, 7, 7
        ad.barrier()
        gate.set()
        assert handle.wait() is None and handle.wait() is None
        return weight

    weight, saved = simulate(main, ranks)[0], checkpoint.read(tmp_path)
    assert step_in(saved) == 1 and saved["array"].tolist() == [1, 1]
    np.testing.assert_array_equal(saved["layer"]["weight"], weight)
    np.testing.assert_allclose(saved["optimizer"]["state"][0]["exp_avg"], 0.2, 1e-6)
    assert len(os.listdir(tmp_path)) == ranks + 1


def test_it_is_published_unasked_and_finished_by_the_next_save_a_load_or_the_end(tmp_path):
    def main():
        checkpoint.save(tmp_path, state_at(1), wait=False)
        ad.barrier()
        until((tmp_path / "index.json").exists)
        for step in (2, 3):
            checkpoint.save(tmp_path, state_at(step), wait=False)
        assert step_in(checkpoint.load(tmp_path, state_at(0))) == 3
        checkpoint.save(tmp_path, state_at(4), wait=False)

    simulate(main, 3)
    assert step_in(checkpoint.read(tmp_path)) == 4


@pytest.mark.parametrize("status", [0, 3])
def test_a_simulated_world_that_exits_first_finishes_its_save(status, tmp_path, gate):
    def main():
        checkpoint.save(tmp_path, state_at(1), wait=False)
        ad.barrier()
        threading.Timer(0.1, gate.set).start()
        sys.exit(status)

    with pytest.raises(SystemExit) if status else contextlib.nullcontext():
        simulate(main, 2)
    assert step_in(checkpoint.read(tmp_path)) == 1


def test_a_background_error_is_raised_on_every_rank_and_the_old_save_stays(tmp_path, monkeypatch):
    def write(path, *rest, write=saving.write_file):
        if "00001" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *rest)

    def main():
        handle = checkpoint.save(tmp_path, state_at(2), wait=False)
        for _ in range(2):
            with pytest.raises(OSError, match="on rank 1: No space left"):
                handle.wait()

    save_step(tmp_path, 1)
    before = sorted(os.listdir(tmp_path))
    monkeypatch.setattr(saving, "write_file", write)
    simulate(main, 2)
    assert step_in(checkpoint.read(tmp_path)) == 1 and sorted(os.listdir(tmp_path)) == before


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("room", [-1, 1000])
def test_at_exit_an_unfinished_save_is_finished_or_fails_the_job(ranks, room, tmp_path):
    source = f"""
        import resource, autodist as ad
        x = ad.ones(10**6, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)])
        if ad.get_rank() == {ranks - 1}:
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, -1))
        ad.checkpoint.save("run", {{"x": x}}, wait=False)
    """
    job = jobs.run_source(tmp_path, ranks, source, limit=60)
    if room < 0:
        assert job.ok() and checkpoint.read(tmp_path / "run")["x"].sum() == 10**6
    else:
        assert job.status != 0 and "File too large" in job.err


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("ending", "report"),
    [
        ("1 / 0", "rank 0 raised ZeroDivisionError"),
        ("1 / 0 if rank else handle.wait()", "rank 1 raised ZeroDivisionError"),
        ("sys.exit() if rank else ad.barrier()", "rank 1 ended while rank 0 waits"),
        ("sys.exit(3)", None),
    ],
)
def test_a_job_that_fails_first_finishes_the_save_that_is_under_way(ending, report, tmp_path):
    source = f"""
        import sys, time, autodist as ad
        rank, write = ad.get_rank(), ad.checkpoint.saving.write_file
        ad.comm.launch._GRACE_SECONDS = 2
        ad.checkpoint.saving.write_file = lambda *given: time.sleep(3 - 3 * rank) or write(*given)
        x = ad.ones(6, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)])
        handle = ad.checkpoint.save("run", {{"x": x}}, wait=False)
        {ending}
    """
    job = jobs.run_source(tmp_path, 2, source, limit=60)
    assert job.status != 0 and checkpoint.read(tmp_path / "run")["x"].sum() == 6
    assert report in job.err if report else "autodist:" not in job.err


@pytest.mark.mpi
def test_a_job_that_fails_does_not_wait_for_a_save_that_has_failed(tmp_path):
    source = """
        import autodist as ad
        if ad.get_rank():
            ad.checkpoint.saving.write_file = None
        x = ad.ones(6, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)])
        ad.checkpoint.save("run", {"x": x}, wait=False)
        1 / 0
    """
    assert "raised ZeroDivisionError" in jobs.run_source(tmp_path, 2, source, limit=40).err


def saves_in_a_loop(folder, first, count):
    for step in range(first, first + count):
        checkpoint.save(folder, state_at(step, 300), wait=step % 2 == 0)


def loads_until(folder, done):
    world, seen = ad.init_mesh(x=-1), set()
    while not ad.from_local(np.array([os.path.exists(done)]), world, [ad.Shard(0)]).any():
        seen |= {step_in(checkpoint.load(folder, state_at(-1, 300)))}
        seen |= {step_in(checkpoint.read(folder))}
    assert len(seen) > 2


@pytest.mark.mpi
def test_two_writers_and_a_reader_always_find_one_whole_save(tmp_path):
    def started(function, *arguments):
        calls = [(function.__module__, function.__name__, arguments)]
        return jobs.start(2, "-m", "tests.support.rank", repr(calls))

    folder, done = str(tmp_path / "run"), tmp_path / "done"
    simulate(lambda: saves_in_a_loop(folder, 0, 1), 2)
    reader = started(loads_until, folder, str(done))
    try:
        for writer in [started(saves_in_a_loop, folder, first, 60) for first in (100, 200)]:
            jobs.finish(writer).ok()
    finally:
        done.touch()
        jobs.finish(reader).ok()
    assert step_in(checkpoint.read(folder)) in (159, 259) and len(os.listdir(folder)) == 3


def test_a_save_between_any_two_reads_leaves_a_load_whole(tmp_path, monkeypatch):
    def pread(*given, real=os.preadv):
        if next(calls, False):
            other = threading.Thread(target=save_step, args=(tmp_path, 2, 1))
            other.start()
            other.join()
        return real(*given)

    for number in range(6):
        save_step(tmp_path, 1, 3)
        with monkeypatch.context() as patch:
            calls = iter([False] * number + [True])
            patch.setattr(os, "preadv", pread)
            assert step_in(checkpoint.load(tmp_path, state_at(0))) == 1


HOLDER = """
import os, signal, sys, autodist as ad
ad.checkpoint.saving.write_file = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
ad.checkpoint.save(sys.argv[1], {"x": ad.ones(2)})
"""


def test_a_frozen_writer_is_waited_for_and_a_killed_one_blocks_nobody(tmp_path, monkeypatch):
    save_step(tmp_path, 1)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path]) as holder:
        try:
            os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
            with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="another job"):
                patch.setenv("AUTODIST_TIMEOUT", "0.4")
                save_step(tmp_path, 2, 1)
            assert step_in(checkpoint.read(tmp_path)) == 1
        finally:
            holder.send_signal(signal.SIGKILL)
    save_step(tmp_path, 3)
    assert (step_in(checkpoint.read(tmp_path)), len(os.listdir(tmp_path))) == (3, 3)


@pytest.mark.parametrize("wait", [True, False])
def test_a_folder_that_the_ranks_do_not_share_is_named_as_that(wait, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.folders, "_CACHE_SECONDS", 0.1)
    save_step(tmp_path / "0", 1)

    def main():
        own = tmp_path / str(ad.get_rank())
        with pytest.raises(OSError, match=r"rank 1 does not see.*they share"):
            checkpoint.save(own, state_at(2), wait=wait)
        with pytest.raises(ValueError, match="they share"):
            checkpoint.load(own, state_at(0))

    simulate(main, 2)
    assert step_in(checkpoint.read(tmp_path / "0")) == 1


@pytest.mark.parametrize("with_shards", [True, False])
def test_a_huge_index_is_refused_unread(with_shards, tmp_path):
    save_step(tmp_path, 1) if with_shards else (tmp_path / "index.json").touch()
    os.truncate(tmp_path / "index.json", 8 * 2**30)
    with pytest.raises(ValueError, match="limit for an index is 1 GiB"):
        checkpoint.load(tmp_path, state_at(0))


def test_a_file_system_that_cannot_sync_a_folder_still_saves(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    save_step(tmp_path / "run", 1)
    assert step_in(checkpoint.read(tmp_path / "run")) == 1


def test_more_shards_than_the_process_may_open_at_first_are_read(tmp_path):
    simulate(
        lambda: checkpoint.save(
            tmp_path, {"x": ad.arange(12, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)])}
        ),
        12,
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest = os.dup(0)
    os.close(lowest)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + 3, limits[1]))
    try:
        assert checkpoint.read(tmp_path)["x"].tolist() == list(range(12))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def damage(folder):
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")


@pytest.mark.parametrize("wait", [True, False])
def test_a_series_keeps_the_newest_steps_and_files_that_are_not_its_own(wait, tmp_path):
    series = checkpoint.Series(tmp_path / "run", keep=2)

    def main():
        assert series.load(state_at(0)) is None and series.steps() == []
        for step in (0, 9, 10, 10, 200):
            series.save(step, state_at(step), wait=wait)
            if step == 9:
                (tmp_path / "run/step-00000009/notes").touch()
        state = state_at(0)
        return series.load(state), step_in(state)

    assert simulate(main, 3) == [(200, 200)] * 3 and series.steps() == [10, 200]
    assert os.listdir(tmp_path / "run/step-00000009") == ["notes"]
    assert len(os.listdir(tmp_path / "run")) == 3
    assert step_in(checkpoint.read(tmp_path / "run/step-00000010")) == 10


def test_a_series_passes_over_damage_but_never_starts_afresh_or_hides_a_mismatch(tmp_path):
    series, state = checkpoint.Series(tmp_path), state_at(0)
    simulate(lambda: [series.save(step, state_at(step)) for step in (1, 2, 3)], 2)
    (tmp_path / "step-00000004").mkdir()
    with pytest.raises(ValueError, match="does not match"):
        series.load(state_at(0, size=7))
    damage(tmp_path / "step-00000003")
    (tmp_path / "step-00000002/index.json").write_text(json.dumps({}))
    with pytest.warns(UserWarning, match="step [23] is damaged, so step 1 was loaded") as caught:
        assert series.load(state) == step_in(state) == 1
    assert len(caught) == 2
    damage(tmp_path / "step-00000001")
    with pytest.raises(ValueError, match=r"every checkpoint in .* is damaged"):
        series.load(state)


def test_a_damaged_step_does_not_push_out_a_whole_one(tmp_path):
    series = checkpoint.Series(tmp_path, keep=2)
    for step in (1, 2):
        series.save(step, state_at(step))
    damage(tmp_path / "step-00000002")
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        series.load(state_at(0))
    for step, kept in [(3, [1, 2, 3]), (4, [3, 4])]:
        series.save(step, state_at(step))
        assert series.steps() == kept


def test_a_step_of_which_only_an_empty_index_is_left_is_damage_and_no_fresh_start(tmp_path):
    (tmp_path / "step-00000005").mkdir()
    (tmp_path / "step-00000005/index.json").touch()
    with pytest.raises(ValueError, match="is damaged"):
        checkpoint.Series(tmp_path).load(state_at(0))


def test_a_series_that_is_pruned_as_it_is_listed_is_not_taken_for_empty(tmp_path, monkeypatch):
    def listdir(path, real=os.listdir):
        names = real(path)
        monkeypatch.undo()
        series.save(2, state_at(2))
        return names

    series = checkpoint.Series(tmp_path, keep=1)
    series.save(1, state_at(1))
    monkeypatch.setattr(os, "listdir", listdir)
    assert series.load(state_at(0)) == 2


def test_a_series_refuses_bad_numbers(tmp_path):
    with pytest.raises(ValueError, match="keep is 0"):
        checkpoint.Series(tmp_path, keep=0)
    for step, message in [(lambda: -1, "step is -1"), (ad.get_rank, r"steps \[0, 1\]")]:
        with pytest.raises(ValueError, match=message):
            simulate(lambda step=step: checkpoint.Series(tmp_path).save(step(), {}), 2)
