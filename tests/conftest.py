"""Chooses the device that the tests run on by default, and keeps their random streams apart."""

import os
import sys

import pytest

import autodist as ad
from autodist.spellings import dialect
from tests.cuda import gpu, stand_in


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
        sys.modules["cupy"] = stand_in.cupy
