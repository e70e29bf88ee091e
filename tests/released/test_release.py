"""Names, programs and files of the release give today what they gave then."""

import json
import pickle
import runpy
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import autodist as ad
from tests.released import names, objects
from tests.support import jobs

HERE = Path(__file__).parent
ARCHIVE = zipfile.Path(HERE / "files.zip")
PAGES = sorted(page.name for page in (ARCHIVE / "sources" / "docs").iterdir())
SIGNATURES = {
    name: bracket + rest
    for name, bracket, rest in (
        line.partition("(") for line in (HERE / "names.txt").read_text().splitlines()
    )
}
RESPELT = {
    **{f"nn.{name}": ["axis"] for name in ("GLU", "LogSoftmax", "Softmax")},
    **{f"nn.functional.{name}": ["axis"] for name in ("glu", "log_softmax", "softmax")},
    "nn.Flatten": ["start_axis", "end_axis"],
}
"""By name, the parameters whose default is now written differently, and means what it did."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    ARCHIVE.root.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def record(files):
    """Only Python's and NumPy's types; what the release pickled is inside it as bytes."""
    return pickle.loads((files / "record.pickle").read_bytes())


def broken_calls(name, value):
    if not SIGNATURES[name]:
        return []
    old, new = names.parsed(SIGNATURES[name]), names.signature_of(value)
    return [f"{name}: {fault}" for fault in names.broken_calls(old, new, RESPELT.get(name, ()))]


def assert_same(actual, expected, label="the start"):
    """A failure names the last string before the value."""
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "fc":
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), label
            np.testing.assert_allclose(mine, theirs, 1e-4, 1e-5, err_msg=f"after {label}")
        else:
            np.testing.assert_equal(mine, theirs, err_msg=f"after {label}")
        if isinstance(theirs, str):
            label = f"{label[-80:]}, {theirs}"


def test_every_name_takes_the_calls_that_it_took():
    faults = []
    for name in SIGNATURES:
        try:
            faults += broken_calls(name, names.look_up(name))
        except AttributeError:
            faults.append(f"{name} is gone")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        ("(input, /, axis=0, more=1, *, keep=False, dim=None)", None),
        ("(x, /, dim=0, *, keep=False)", "axis can no longer be given by name"),
        ("(x, /, *, axis=0, keep=False)", "axis can no longer be given by position"),
        ("(x, /, dim=0, axis=0, *, keep=False)", "dim has taken the position of axis"),
        ("(x, /, axis=1, *, keep=False)", "axis defaults to 1, not 0"),
        ("(x, /, axis=0, *, keep)", "keep has lost its default"),
        ("(x, /, axis=0, *, keep=False, more)", "more is new and has no default"),
    ],
)
def test_a_signature_may_grow_but_not_change(new, fault):
    old = names.parsed("(x, /, axis=0, *, keep=False)")
    assert names.broken_calls(old, names.parsed(new)) == ([fault] if fault else [])


def test_every_namespace_can_be_imported_and_exports_what_it_did():
    for space in ["", *(set(names.NAMESPACES) - {"linalg", "ops"})]:
        module = import_module(f"autodist.{space}".rstrip("."))
        released = {
            name.rpartition(".")[2] for name in SIGNATURES if name.rpartition(".")[0] == space
        }
        assert released - set(module.__all__) == set(), space


def test_a_pickled_function_or_class_loads_and_takes_the_calls_that_it_took(record):
    faults = []
    for name, data in record["references"].items():
        try:
            value = pickle.loads(data)
        except (ImportError, AttributeError) as error:
            faults.append(f"{name}: {error}")
            continue
        faults += broken_calls(name, value)
        if isinstance(value, type) and value is not names.look_up(name):
            faults.append(f"{name} loads as another class, {value}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", objects.CASES)
def test_a_pickle_loads_and_gives_the_values_that_it_gave(name, record):
    _, use = objects.CASES[name]

    def main():
        return use(pickle.loads(record["pickles"][name][ad.get_rank()]))

    for actual, expected in zip(ad.testing.simulate(main, objects.RANKS), record["objects"][name]):
        assert_same(actual, expected)


@pytest.mark.parametrize(("ranks", "sharded"), [(objects.RANKS, True), (1, False)])
def test_a_checkpoint_resumes_to_the_same_weights(ranks, sharded, files, record):
    results = ad.testing.simulate(lambda: objects.resume(files / "checkpoint", sharded), ranks)
    assert_same(results[0], record["checkpoint"])


@pytest.mark.parametrize("name", ["every_op", "the_rest"])
def test_a_saved_program_gives_the_same_values_and_gradients(name, files, record):
    results = ad.testing.simulate(lambda: objects.run_program(files / "programs" / name), 2)
    assert_same(results[0], record["programs"][name])


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_still_run(page, files, tmp_path, monkeypatch):
    path = files / "sources" / "docs" / page
    code = compile(path.read_text(), str(path), "exec")
    monkeypatch.chdir(tmp_path)
    ranks = 2 if "check_layouts" in path.read_text() else 4  # each rank repeats the whole check
    ad.testing.simulate(lambda: exec(code, {"__name__": "__main__"}), ranks)


def test_the_hessian_example_finds_the_same_eigenvalue(files, record, capsys):
    runpy.run_path(str(files / "sources" / "hessian.py"), run_name="__main__")
    eigenvalue = float(capsys.readouterr().out.split()[-1])
    assert eigenvalue == pytest.approx(record["sources"]["eigenvalue"], abs=1e-7)


@pytest.mark.mpi
def test_the_training_script_resumes_its_own_run_on_the_same_curve(files, record):
    folder, plan = files / "sources", ["--tp", 2, "--pp", 2, "--sp", "--zero", 3]
    jobs.mpiexec(4, "train.py", *record["sources"]["flags"], *plan, cwd=folder).ok()
    losses = [json.loads(line)["loss"] for line in (folder / "log").read_text().splitlines()]
    assert losses == pytest.approx(record["sources"]["losses"][3:], abs=1e-4)
