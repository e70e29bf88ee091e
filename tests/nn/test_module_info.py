"""A quick sample of PyTorch's ModuleInfo table. `scripts/module_info.py` runs all of it."""

import pytest

from autodist import nn
from tests.support import module_info
from tests.support.op_info.verdicts import MISSING, PASS, RAISES, WRONG


@pytest.mark.parametrize("share", range(4))
def test_a_sample_of_every_entry_but_the_lazy_ones_passes(share):
    names = [name for name in module_info.entries() if not name.startswith("Lazy")]
    verdicts = {name: module_info.check(name, most=1, layout_count=1) for name in names[share::4]}
    assert len(names) == 108
    assert {name: each for name, each in verdicts.items() if each[:3] != (PASS, "", 1)} == {}


def test_the_harness_tells_failures_apart(monkeypatch):
    def outcome(forward):
        monkeypatch.setattr(nn.Tanh, "forward", forward)
        return module_info.check("Tanh", layout_count=1).outcome

    assert outcome(lambda self, x: x.tanh() * 1.00001) == WRONG
    assert outcome(lambda self, x: x.tanh().detach()) == WRONG
    assert outcome(lambda self, x: x.tanh() + (x.process_mesh is not None)) == WRONG
    assert outcome(lambda self, x: 1 / 0) == RAISES
    monkeypatch.delattr(nn, "Tanh")
    assert module_info.check("Tanh").outcome == MISSING
