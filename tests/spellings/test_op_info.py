"""A quick sample of PyTorch's OpInfo. scripts/op_info.py runs all of it."""

import re

import pytest

import autodist.torch as torch
from tests.support.jobs import ROOT
from tests.support.op_info import records, verdicts

PAGE = (ROOT / "docs" / "coverage.md").read_text(encoding="utf-8")
PASSING = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| Pass \|.*", PAGE, re.MULTILINE)))
pytestmark = pytest.mark.usefixtures("pytorch_dialect")


def test_a_sample_of_the_entries_that_the_docs_list_as_passing_do_pass():
    assert len(PASSING) >= 400
    failures = {}
    for name in PASSING[::8]:
        verdict = verdicts.check(records.record(name, limit=2), layouts=1)
        if verdict.status != verdicts.PASS:
            failures[name] = [description for _, description, _ in verdict.failures]
    assert not failures


def refuse(x):
    raise NotImplementedError


def on_meshes_only(x):
    return x.tanh() + (x.process_mesh is not None)


def with_a_side_effect(x):
    y = x.tanh()
    x.requires_grad or x.zero_()
    return y


FAULTS = {
    "none": (lambda x: x.tanh(), verdicts.PASS),
    "absent": (None, verdicts.MISSING),
    "not built": (refuse, verdicts.REFUSED),
    "crash": (lambda x: x.tanh(1), verdicts.RAISES),
    "value": (lambda x: x.tanh() * 1.00001, verdicts.WRONG),
    "dtype": (lambda x: x.tanh().double(), verdicts.WRONG),
    "gradient": (lambda x: x.tanh().detach(), verdicts.WRONG),
    "layout": (on_meshes_only, verdicts.WRONG),
    "side effect": (with_a_side_effect, verdicts.WRONG),
}


def test_the_harness_tells_each_kind_of_fault(monkeypatch):
    entry = records.record("tanh")
    for name, (function, status) in FAULTS.items():
        monkeypatch.setattr(torch, "tanh", function)
        assert verdicts.check(entry, layouts=2).status == status, name
