"""Editors, `help()` and mypy see real parameters."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

import autodist as ad
import autodist.torch as torch
from scripts import tensor_stub
from tests.support.jobs import ROOT

USERS_FILE = """
import numpy as np

import autodist as ad
import autodist.torch as torch
import autodist.torch.nn.functional as F
from autodist.torch import nn


def fine(x: torch.Tensor, layer: nn.Linear) -> ad.Tensor:
    rows: int = x.size(0) + x.size + len(x.device.type)
    values, indices = x.max(dim=1)
    y = ad.tanh(np.ones(3)) + torch.zeros(rows, 2, dtype=torch.long, requires_grad=False)
    with torch.no_grad():
        y.add_(1, alpha=2).view(-1, 2).float().sum(dim=0, keepdim=True).backward()
    return 2 * F.relu(torch.cat([values, y], dim=0)).sum(axis=0) / torch.max(indices)


x = ad.zeros(3)
x.summ()  # attr-defined
ad.tanh(x, axis=0)  # call-arg
ad.tanh(x).summ()  # attr-defined
(x + 1).view(3).summ()  # attr-defined
ad.zeros(3, msh=None)  # call-arg
x.unsqueeze("0")  # arg-type
x.add_(1, beta=2)  # call-arg
torch.exp(x, 1)  # call-arg
torch.sofmax(x, 0)  # attr-defined
"""


def every_name():
    """A line that reads each public name of each module of `autodist.torch`."""
    files = (ROOT / "autodist/torch").rglob("[a-z]*.py")
    paths = [*files, *(ROOT / "autodist/torch").rglob("__init__.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths}
    for number, name in enumerate(sorted(each.removesuffix(".__init__") for each in modules)):
        yield f"import {name} as module{number}"
        module = importlib.import_module(name)
        public = getattr(module, "__all__", ())
        if module is torch:
            public = [each for each in vars(torch) if each[0] != "_"]
        yield from (f"module{number}.{each}" for each in public)


def test_the_stub_of_the_methods_is_current():
    assert tensor_stub.STUB.read_text() == tensor_stub.stub(), "run python scripts/tensor_stub.py"


def test_mypy_finds_the_mistakes_in_a_users_file_and_nothing_else(tmp_path):
    (path := tmp_path / "user.py").write_text(USERS_FILE + "\n".join(every_name()))
    command = [sys.executable, "-m", "mypy", str(path)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r"user\.py:(\d+): error: .*\[([a-z-]+)\]$", report, re.MULTILINE)
    lines = enumerate(USERS_FILE.splitlines(), 1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], report


@pytest.mark.parametrize("owner", [ad, ad.linalg, ad.Tensor, torch, torch.special])
def test_every_function_shows_its_parameters_and_a_docstring(owner):
    vague = []
    for name, value in vars(owner).items():
        if name.startswith("_") or not callable(value) or isinstance(value, type):
            continue
        parameters = inspect.signature(value).parameters.values()
        catches_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if not value.__doc__ or (catches_all and name not in ("init_mesh", "recompute")):
            vague.append(name)
    assert not vague
