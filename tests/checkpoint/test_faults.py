"""Kills, full disks, damaged files and diverged ranks lose nothing."""

import errno
import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

import autodist as ad
from autodist import Partial, Shard, checkpoint
from autodist.testing import simulate
from tests.support.jobs import call_on, run_function

FILE_OPERATIONS = {"open", "writelines", "flush", "fsync", "replace", "unlink", "mkdir"}


def state_at(step, size=6):
    mesh = ad.init_mesh(x=-1)
    return {
        "rows": ad.full((5, size), float(step), mesh=mesh, placements=[Shard(0)]),
        "sum": ad.full(3, float(step), mesh=mesh, placements=[Partial()]),
        "step": step,
    }


def step_in(state):
    """Every value is of one step."""
    assert np.all(np.asarray(state["rows"]) == state["step"])
    assert np.all(np.asarray(state["sum"]) == state["step"])
    return state["step"]


def save_until(folder, rank, number, stop):
    """Has `rank` call `stop` in place of its file operation `number`, if it has that many."""
    state, count = state_at(2), itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_OPERATIONS:
            on_file = function.__module__ in ("posix", "io", "_io")
            if (on_file or isinstance(function.__self__, io.IOBase)) and next(count) == number:
                stop()

    sys.setprofile(watch if ad.get_rank() == rank else None)
    try:
        checkpoint.save(folder, state)
    finally:
        sys.setprofile(None)
    return next(count) > number


def save_step(folder, step, ranks=2):
    simulate(lambda: checkpoint.save(folder, state_at(step)), ranks)


def copy_at_each_file_operation(parent):
    """Keeps what a kill would leave: the files as the system has them while a rank stands still
    before an operation, and the other has gone as far as it can."""
    for rank in (0, 1):
        for number in itertools.count():
            folder = f"{parent}/{rank}-{number:03}"

            def copy(folder=folder):
                time.sleep(0.03)
                shutil.copytree(folder, f"{folder}.left")

            checkpoint.save(folder, state_at(1))
            save_until(folder, rank, number, copy)
            ad.barrier()
            if not os.path.exists(f"{folder}.left"):
                break


def save_until_killed(folder, rank, number):
    save_until(folder, rank, number, lambda: os.kill(os.getpid(), signal.SIGKILL))


def step_left_in(folder):
    """The step that a broken save left, after which the next save must tidy up."""
    step = step_in(checkpoint.read(folder))
    save_step(folder, 3)
    assert (step_in(checkpoint.read(folder)), len(os.listdir(folder))) == (3, 3)
    return step


@pytest.mark.mpi
def test_killing_a_rank_at_each_file_operation_loses_nothing(tmp_path):
    run_function(copy_at_each_file_operation, 2, str(tmp_path))
    for rank, least in [(0, 15), (1, 4)]:
        found = [step_left_in(folder) for folder in sorted(tmp_path.glob(f"{rank}-*.left"))]
        assert len(found) >= least and found == sorted(found)
        assert (found[0], found[-1]) == ((1, 2) if rank == 0 else (1, 1))

        # A real kill, at the last moment at which the copies show the old step.
        folder = tmp_path / f"killed-{rank}"
        save_step(folder, 1)
        call = save_until_killed, str(folder), rank, found.count(1) - 1
        assert call_on(2, call).status != 0
        assert len(os.listdir(folder)) > 3 and step_left_in(folder) == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_at_each_file_operation_raises_everywhere_and_loses_nothing(rank, tmp_path):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    def main():
        try:
            return save_until(folder, rank, number, full)
        except OSError as error:
            return error.errno

    failures = 0
    for number in itertools.count():
        folder = tmp_path / str(number)
        save_step(folder, 1)
        before = sorted(os.listdir(folder))
        results = simulate(main, 2)
        step = step_in(checkpoint.read(folder))
        if errno.ENOSPC in results:
            failures += 1
            assert results == [errno.ENOSPC] * 2
            assert step == 2 or sorted(os.listdir(folder)) == before
        else:
            assert step == 2
            if not results[rank]:
                break
    assert failures >= 5


def overfill(folder):
    checkpoint.save(folder, state_at(1))
    checkpoint.export(f"{folder}/x.safetensors", {"x": np.ones(1)})
    before, large = sorted(os.listdir(folder)), state_at(2, 10**5)
    for rank, write in [
        (1, lambda: checkpoint.save(folder, large)),
        (
            0,
            lambda: checkpoint.export(
                f"{folder}/x.safetensors", {"x": large["rows"], "y": large["sum"]}
            ),
        ),
    ]:
        if ad.get_rank() == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        with pytest.raises(OSError, match=f"on rank {rank}: File too large"):
            write()
    assert step_in(checkpoint.load(folder, state_at(0))) == 1
    assert checkpoint.read(f"{folder}/x.safetensors") == {"x": 1}
    assert sorted(os.listdir(folder)) == before


