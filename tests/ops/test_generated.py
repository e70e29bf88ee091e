"""The tests that follow from each op's declaration."""

import sys
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pytest

import autodist as ad
from autodist.backend import backend_for
from autodist.core.context import current
from autodist.core.dispatch import OPS
from tests.support import layouts, samples

CPU = backend_for("cpu")


def rounds(op):
    """Elementwise ops that reduce every Partial first share all their layout logic."""
    return (
        1
        if getattr(op.rule, "__qualname__", "").startswith("broadcasting") and not op.linear
        else 3
    )


class Doubled(ad.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def without_samples():
    """Runs the ops that a sample cannot call: they take a layout, or no operand, or write."""
    cut = {"mesh": ad.init_mesh(x=-1), "placements": [ad.Shard(0)]}
    made = [ad.full(5, 1.5, **cut), ad.arange(5.0, **cut), ad.linspace(0, 1, 5, **cut)]
    made += [ad.eye(5, k=1, **cut), ad.rand(5, **cut), ad.randn(5, **cut)]
    made.append(ad.randint(0, 9, (5,), **cut))
    made[0][1:3] = 2.5
    made[0][ad.to_tensor([3, 1])] = 7.0
    made[1].index_add_(0, ad.to_tensor([4, 0, 4]), ad.ones(3))
    x = ad.randn(5, **cut, stop_gradient=False)
    y = ad.reshard(x, cut["mesh"], [ad.Replicate()])
    y *= Doubled.apply(x)
    z = ad.from_local(ad.sin(x.to_local()), **cut, shape=x.shape)
    (ad.sin(y) * z * x.detach()).sum().backward()
    ad.optim.Adam([x], lr=0.1, eps=1).step()
    layer = ad.parallel.fully_shard(ad.parallel.parallelize(ad.nn.Linear(5, 2), cut["mesh"]), "x")
    layer(x).sum().backward()
    return [each.numpy() for each in (*made, y, z, x.grad, x, layer.weight.grad)]


def test_the_ops_with_no_samples_run_in_a_sample_or_in_a_program_that_no_layout_changes():
    def main():
        ran = set()
        current().op_observers.append(lambda step, *_: ran.add(step.op.name))
        values = without_samples()
        for name in samples.SAMPLED if ad.get_world_size() == 1 else ():
            for call, arrays in samples.calls(name):
                results(call, samples.leaves(arrays))
        return ran, values

    (alone, expected), (cut, actual) = (ad.testing.simulate(main, ranks)[0] for ranks in (1, 3))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-6)
    assert samples.UNSAMPLED - alone - cut == set(), "give these samples, or run them above"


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
    if actual.process_mesh is None or ad.get_rank() in actual.process_mesh:
        assert (actual._data.shape, actual._data.dtype) == (actual.local_shape, actual.dtype)
        tolerance = 1e-9 if actual.dtype == "float64" and "float32" not in context else 1e-5
        layouts.assert_holds(actual, expected.numpy(), tolerance, context)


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


def compare_slopes_with_differences(function, arrays, label, linear=False):
    """Gives the count of slopes compared. An output that is off the tape counts too, so
    one that has lost its gradient fails."""

    def weighted(arrays):
        outputs = enumerate(function(*samples.leaves(arrays)))
        floats = [(i, y) for i, y in outputs if y.dtype.kind in "fc"]
        return sum((y.numpy().real * samples.weights(label, i, y)).sum() for i, y in floats)

    inputs = samples.leaves(arrays)
    floats = [i for i, x in enumerate(inputs) if x.requires_grad]
    slopes = samples.gradients(function(*inputs), inputs, label) or [None] * len(floats)
    rng, compared = samples.generator(label, "directions"), 0
    for index, slope in zip(floats, slopes, strict=True):
        dtype = arrays[index].dtype
        if dtype != "float64" and not (dtype == "float32" and linear):
            continue
        size = 1e-6 if dtype == "float64" else 8  # a long step hides float32's rounding
        direction, ends = rng.normal(size=arrays[index].shape), []
        for step in (size, -size):
            moved = list(arrays)
            moved[index] = np.asarray(arrays[index] + step * direction, dtype)
            ends.append(weighted(moved))
        actual = 0 if slope is None else (slope.numpy() * direction).sum()
        assert actual == pytest.approx((ends[0] - ends[1]) / (2 * size), rel=1e-6, abs=1e-6)
        compared += slope is not None
    return compared


