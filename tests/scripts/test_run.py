"""scripts/run.sh compiles only when the sources have changed. A stand-in plays pip."""

import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

PIP = """#!/bin/sh
case "$3" in --editable) echo compile ;; *) head -n 1 "$4" ;; esac >>asked
[ ! -e offline ]
"""


@pytest.fixture
def run(tmp_path):
    """Runs the script in a checkout of its own. Gives its status, and what pip was asked for."""
    for name in ("scripts/run.sh", "setup.cfg", "setup.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    (tmp_path / "autodist").mkdir()
    (bins := tmp_path / ".venv" / "bin").mkdir(parents=True)
    (bins / "python").symlink_to(sys.executable)
    (bins / "pip").write_text(PIP)
    (bins / "pip").chmod(0o755)

    def call(*arguments):
        (tmp_path / "asked").write_text("")
        status = subprocess.call(["scripts/run.sh", *arguments], cwd=tmp_path, timeout=60)
        return status, (tmp_path / "asked").read_text().split()

    return call


def test_an_extra_adds_its_packages_and_only_a_changed_source_compiles_again(run, tmp_path):
    assert run("true") == (0, ["compile"])
    assert run("--with", "gpt2,bench", "true") == (0, ["huggingface_hub", "jax"])
    assert run("--with", "bench", "false") == (1, [])
    (tmp_path / "kernels" / "core" / "module.cpp").write_text("")
    assert run("--with", "gpt2", "true") == (0, ["compile"])


def test_a_failed_install_is_tried_again_and_an_unknown_extra_is_named(run, tmp_path, capfd):
    assert run("--with", "deev", "true") == (1, ["compile"])
    assert "no extra 'deev'" in capfd.readouterr().err
    (tmp_path / "offline").touch()
    assert run("--with", "bench", "true") == (1, ["jax"])
    (tmp_path / "offline").unlink()
    assert run("--with", "bench", "true") == (0, ["jax"])