@pytest.mark.mpi
def test_a_write_that_the_system_cuts_short_raises_on_every_rank(tmp_path):
    run_function(overfill, 3, str(tmp_path))


def assert_refused(path, message, kind=ValueError, change=lambda state: None):
    def main():
        state = state_at(0)
        change(state)
        ad.seed(3)
        with pytest.raises(kind, match=message):
            checkpoint.load(path, state)
        assert step_in(state) == 0
        assert ad.core.context.current().stream.seed == 3

    simulate(main, 3)


def test_a_change_to_any_byte_of_any_file_is_found(tmp_path):
    save_step(tmp_path, 1)
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(ValueError, match=r"autodist-|index\.json"):
                checkpoint.read(tmp_path)
        path.write_bytes(whole)
    assert step_in(checkpoint.read(tmp_path)) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: data[:-14] + b"\1" + data[-13:], "altered"),
    ],
)
@pytest.mark.parametrize("pattern", ["*00001.safetensors", "index.json"])
def test_a_damaged_file_raises_on_every_rank(pattern, damage, message, tmp_path):
    save_step(tmp_path, 1)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(tmp_path, f"{path.name} .*{message}")
    save_step(tmp_path, 2)
    assert (step_in(checkpoint.read(tmp_path)), len(os.listdir(tmp_path))) == (2, 3)


def test_a_lost_or_swapped_shard_is_damage_and_only_no_index_is_no_checkpoint(tmp_path):
    assert_refused(tmp_path / "a", "no checkpoint", FileNotFoundError)
    for name in "ab":
        save_step(tmp_path / name, 1)
    ours, other = (next((tmp_path / name).glob("*00001.safetensors")) for name in "ab")
    shutil.copy(other, ours)
    assert_refused(tmp_path / "a", "another save")
    ours.unlink()
    assert_refused(tmp_path / "a", "is missing")
    (tmp_path / "a" / "index.json").unlink()
    assert_refused(tmp_path / "a", "no checkpoint", FileNotFoundError)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index.update(version=2), "version 2, which is newer"),
        (lambda index: index["state"].update(step=9), "fails its checksum"),
        (lambda index: index["tensors"]["rows"]["parts"][0].update(file="../x"), "outside"),
        (lambda index: index["files"].update({"/x": {}}), "outside"),
    ],
)
def test_an_edited_index_is_refused(edit, message, tmp_path):
    save_step(tmp_path, 1)
    index = json.loads((tmp_path / "index.json").read_text())
    (tmp_path / "index.json").write_text(json.dumps(index, indent=2))
    assert step_in(checkpoint.read(tmp_path)) == 1
    edit(index)
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert_refused(tmp_path, message)


def test_bad_hugging_face_files_are_refused(tmp_path):
    safetensors.numpy.save_file({"rows": np.ones((5, 6))}, tmp_path / "a.safetensors")
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.parent.mkdir()
    shutil.copy(tmp_path / "a.safetensors", index.parent)
    (index.parent / "pointer.safetensors").write_text("version https://git-lfs")
    for places, message in [
        ({"rows": "../a.safetensors"}, "outside its folder"),
        ({"rows": str(tmp_path / "a.safetensors")}, "outside its folder"),
        ({"rows": "b.safetensors"}, "b.safetensors is missing"),
        ({"rows": "pointer.safetensors"}, "not a safetensors file"),
        ({"sum": "a.safetensors"}, "lacks sum"),
        ({"rows": "a.safetensors"}, r"state\['sum'\] is missing"),
    ]:
        index.write_text(json.dumps({"weight_map": places}))
        assert_refused(index.parent, message)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({}, {"x": 1}, r"state\['x'\] is missing"),
        ({"x": 1}, {}, r"extra key, state\['x'\]"),
        ({"x": {"a": 1}}, {"x": {"b": 1}}, r"extra key, state\['x'\]\['a'\]"),
        ({"x": np.ones(2)}, {"x": ad.ones(3)}, r"shape \(3,\), but .* shape \(2,\)"),
        ({"x": np.ones(2)}, {"x": ad.ones(2, "int64")}, "int64 .* but a float64"),
        ({"x": np.ones(2)}, {"x": None}, "is None, but a float64"),
        ({"x": [np.ones(2)]}, {"x": []}, "length 0, but a list of length 1"),
        ({"x": np.ones(2), "y": np.zeros(2)}, dict.fromkeys("xy", ad.ones(2)), "one tied tensor"),
    ],
)
def test_state_that_does_not_match_is_left_untouched(saved, given, message, tmp_path):
    simulate(lambda: checkpoint.save(tmp_path, state_at(1) | saved), 2)
    assert_refused(tmp_path, message, change=lambda state: state.update(given))