@contextmanager
def noting_calls(called):
    """Adds the code of each Python function that runs, and each compiled function."""
    sys.setprofile(lambda frame, event, f: called.add(f if event == "c_call" else frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", [n for n in samples.SAMPLED if OPS[n].vjp or OPS[n].expansion])
def test_first_and_second_gradients_match_finite_differences(name):
    op, called, compared = OPS[name], set(), 0
    for call, arrays in samples.calls(name):

        def slopes(*inputs, call=call):
            return [g for g in samples.gradients(call(*inputs), inputs, 1, True) if g is not None]

        count = compare_slopes_with_differences(call, arrays, 1, linear=name in ("astype", "lower"))
        compare_slopes_with_differences(slopes, arrays, 2)
        if count:
            compared += count
            with noting_calls(called):
                slopes(*samples.leaves(arrays))
    assert compared, "no sample has a float64 operand that gets a gradient"
    rules = op.vjp or {"expansion": op.expansion}
    codes = {key: getattr(rule, "__code__", None) for key, rule in rules.items()}
    assert [key for key, code in codes.items() if code and code not in called] == [], (
        "no sample runs it"
    )


@pytest.mark.parametrize(
    "wrong",
    [lambda x: [x.detach() * 2], lambda x: [x, ad.sin(x.detach())], lambda x: [x * x.detach()]],
    ids=["no output on the tape", "one output off it", "a wrong slope"],
)
def test_the_comparison_with_differences_finds_a_lost_gradient(wrong):
    with pytest.raises(AssertionError):
        compare_slopes_with_differences(wrong, [np.array([1.0, 2.0])], 1)


@pytest.mark.parametrize("name", samples.SAMPLED)
def test_meta_device_gives_the_same_specs(name):
    for call, arrays in samples.calls(name):
        real = call(*map(ad.to_tensor, arrays))
        blank = call(*[ad.to_tensor(a, device="meta") for a in arrays])
        assert [(y.shape, y.dtype) for y in blank] == [(y.shape, y.dtype) for y in real]


BY_SIZE = {"linear", "matmul", "outer_sum"}
"""Fused only for more or other operands than samples have; tests/backend and test_fused_kernels.py
give them those."""


@pytest.mark.parametrize(
    "name", [n for n in samples.SAMPLED if n in {*CPU.kernels, *CPU.preparers} - BY_SIZE]
)
def test_reference_kernel_agrees_with_the_fused_one(name, monkeypatch):
    def main():
        found, called = [], set()
        for call, arrays in samples.calls(name):
            with noting_calls(called):  # with no gradient, so that no expansion stands in
                found += call(*map(ad.to_tensor, arrays))
            found += chain(*results(call, samples.leaves(arrays)))
        return found, any(str(getattr(f, "__module__", "")).endswith("._native") for f in called)

    ((fused, ran_fused),) = ad.testing.simulate(main, 1)
    cpu = backend_for("cpu")  # the CUDA tests have it made anew
    monkeypatch.setattr(cpu, "kernels", {})
    monkeypatch.setattr(cpu, "preparers", {})
    monkeypatch.setattr(cpu, "makers", {})
    ((reference, ran_fused_again),) = ad.testing.simulate(main, 1)
    assert ran_fused == (ad.zeros(0).device == "cpu") and not ran_fused_again
    for pair in zip(fused, reference, strict=True):
        assert_same(*pair, name)
