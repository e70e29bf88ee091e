"""The checkers pass what is right, and say where what is wrong is wrong."""

import numpy as np
import pytest

import autodist as ad
from autodist.nn import functional as F
from autodist.testing import check_layouts, check_op, gradcheck, simulate
from tests.support import jobs
from tests.support.layouts import parse, place

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=3)


def sine(slope):
    class Sine(ad.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return ad.sin(x)

        @staticmethod
        def backward(ctx, g):
            return g * slope(*ctx.saved_tensors)

    return Sine.apply


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        gradcheck(*arguments, **options)
    return str(caught.value)


def verdicts_reach_every_rank():
    mesh, rng = ad.ProcessMesh([2, 0]), np.random.default_rng(1)
    x, w = (place(rng, a, mesh, parse(p), stop_gradient=False) for a, p in ((X, "S0"), (W, "P")))
    before = w._data
    assert gradcheck(lambda x, w: F.dropout(ad.tanh(x * w), 0.3).sum(0), [x, w], order=2)
    assert w._data is before and w.grad is None
    off = np.where(np.arange(15).reshape(5, 3) == 13, 1.003, 1)
    message = failure(sine(lambda x: ad.cos(x) * off), [x])
    assert "input 0" in message and "index (4, 1), on rank 0" in message


def test_verdicts_reach_every_rank():
    simulate(verdicts_reach_every_rank, 3)


@pytest.mark.mpi
def test_verdicts_reach_every_real_rank():
    jobs.run_function(verdicts_reach_every_rank, 3)


def test_one_slightly_wrong_element_of_a_large_input_is_found():
    x, off = ad.to_tensor(RNG.uniform(-1, 1, (100, 100))), np.ones((100, 100))
    assert gradcheck(sine(ad.cos), x)
    off[71, 3] = 1.003
    assert "index (71, 3)" in failure(sine(lambda x: ad.cos(x) * off), x)


@pytest.mark.parametrize("size", [1e-5, 1, 1e5])
def test_the_scale_of_inputs_and_outputs_changes_no_verdict(size):
    assert gradcheck(lambda x: ad.log(x * x) * size, [X * size])
    assert gradcheck(lambda x: ad.softmax(x).sum(-1) * min(size, 1), [X])
    failure(lambda x: sine(lambda x: ad.cos(x) * 1.003)(x / size) * size, [X * size])
    failure(lambda x: sine(lambda x: ad.cos(x) * 1.003)(x) * size, [X])


@pytest.mark.parametrize(
    ("w_gradient", "x_values", "words"),
    [("R", [1.0, 2.0, 3.0, 4.0], r"gives +3\n.* 10"), ("R", [1.0] * 4, "factor of 2")],
)
def test_a_missing_all_reduce_is_caught(w_gradient, x_values, words):
    def main():
        mesh = ad.init_mesh(x=2)
        w = ad.shard_tensor(1.0, mesh, parse("R"), "float64")
        part = ad.shard_tensor(x_values, mesh, parse("S0")).to_local()
        with pytest.raises(AssertionError, match=words):
            gradcheck(
                lambda w: ad.from_local(
                    (w.to_local(parse(w_gradient)) * part).sum(), mesh, parse("P")
                ),
                [w],
            )

    simulate(main, 2)


def test_masked_outputs_and_inputs_of_mixed_scale_change_no_verdict():
    def masked(sine):
        return lambda x: ad.log_softmax(ad.where([True, False, True], sine(x), -np.inf))

    assert gradcheck(masked(ad.sin), [W]) and gradcheck(ad.log, [np.array([1e-7, 1, 1e4])])
    failure(masked(sine(lambda x: ad.cos(x) * 1.003)), [W])


def test_a_wrong_second_order_passes_the_first():
    frozen = sine(lambda x: ad.cos(x.detach()))
    assert gradcheck(frozen, [X]) and gradcheck(sine(ad.cos), [W], order=3)
    assert "order-2" in failure(frozen, [X], order=2)


def test_a_detached_output_and_low_precision_are_refused():
    assert "backward gives      0" in failure(lambda x: x.detach() * 2, [W])
    assert "use float64" in failure(lambda x: ad.sin(x.astype("float32")), [X])


def test_tensors_in_a_list_or_a_dict_are_checked_if_they_need_gradients():
    x, w = (ad.to_tensor(each, stop_gradient=False) for each in (X, W))
    assert gradcheck(lambda xs: xs[0] * sine(ad.cos)(xs[1]), [[x, w]], order=2)
    message = failure(lambda x, named: x * sine(ad.sin)(named["w"]), [x, {"w": w}])
    assert "tensor 0 of input 1" in message and "Function Sine" in message


def test_a_module_is_checked_through_its_parameters():
    layer = ad.nn.Linear(3, 2, dtype="float64")
    assert gradcheck(lambda *_: layer(X), layer.parameters())


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_sound_function_passes_on_all_layouts(dtype):
    def fn(x, ids):
        return F.dropout(ad.maximum(x, 0), 0.2), F.cross_entropy(x, ids), ad.argmax(x, 0)

    meshes = None if dtype == "float64" else [3]
    check_layouts(fn, [X.round().astype(dtype), np.array([0, 2, 1, 1, 0])], meshes=meshes)


def test_the_default_layouts_include_the_awkward_ones():
    seen = set()

    def fn(x):
        if x.process_mesh is not None:
            mesh, placements = x.process_mesh, x.placements
            facts = {
                "empty": 0 in x.local_shape,
                "permuted": mesh.process_ids != sorted(mesh.process_ids),
                "nested": placements == parse("S0.1 S0.0"),
                "mixed sign": (x._local_value().numpy() < 0).any(),
            }
            seen.update(name for name, holds in facts.items() if holds)
        return x

    check_layouts(fn, [abs(X)])
    assert len(seen) == 4


def report(fn, *arrays):
    with pytest.raises(AssertionError) as caught:
        check_layouts(fn, arrays)
    return str(caught.value)


def test_a_wrong_value_names_the_smallest_case_and_the_op():
    def centred(w, x):
        return ad.exp(x * w).sum(0) / x.local_shape[1]

    message = report(centred, W, X[:4, :2].repeat(2, 1)[:, :3])
    assert "shape (2,)" in message and "input 0: float64[3] [Replicate()]" in message
    assert "[Shard(1)]" in message and "first op that differs: divide(" in message
    assert "test_checkers.py:" in message


def test_a_wrong_gradient_names_the_op_in_backward():
    message = report(sine(lambda x: ad.cos(x) * (x.local_shape[0] / 4)), X[:4])
    assert "the gradient of input 0" in message
    assert "differs: multiply(" in message and "in the backward of Function Sine" in message


def test_a_guard_report_and_an_error_become_assertions():
    assert "barrier" in report(lambda x: (ad.get_rank() and ad.barrier(), x), X)
    assert "ZeroDivisionError" in report(lambda x: x * (1 / (x.local_shape[0] - 2)).__bool__(), X)
    assert "no tensor" in report(lambda x: 1, X)


def test_a_function_that_needs_a_mesh_is_compared_with_one_rank():
    def local_square(x):
        part = x.to_local([ad.Replicate() if p.is_partial() else p for p in x.placements])
        return ad.from_local(part * part, x.process_mesh, x.placements)

    message = report(local_square, X)
    assert "[Partial()]" in message and "from_local(" in message


def test_a_fault_is_found_among_kinks_and_at_any_size():
    off = sine(lambda x: ad.cos(x) * 1.003)
    message = failure(lambda x: F.relu(x) + off(x), [np.zeros(3)])
    assert "Function Sine" in message and "moved by up to 0.1%" in message
    assert "Function Sine" in failure(lambda x: ad.floor(x) + off(x), [np.ones(3)])
    assert "Function Sine" in failure(lambda x: off(x) * 1e-30, [W])
    assert "Function Sine" in failure(lambda x: off(x) + 1, [W * 1e-9])
    assert "Function Sine" in failure(lambda x: off(x) * 1e200, [W])


def test_a_gradient_that_is_wrong_at_one_smooth_point_is_no_kink():
    assert "Sine" in failure(sine(lambda x: ad.where(x == 0, 0, ad.cos(x))), [np.zeros(2)])
    assert "op sqrt" in failure(lambda x: ad.where(x > 0, ad.sqrt(x), 0), [np.array([-1.0, 1])])


def test_a_float32_module_is_checked_in_float64_and_left_as_it_was():
    model = ad.nn.Sequential(ad.nn.Linear(3, 2), ad.nn.BatchNorm1d(2), ad.nn.Dropout(0.2))
    x = ad.to_tensor(X, "float32", stop_gradient=False)
    model(x).sum().backward()
    tensors = [x, *model.parameters(), *model.buffers()]
    before = [(t._data, t._spec, t._node, t.grad) for t in tensors]
    with ad.fork_rng():
        draw = ad.rand(()).item()
    assert gradcheck(model, [x], order=2, forward=True)
    failure(lambda x, *_: sine(ad.sin)(model(x)), [x, *model.parameters()])
    check_layouts(model, [x], meshes=[2], order=2)
    after = [
        (t._data, t._spec, t._node, t.grad) for t in [x, *model.parameters(), *model.buffers()]
    ]
    assert all(a is b for old, new in zip(before, after) for a, b in zip(old, new))
    assert ad.rand(()).item() == draw


class Table(ad.nn.Module):
    def __init__(self, then):
        self.rows, self.then = ad.nn.Embedding(4, 3), then

    def forward(self, ids):
        return self.then(self.rows.weight)[ids]


IDS = np.array([3, 0, 1])


def test_parameters_are_placed_and_named_though_no_input_is_a_float():
    assert "parameter rows.weight" in failure(Table(sine(ad.sin)), [IDS])
    message = report(Table(lambda w: w / w.local_shape[1]), IDS)
    assert "parameter rows.weight: float32[4, 3] [Shard(1)]" in message and "Table" in message


@pytest.mark.parametrize("wrap", ["recompute", "to_static", "fully_shard", "local_map"])
def test_blame_reaches_through_other_features(wrap):
    def main():
        mesh = ad.init_mesh(x=2)
        for slope in (ad.cos, ad.sin):
            step = sine(slope)
            then = {
                "recompute": lambda w, step=step: ad.recompute(lambda w: ad.tanh(step(w)), w),
                "to_static": ad.to_static(lambda w, step=step: ad.tanh(step(w))),
                "local_map": ad.local_map(step, [parse("S0")], [parse("S0")]),
            }.get(wrap, step)
            model = ad.parallel.parallelize(Table(then), mesh)
            if wrap == "fully_shard":
                ad.parallel.fully_shard(model, "x")
            if slope is ad.cos:
                assert gradcheck(model, [IDS])
            else:
                assert "The cause is the gradient of Function Sine" in failure(model, [IDS])

    simulate(main, 2)


def test_forward_mode_is_optional_for_a_backward_that_leaves_the_tape():
    class Doubled(ad.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g.numpy()

    class Detached(Doubled):
        @staticmethod
        def backward(ctx, g):
            return 2 * g.detach()

    assert gradcheck(Doubled, [W])  # jvp refuses it, so no tangent is wrong
    with pytest.raises(RuntimeError, match=r"Doubled.*static jvp"):
        gradcheck(Doubled, [W], forward=True)
    assert gradcheck(Detached, [W], forward=False)
    with pytest.warns(UserWarning, match="Function Detached.*static jvp"):
        assert gradcheck(Detached, [W])
    assert "static jvp" in failure(Detached, [W], forward=True)


def test_a_function_that_takes_gradients_itself_is_checked_without_forward_mode():
    assert gradcheck(lambda x: ad.grad(ad.sin(x).sum(), x, create_graph=True), [W])


def test_what_has_no_slope_to_measure_is_refused_with_the_reason():
    assert "NaN" in failure(ad.log, [-abs(W)])
    assert "different outputs" in failure(lambda x: x * RNG.normal(), [W])
    assert "op astype" in failure(lambda x: ad.sin(x.astype("float32")).astype("float64"), [W])


@pytest.mark.parametrize("length", [12, 60])
def test_an_uneven_cut_is_tried_whatever_the_length(length):
    def assumes_even_cuts(x):
        if x.placements and all(p.is_shard() for p in x.placements):
            return x * (x.local_shape[0] * len(x.process_mesh.process_ids) / length)
        return x

    assert "mesh: shape (" in report(assumes_even_cuts, np.ones(length))


def test_layouts_are_checked_to_second_order():
    cut_off = sine(lambda x: ad.cos(x if x.local_shape == x.shape else x.detach()))
    check_layouts(cut_off, [X], meshes=[2])
    with pytest.raises(AssertionError, match="order-2 gradient of input 0"):
        check_layouts(cut_off, [X], meshes=[2], order=2)


def test_check_op_takes_a_class_constants_and_a_function_that_needs_a_mesh():
    check_op(sine(ad.cos).__self__, X.astype("float32"), meshes=[2])
    check_op(lambda x, power, axis: (x**power).sum(axis), X, 3, 0, meshes=[2])
    check_op(lambda x: ad.reshard(x * x, x.process_mesh, parse("S0")), W, meshes=[2])
    check_op(ad.argmax, IDS, meshes=[2])
    with pytest.raises(ValueError, match="no argument is an array"):
        check_op(ad.sin)


def test_a_check_that_passes_may_be_asserted():
    assert check_op(ad.sin, W, order=1, meshes=[2])
    assert check_layouts(ad.sin, [W], meshes=[2])


@pytest.mark.parametrize("arrays", [[X, W], [X, X], [ad.ones(3)]])
def test_check_op_refuses_the_list_that_the_other_checkers_take(arrays):
    with pytest.raises(TypeError, match="list of arrays; give each apart"):
        check_op(ad.multiply, arrays)