def test_an_object_that_refuses_its_state_leaves_the_others_untouched(tmp_path):
    def build(value, length):
        weight = ad.nn.Parameter(ad.full(3, value, mesh=ad.init_mesh(x=-1), placements=[Shard(0)]))
        fresh, used = (ad.optim.SGD([weight], lr=value, momentum=0.5) for _ in range(2))
        weight.grad = [value, 0, 0]
        used.step()
        loader = ad.data.DataLoader(range(length), 2)
        return {"w": weight, "fresh": fresh, "data": loader, "used": used}

    saved = build(1.0, 5)
    saved["fresh"].step()
    checkpoint.save(tmp_path, saved)

    def main():
        state = build(2.0, 5 + ad.get_rank())
        with pytest.raises(ValueError, match=r"on rank 1: .*saved length is 5"):
            checkpoint.load(tmp_path, state)
        assert state["w"].tolist() == [-2, 2, 2]
        assert (state["fresh"].state, state["fresh"].param_groups[0]["lr"]) == ({}, 2)
        assert state["used"].state[state["w"]]["momentum_buffer"].tolist() == [2, 0, 0]

    simulate(main, 2)


def drawn_on(rank):
    ad.seed(rank)
    return 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: ad.ones(4, mesh=ad.init_mesh(x=3), placements=[Shard(0)]) * rank, "diverged"),
        (lambda rank: ad.full(2, rank), "diverged: .* different values for x"),
        (lambda rank: ad.full(2, rank, mesh=ad.ProcessMesh([rank])), "diverged"),
        (lambda rank: ad.ones(2 + rank), r"float32\[3\] on rank 1"),
        (lambda rank: rank // 2, r"state\['x'\] is 0 on rank 0 and 1 on rank 2"),
        (drawn_on, "fork_rng"),
        (lambda rank: {1, 2} if rank else 0, r"on rank 1: state\['x'\] is a set"),
        (lambda rank: ad.ones(2, device="meta"), "no values"),
    ],
)
def test_diverged_ranks_and_bad_state_publish_nothing(make, message, tmp_path):
    save_step(tmp_path, 1)
    before = sorted(os.listdir(tmp_path))

    def main():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            checkpoint.save(tmp_path, state_at(2) | {"x": make(ad.get_rank())})

    simulate(main, 3)
    assert (step_in(checkpoint.read(tmp_path)), sorted(os.listdir(tmp_path))) == (1, before)


def test_ranks_that_see_different_folders_are_told(tmp_path):
    for rank in range(2):
        save_step(tmp_path / str(rank), rank)

    def main():
        folder = tmp_path / str(ad.get_rank())
        with pytest.raises(ValueError, match="different checkpoints"):
            checkpoint.load(folder, state_at(5))
        with pytest.raises(ValueError, match="different checkpoints"):
            checkpoint.load(tmp_path / str(2 * ad.get_rank()), state_at(5))
        with pytest.raises(OSError, match="file system that they share"):
            checkpoint.save(folder, state_at(5))

    simulate(main, 2)
    assert step_in(checkpoint.read(tmp_path / "0")) == 0


def test_other_files_in_the_folder_are_never_touched(tmp_path):
    names = ["notes.txt", "model.safetensors", "autodist-best.safetensors", "index.json"]
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match="not a checkpoint's"):
        save_step(tmp_path, 1)
    assert (tmp_path / names.pop()).read_text() == "{}"
    (tmp_path / "index.json").unlink()
    save_step(tmp_path, 1, 3)
    save_step(tmp_path, 2, 1)
    assert [(tmp_path / name).read_text() for name in names] == ["{}"] * 3
    assert (step_in(checkpoint.read(tmp_path)), len(os.listdir(tmp_path))) == (2, 5)


def test_the_wrong_way_to_open_a_checkpoint_names_the_right_one(tmp_path):
    from autodist.torch import save

    state = {"x": ad.ones(2)}
    checkpoint.save(tmp_path / "one", state)
    checkpoint.Series(tmp_path / "many").save(3, state)
    save(state, tmp_path / "x.pt")
    with pytest.warns(UserWarning, match="which checkpoint.load opens"):
        assert checkpoint.Series(tmp_path / "one").load(state) is None
    with pytest.raises(FileNotFoundError, match=r"Series\(folder\).load"):
        checkpoint.load(tmp_path / "many", state)
    with pytest.raises(ValueError, match=r"autodist\.torch\.load"):
        checkpoint.load(tmp_path / "x.pt", state)
    with pytest.raises(TypeError, match="the state comes second"):
        checkpoint.save(state, tmp_path / "other")


def test_loading_into_an_optimizers_state_dict_reaches_the_optimizer(tmp_path):
    weight = ad.nn.Parameter(ad.ones(2))
    used, fresh = (ad.optim.SGD([weight], 0.5, momentum=0.5) for _ in range(2))
    weight.grad = ad.full(2, 4.0)
    used.step()
    checkpoint.save(tmp_path, {"optimizer": used.state_dict()})
    checkpoint.load(tmp_path, {"optimizer": fresh.state_dict()})
    fresh.step()
    assert weight.tolist() == [1 - 0.5 * 4 - 0.5 * (2 + 4)] * 2
