"""The tests that follow from each op's declaration."""

from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import autodist as ad
from autodist.backend import backend_for
from autodist.core.context import current
from autodist.core.dispatch import OPS
from tests.support import layouts, samples
from tests.support.jobs import ROOT

CPU = backend_for("cpu")


def rounds(op):
    """Elementwise ops that reduce every Partial first share all their layout logic."""
    return (
        1
        if getattr(op.rule, "__qualname__", "").startswith("broadcasting") and not op.linear
        else 3
    )


def test_an_op_with_no_samples_is_run_by_another_or_named_in_another_test():
    def main():
        ran = set()
        current().op_observers.append(lambda step, *_: ran.add(step.op.name))
        for name in samples.SAMPLED:
            for call, arrays in samples.calls(name):
                results(call, samples.leaves(arrays))
        return ran

    (ran,) = ad.testing.simulate(main, 1)
    files = [path for path in (ROOT / "tests").rglob("*.py") if path != Path(__file__)]
    text = "".join(path.read_text() for path in files).lower()
    assert [
        name for name, op in OPS.items() if not (op.samples or name in ran or name in text)
    ] == []


def results(call, inputs):
    """The outputs, their gradients, and the gradients of those."""
    first = samples.gradients(call(*inputs), inputs, 1)
    outputs = call(*inputs)
    taped = [g for g in samples.gradients(outputs, inputs, 1, True) if g is not None]
    return outputs, first, samples.gradients(taped, inputs, 2)


def assert_same(actual, expected, context):
    assert (actual is None) == (expected is None), context
    if actual is None:
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    if layouts.coordinate(actual.process_mesh or ad.ProcessMesh([ad.get_rank()])) is not None:
        assert (actual._data.shape, actual._data.dtype) == (actual.local_shape, actual.dtype)
        tolerance = 1e-9 if actual.dtype == "float64" and "float32" not in context else 1e-5
        values = [np.asarray(x.numpy(), complex) for x in (actual, expected)]
        np.testing.assert_allclose(*values, tolerance, tolerance, err_msg=context)


@pytest.mark.parametrize("mesh_name", layouts.MESHES)
@pytest.mark.parametrize("name", samples.SAMPLED)
def test_layout_changes_no_value_or_gradient(name, mesh_name):
    cases = [(call, xs, results(call, samples.leaves(xs))) for call, xs in samples.calls(name)]

    def main():
        mesh, rng = ad.ProcessMesh(layouts.MESHES[mesh_name]), samples.generator(name, mesh_name)
        for call, arrays, expected in cases * rounds(OPS[name]):
            inputs = []
            for a in arrays:
                kinds = layouts.reduce_types(a.dtype)
                placements = layouts.random_placements(rng, mesh.ndim, a.ndim, kinds)
                inputs.append(
                    layouts.place(rng, a, mesh, placements, stop_gradient=a.dtype.kind != "f")
                )
            context = f"{name} of {[x._spec for x in inputs]}"
            actual = results(call, inputs)
            for mine, theirs in zip(actual, expected):
                for pair in zip(mine, theirs, strict=True):
                    assert_same(*pair, context)
            assert not any(p.is_partial() for y in actual[0] if not y.ndim for p in y.placements)
            for x, g in zip([x for x in inputs if x.requires_grad], actual[1]):
                reduced = [ad.Replicate() if p.is_partial() else p for p in x.placements]
                assert g is None or g.placements == reduced, context

    ad.testing.simulate(main, layouts.world_size(layouts.MESHES[mesh_name]))


def assert_slopes_match_differences(function, arrays, label):
    inputs = samples.leaves(arrays)
    outputs = function(*inputs)
    live = [y.requires_grad for y in outputs]
    floats = [i for i, x in enumerate(inputs) if x.requires_grad]
    rng = samples.generator(label, "directions")
    for index, slope in zip(floats, samples.gradients(outputs, inputs, label)):
        if arrays[index].dtype != "float64":
            continue
        direction, ends = rng.normal(size=arrays[index].shape), []
        for step in (1e-6, -1e-6):
            moved = [
                np.asarray(a + step * direction) if i == index else a for i, a in enumerate(arrays)
            ]
            outputs = function(*samples.leaves(moved))
            ends.append(samples.weighted([y for y, on in zip(outputs, live) if on], label).item())
        actual = 0 if slope is None else (slope.numpy() * direction).sum()
        assert actual == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", [n for n in samples.SAMPLED if OPS[n].vjp or OPS[n].expansion])
def test_first_and_second_gradients_match_finite_differences(name):
    for call, arrays in samples.calls(name):

        def slopes(*inputs, call=call):
            return [g for g in samples.gradients(call(*inputs), inputs, 1, True) if g is not None]

        assert_slopes_match_differences(call, arrays, 1)
        assert_slopes_match_differences(slopes, arrays, 2)


@pytest.mark.parametrize("name", samples.SAMPLED)
def test_meta_device_gives_the_same_specs(name):
    for call, arrays in samples.calls(name):
        real = call(*map(ad.to_tensor, arrays))
        blank = call(*[ad.to_tensor(a, device="meta") for a in arrays])
        assert [(y.shape, y.dtype) for y in blank] == [(y.shape, y.dtype) for y in real]


@pytest.mark.parametrize(
    "name", [n for n in samples.SAMPLED if n in {*CPU.kernels, *CPU.preparers}]
)
def test_reference_kernel_agrees_with_the_fused_one(name, monkeypatch):
    def main():
        return [results(call, samples.leaves(arrays)) for call, arrays in samples.calls(name)]

    (fused,) = ad.testing.simulate(main, 1)
    monkeypatch.setattr(CPU, "kernels", {})
    monkeypatch.setattr(CPU, "preparers", {})
    (reference,) = ad.testing.simulate(main, 1)
    for mine, theirs in zip(fused, reference):
        for pair in zip(chain(*mine), chain(*theirs), strict=True):
            assert_same(*pair, name)
