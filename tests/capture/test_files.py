"""A saved program runs without its source, and a damaged one is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard
from autodist.transforms.capture import files
from tests.capture.comparing import check
from tests.support import layouts, samples

FIXTURE = Path(__file__).parent / "program_v1"


@pytest.mark.parametrize("name", samples.SAMPLED)
def test_every_ops_samples_survive_capture_save_and_load(name, tmp_path):
    def main():
        mesh, rng = ad.ProcessMesh([2, 0]), samples.generator(name)
        for call, arrays in samples.calls(name):
            inputs = [
                layouts.place(
                    rng,
                    a,
                    mesh,
                    layouts.random_placements(rng, 1, a.ndim, layouts.reduce_types(a.dtype)),
                    stop_gradient=a.dtype.kind != "f",
                )
                for a in arrays
            ]
            program = ad.to_static(call).program(*inputs)
            program.save(tmp_path)
            loaded = ad.load_program(tmp_path)
            assert str(loaded) == str(program)
            check(call, loaded, *inputs)

    ad.testing.simulate(main, 3)


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "bfloat16", "complex128"])
def test_captured_tensors_keep_their_values_and_layouts(dtype, tmp_path):
    def main():
        mesh, values = ad.ProcessMesh([[3, 1], [2, 4]]), np.arange(6).reshape(2, 3) * (1 + 1j)
        values = (values if dtype == "complex128" else values.real).astype(dtype)
        tensors = {
            "cut": ad.shard_tensor(values, mesh, [Shard(1, shard_order=1), Shard(1)]),
            "partial": ad.shard_tensor(values, mesh, [Partial(), Replicate()]),
            "über/ü": ad.to_tensor(values).T,
            "one": ad.to_tensor(values[1, 1]),
            "none": ad.to_tensor(values[:0]),
        }

        def fn(scale=float("-inf")):
            return [x.clone() for x in tensors.values()]

        ad.to_static(fn).program(scale=float("nan")).save(tmp_path / "new" / "程序")
        loaded = ad.load_program(tmp_path / "new" / "程序")
        assert list(loaded.state_dict()) == [f"tensors.{name}" for name in tensors]
        check(fn, lambda: loaded(scale=float("nan")))

    ad.testing.simulate(main, 5)


def test_a_loaded_program_updates_its_own_buffers(tmp_path):
    count = ad.zeros(())

    def tick():
        nonlocal count
        count += 1
        return {"twice": count * 2}

    ad.to_static(tick).program().save(tmp_path)
    loaded = ad.load_program(tmp_path)
    assert [loaded()["twice"].item() for _ in range(3)] == [2, 4, 6] and count.item() == 0


def test_format_version_1_still_loads():
    """The fixture, on two ranks: while sum(x) < limit, x = x @ w, and last = -x or 2 * x."""

    def main():
        program = ad.load_program(FIXTURE)
        mesh = ad.init_mesh(x=2, device="cpu")
        x = ad.shard_tensor(np.eye(3, 2), mesh, [Shard(0)], stop_gradient=False)
        result = program(x, limit=ad.to_tensor(20.0, device="cpu"))
        result["last"].sum().backward()
        grads = x.grad.tolist(), program.state_dict()["w"].grad.tolist()
        return result["trips"].item(), result["last"].tolist(), result["noise"].tolist(), *grads

    w = np.array([[1.0, 2.0], [0.0, 2.0]])
    powers, ones = [np.linalg.matrix_power(w, n) for n in range(4)], np.ones((2, 2))
    assert ad.testing.simulate(main, 2)[0] == (
        3,
        (2 * np.eye(3, 2) @ powers[3])[::-1].tolist(),
        ad.testing.simulate(lambda: ad.rand(2).tolist(), 1)[0],
        [(2 * powers[3].sum(1)).tolist()] * 3,
        sum(2 * powers[n].T @ ones @ powers[2 - n].T for n in range(3)).tolist(),
    )


def test_too_small_a_world_is_not_called_damage():
    with pytest.raises(ValueError, match=r"^ProcessMesh: rank 1 is outside the world"):
        ad.load_program(FIXTURE)


@pytest.fixture
def saved(tmp_path):
    w = ad.to_tensor([1.0, 2.0])
    fn = ad.to_static(lambda x: ad.cond(x.sum() > 0, lambda: ad.tanh(x * w), lambda: x + 0.25))
    fn.program(ad.ones(2)).save(tmp_path / "program")
    return tmp_path / "program"


def rewrite(directory, change, sign=False):
    document = json.loads((directory / "program.json").read_text())
    change(document)
    if sign:
        del document["sha256"]
        document["sha256"] = files._checksum(document)
    (directory / "program.json").write_text(json.dumps(document))


def test_whoever_may_read_the_program_may_read_its_tensors(saved):
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1


def test_a_reformatted_file_loads(saved):
    text = json.dumps(json.loads((saved / "program.json").read_text()), indent=2)
    (saved / "program.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert ad.load_program(str(saved))(-ad.ones(2)).tolist() == [-0.75, -0.75]


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("program.json", lambda data: b"", "is damaged"),
        ("program.json", lambda data: data[:-40], "is damaged"),
        ("program.json", lambda data: b"\xff\xfe\x80" + data, "is damaged"),
        ("program.json", lambda data: data.replace(b"0.25", b"0.26"), "match its checksum"),
        ("program.json", lambda data: data.replace(b'"body"', b'"bodz"'), "is damaged"),
        ("program.json", lambda data: data.replace(b'"tanh"', b'"frob"'), "unknown op 'frob'"),
        ("program.json", lambda data: data.replace(b'"cond"', b'"eval"'), "unknown op 'eval'"),
        ("program.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2"),
        ("program.json", lambda data: b"[1]", "not an autodist program"),
        ("program.json", lambda data: b"[" * 100_000, "nests too deeply"),
        ("tensors.safetensors", lambda data: data[:-1], "safetensors does not match"),
        ("tensors.safetensors", lambda data: data[:-1] + b"\0", "safetensors does not match"),
    ],
)
def test_a_damaged_file_is_refused(saved, file, damage, words):
    (saved / file).write_bytes(damage((saved / file).read_bytes()))
    with pytest.raises(ValueError, match=f"load_program: .*{words}"):
        ad.load_program(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["body"]["instructions"][0].update(operands=[{"value": 99}]),
        lambda d: d["body"]["instructions"][0].update(operands=[]),
        lambda d: d["body"]["instructions"][0].update(attrs={}),
        lambda d: d["body"]["instructions"][-1]["regions"].pop(),
        lambda d: d["body"]["instructions"].reverse(),
        lambda d: d["body"]["arguments"][1].update(name="other"),
        lambda d: d["specs"][0].update(shape=[3]),
        lambda d: d["specs"][0].update(dtype="object"),
        lambda d: d["body"].update(results=[]),
        lambda d: d.update(written=[7], views=[]),
    ],
)
def test_a_malformed_program_with_a_good_checksum_is_refused(saved, change):
    rewrite(saved, change, sign=True)
    with pytest.raises(ValueError, match="is damaged"):
        ad.load_program(saved)


def test_files_past_the_limits_are_refused(saved, monkeypatch):
    def deepen(document):
        for _ in range(16):
            loop = {"builtin": "cond", "regions": [document["body"]]}
            document["body"] = {"instructions": [loop]}

    rewrite(saved, deepen, sign=True)
    with pytest.raises(ValueError, match="more than 16 deep"):
        ad.load_program(saved)
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100)
    with pytest.raises(ValueError, match="which is the limit"):
        ad.load_program(saved)


def test_a_missing_file_is_named(saved):
    (saved / "tensors.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"tensors\.safetensors"):
        ad.load_program(saved)
    shutil.rmtree(saved)
    with pytest.raises(FileNotFoundError, match=r"program\.json"):
        ad.load_program(saved)


def test_a_failed_save_raises_on_every_rank_and_keeps_the_old_program(saved):
    before = {path.name: path.read_bytes() for path in saved.iterdir()}

    def main():
        x, blank, rank = ad.ones(2), ad.ones(2, device="meta"), ad.get_rank()
        for program, path, error, words in [
            (ad.to_static(lambda x: -x).program(x), saved / "program.json", OSError, "could not"),
            (ad.to_static(lambda x: x + rank).program(x), saved, ValueError, "different programs"),
            (ad.to_static(lambda x: x + blank).program(x), saved, ValueError, "'blank' has no"),
            (ad.to_static(lambda x, f: f(x)).program(x, abs), saved, TypeError, "cannot hold a"),
        ]:
            with pytest.raises(error, match=words):
                program.save(path)

    ad.testing.simulate(main, 3)
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == before


def test_a_loop_that_is_traced_several_times_prints_the_same_after_loading(tmp_path):
    def fn(x):
        def body(total, last):
            return total + x * ad.to_tensor(2.0), total

        return ad.while_loop(lambda total, last: total < 9, body, [0.0, None])

    program = ad.to_static(fn).program(ad.ones((), stop_gradient=False))
    program.save(tmp_path)
    assert sorted(x.item() for x in program.state_dict().values()) == [0, 2]
    assert str(ad.load_program(tmp_path)) == str(program)
