"""Chooses the device that the tests run on by default, and keeps their random streams apart."""

import gc
import os
import sys

import pytest

# Idle compute threads sleep at once, where they would spin on a core that another test needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Without bytecode, each of some hundreds of ranks would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import autodist as ad  # noqa: E402
from autodist.spellings import dialect  # noqa: E402
from tests.cuda import gpu, stand_in  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and the tests themselves are a million objects that the collector can pass over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def fresh_heap():
    """The collector can also pass over what earlier tests have cached and imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_random_stream():
    with ad.fork_rng():
        yield


@pytest.fixture(autouse=True)
def own_dialect(monkeypatch):
    """Collecting the tests imports `autodist.torch`, which must not change the other tests."""
    monkeypatch.setattr(dialect, "_pytorch", False)


@pytest.fixture
def pytorch_dialect(own_dialect):
    """As in a program that has imported `autodist.torch`."""
    dialect.speak_pytorch()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "stand-in"],
        default="cpu",
        help="cuda needs a GPU; stand-in runs the CUDA back end on tests/cuda/stand_in.py",
    )


def pytest_configure(config):
    device = config.getoption("--device")
    os.environ["AUTODIST_DEVICE"] = "cpu" if device == "cpu" else "cuda"
    if device == "cuda":
        os.environ[gpu.REAL] = "1"
    elif device == "stand-in":
        sys.modules.update(stand_in.modules())
