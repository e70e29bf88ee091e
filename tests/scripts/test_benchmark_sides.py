"""A side of the benchmark that dies or hangs ends the run, with its name."""

from importlib import import_module

import pytest

from tests.support.jobs import ROOT

CONNECT = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "


@pytest.mark.parametrize(
    ("source", "seconds", "message"),
    [
        ("raise SystemExit(1)", 60, "did not start"),
        (CONNECT + "s.recv(99)", 60, "failed in add"),
        (CONNECT + "s.recv(99); s.send(b'{')", 60, "failed in add"),
        (CONNECT + "s.recv(99); s.recv(99)", 0.05, "hung in add"),
    ],
)
def test_a_broken_side_is_named(source, seconds, message, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    sides = import_module("sides")
    (tmp_path / "side_jax.py").write_text(source)
    monkeypatch.setattr(sides, "FOLDER", tmp_path)
    monkeypatch.setattr(sides, "_TURN_SECONDS", seconds)
    with pytest.raises(SystemExit, match=f"the jax side {message}"), sides.started("jax") as turn:
        turn("add", 0, 1)
