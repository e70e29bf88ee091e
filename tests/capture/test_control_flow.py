"""`while_loop` and `cond` do what Python's `while` and `if` do, eager or captured."""

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard
from autodist.nn import functional as F
from autodist.transforms.capture.graph import MAX_DEPTH
from tests.capture.comparing import check
from tests.support import layouts, samples

MODES = pytest.mark.parametrize("wrap", [lambda fn: fn, ad.to_static], ids=["eager", "captured"])


def solve(x, w, tolerance):
    """Iterates z = tanh(z @ w + x), adding up the positive and the negative steps apart."""

    def body(trips, z, change, total, last):
        new = ad.tanh(z @ w + x)
        step = new - z
        total = total + ad.cond(step.sum() > 0, lambda: step, lambda: -2 * step)
        return trips + 1, new, abs(step).max(), total, step

    zeros = ad.zeros_like(x)
    initial = [0, zeros, ad.ones((), "float64"), zeros, None]
    return ad.while_loop(lambda trips, z, change, *_: change > tolerance, body, initial)


def test_a_loop_agrees_with_pytorch():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    arrays = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)) / 4
    x, w = (torch.tensor(a, requires_grad=True) for a in arrays)
    z, total, trips = torch.zeros_like(x), 0, 0
    while not trips or step.abs().max() > 1e-4:  # noqa: F821
        step = torch.tanh(z @ w + x) - z
        z, total, trips = z + step, total + (step if step.sum() > 0 else -2 * step), trips + 1
    expected = torch.autograd.grad((z * total + step).sum(), (x, w))
    for fn in (solve, ad.to_static(solve)):
        leaves = samples.leaves(arrays)
        count, z, _, total, last = fn(*leaves, 1e-4)
        assert count.item() == trips > 3
        for actual, wanted in zip(ad.grad((z * total + last).sum(), leaves), expected):
            np.testing.assert_allclose(actual.numpy(), wanted.numpy(), 1e-10)


@pytest.mark.parametrize("mesh_name", layouts.MESHES)
def test_data_decides_the_trips_on_any_layout(mesh_name):
    rng = np.random.default_rng(1)
    arrays = rng.normal(size=(5, 2)), rng.normal(size=(2, 2)) / 4
    tolerances = [ad.to_tensor(each) for each in (0.5, 0.01)]
    expected = [solve(*samples.leaves(arrays), each) for each in tolerances]
    assert expected[0][0].item() < expected[1][0].item()

    def main():
        mesh, rng = ad.ProcessMesh(layouts.MESHES[mesh_name]), samples.generator(mesh_name)
        for _ in range(2):
            placements = [layouts.random_placements(rng, mesh.ndim, 2) for _ in arrays]
            x, w = (
                layouts.place(rng, a, mesh, p, stop_gradient=False)
                for a, p in zip(arrays, placements)
            )
            program = ad.to_static(solve).program(x, w, tolerances[0])
            for tolerance, plain in zip(tolerances, expected):
                trips, z, *_ = check(solve, program, x, w, tolerance)
                assert trips.item() == plain[0].item()
                if layouts.coordinate(mesh) is not None:
                    np.testing.assert_allclose(z.numpy(), plain[1].numpy(), 1e-10)

    ad.testing.simulate(main, layouts.world_size(layouts.MESHES[mesh_name]))


@MODES
def test_all_ranks_agree_on_a_predicate_whatever_its_layout(wrap):
    def main():
        mesh, rank = ad.ProcessMesh([3, 0, 2]), ad.get_rank()
        choose = wrap(lambda p: ad.cond(p, lambda: ad.ones(()), lambda: ad.zeros(())))
        predicates = [
            ad.from_local([rank == 2], mesh, [Partial(kind)], shape=(1,))
            for kind in (ReduceType.kRedAny, ReduceType.kRedAll)
        ]
        predicates.append(ad.from_local([{3: 2, 0: -3}.get(rank, 1)], mesh, [Partial()], shape=1))
        predicates.append(ad.shard_tensor([True], mesh, [Shard(0)]))
        return [choose(p).item() for p in predicates]

    assert ad.testing.simulate(main, 4) == [[1, 0, 0, 1]] * 4


@MODES
def test_sub_meshes_make_their_own_numbers_of_trips(wrap):
    def main():
        mesh = ad.init_mesh(dp=2, tp=2)["tp"]
        x = ad.full(4, 1.0 + 7 * (ad.get_rank() // 2), mesh=mesh, placements=[Shard(0)])
        count = wrap(
            lambda x: ad.while_loop(lambda i, x: x.sum() < 64, lambda i, x: (i + 1, x * 2), [0, x])
        )
        return count(x)[0].item()

    assert ad.testing.simulate(main, 4) == [4, 4, 1, 1]


def test_loops_nest_and_draw_as_eager_does():
    def fn(x, n):
        def outer(i, x):
            inner = lambda j, y: (j + 1, F.dropout(y, 0.2) + ad.sin(x))  # noqa: E731
            return i + 1, ad.while_loop(lambda j, y: j < i, inner, [0, x])[1] / 2

        return ad.while_loop(lambda i, x: i < n, outer, [0, x])[1] + ad.rand(x.shape)

    static, (x,) = ad.to_static(fn), samples.leaves([np.linspace(1, 2, 20)])
    for n in (0, 1, 4):
        check(fn, static, x, ad.to_tensor(n))


def test_a_need_for_gradients_spreads_from_variable_to_variable():
    def fn(x, n):
        def body(i, a, b, c):
            return i + 1, a + x, b + a, c + b

        zeros = ad.zeros(3, "float64")
        return ad.while_loop(lambda i, *_: i < n, body, [0, zeros, zeros, zeros])

    static, (x,) = ad.to_static(fn), samples.leaves([np.arange(3.0)])
    for n in range(5):
        _, *sums = check(fn, static, x, ad.to_tensor(n))
        assert [each.requires_grad for each in sums] == [n > 0, n > 1, n > 2]
    assert ad.grad(static(x, ad.to_tensor(4))[3].sum(), x)[0].tolist() == [4, 4, 4]


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_a_none_variable_takes_its_type_from_the_body(stop_gradient, tmp_path):
    def fn(x):
        return ad.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, x.T * 2), [0, None])[1]

    def main():
        where = {"mesh": ad.init_mesh(x=3), "placements": [Shard(0)]}
        x = ad.randn((5, 2), "float64", stop_gradient=stop_gradient, **where)
        program = ad.to_static(fn).program(x)
        program.save(tmp_path)
        kind = "float64[2, 5] [Shard(1)]" + ("" if stop_gradient else " stop_gradient=False")
        for each in (program, program.clone(), ad.load_program(tmp_path)):
            (h,) = check(fn, each, x)
            assert (h.shape, h.placements, h.stop_gradient) == ((2, 5), [Shard(1)], stop_gradient)
            assert str(each) == str(program)
            assert f"{kind} = unassigned(name='h')" in str(each)
            assert str(each).count(f"{kind} = argument h") == 2
            assert f"{kind} = while_loop(" in str(each)

    ad.testing.simulate(main, 3)


def test_a_none_variable_can_be_read_after_the_first_trip():
    def fn(x, first):
        def body(i, h):
            h = ad.cond(i > first, lambda: h * x, lambda: x + 1)
            return i + 1, ad.cond(i == 2, lambda: -h, lambda: h)

        return ad.while_loop(lambda i, h: i < 4, body, [0, None])[1]

    static, (x,) = ad.to_static(fn), samples.leaves([np.array([2.0, 3.0])])
    assert check(fn, static, x, ad.to_tensor(0))[0].tolist() == [-24, -108]
    for each in (fn, static):
        with pytest.raises(RuntimeError, match="variable 'h' starts as None"):
            each(x, ad.to_tensor(-1))


@MODES
def test_a_none_variable_may_stay_unassigned_through_branches_and_inner_loops(wrap):
    @wrap
    def search(target):
        def inner(j, found):
            return j + 1, ad.cond(j * j == target, lambda: j, lambda: found)

        def outer(i, found):
            return ad.while_loop(lambda j, _: j < i + 2, inner, [i, found])

        return ad.while_loop(lambda i, found: i < 6, outer, [0, None])[1]

    assert search(ad.to_tensor(9)).item() == 3
    with pytest.raises(RuntimeError, match="variable 'found'"):
        search(ad.to_tensor(10)).item()


@MODES
def test_reading_a_none_variable_too_early_names_it(wrap):
    def run(test, body, then=lambda h: h):
        return wrap(lambda n: then(ad.while_loop(test, body, [n, None])[1]))(ad.to_tensor(0))

    def assign(i, state):
        return i + 1, i * 2

    for attempt in [
        lambda: run(lambda i, h: i < 2, lambda i, state: (i + 1, state + 1)),
        lambda: run(lambda i, h: i < 2, lambda i, state: (i, ad.cond(i < 9, state.sum, lambda: i))),
        lambda: run(lambda i, h: h < 2, assign),
        lambda: run(lambda i, h: i < 0, assign).numpy(),
        lambda: run(lambda i, h: i < 0, assign).shape,
        lambda: run(lambda i, h: i < 0, assign, lambda h: h + 1),
        lambda: run(lambda i, h: i < 2, lambda i, state: (i + 1, state)) * 2,
    ]:
        with pytest.raises(RuntimeError, match="variable 'state' starts as None"):
            attempt()


@MODES
def test_a_changed_layout_is_resharded_back(wrap):
    def main():
        mesh = ad.init_mesh(x=3)

        def body(i, x, plain):
            assert (x.placements, plain.placements) == ([Shard(0)], None)
            return i + 1, ad.reshard(x + 1, mesh, [Shard(1)]), plain + x

        x = ad.zeros((4, 2), mesh=mesh, placements=[Shard(0)])
        loop = wrap(lambda x: ad.while_loop(lambda i, *_: i < 3, body, [0, x, ad.zeros((4, 2))]))
        _, x, plain = loop(x)
        assert (x.placements, plain.placements) == ([Shard(0)], None)
        assert (x.tolist(), plain.tolist()) == ([[3, 3]] * 4,) * 2

    ad.testing.simulate(main, 3)


@MODES
def test_a_body_may_change_its_variables_in_place(wrap):
    def body(i, row):
        row[0] += i
        i += 1
        return i, row

    start, row = ad.to_tensor(1), ad.zeros(2)
    results = wrap(lambda *xs: ad.while_loop(lambda i, _: i < 4, body, xs))(start, row)
    assert [x.tolist() for x in (*results, start, row)] == [4, [6, 0], 1, [0, 0]]


@MODES
@pytest.mark.parametrize(
    ("test", "body", "error", "words"),
    [
        (None, lambda x: x[:2], ValueError, r"'x' is float32\[3\], but .* float32\[2\]"),
        (None, lambda x: x.astype("float64"), ValueError, r"'x' is float32\[3\], but .* float64"),
        (None, lambda x: (x, x), ValueError, "returned 2 values for the 1 variables x"),
        (None, lambda x: None, TypeError, "variable 'x' got a NoneType"),
        (lambda x: x < 9, lambda x: x + 1, ValueError, r"shape \(3,\), not one element"),
        (lambda x: None, lambda x: x + 1, TypeError, "the predicate is None"),
    ],
)
def test_a_bad_loop_is_refused(wrap, test, body, error, words):
    with pytest.raises(error, match=words):
        wrap(lambda x: ad.while_loop(test or (lambda x: x.sum() < 9), body, [x]))(ad.ones(3))


def test_only_the_chosen_branch_runs_and_gets_a_gradient():
    def fn(x, w, ids):
        return ad.cond(ids.max() < 3, lambda: F.embedding(ids, w).sum(), lambda: x.detach().sum())

    static, (x, w) = ad.to_static(fn), samples.leaves([np.ones(2), np.ones((3, 2))])
    for ids in ([0, 2], [0, 7]):
        (result,) = check(fn, static, x, w, ad.to_tensor(ids))
        assert result.stop_gradient == (7 in ids)


def test_captured_branches_lie_as_the_true_one_does():
    def main():
        mesh = ad.init_mesh(x=3)
        x = ad.arange(5, mesh=mesh, placements=[Shard(0)])
        fn = ad.to_static(
            lambda p: ad.cond(
                p, lambda: {"y": x}, lambda: {"y": ad.reshard(-x, mesh, [Replicate()])}
            )
        )
        y = fn(ad.to_tensor(False))["y"]
        assert (y.placements, y.tolist()) == ([Shard(0)], [0, -1, -2, -3, -4])

    ad.testing.simulate(main, 3)


def test_captured_branches_must_agree_and_keep_to_themselves():
    kept = []

    def change(x):
        x += 1

    for fn, error, words in [
        (lambda x: ad.cond(x[0], lambda: x, lambda: x[:1]), ValueError, "shape and dtype"),
        (lambda x: ad.cond(x[0], lambda: x, lambda: (x, x)), ValueError, r"\(tensor, tensor\)"),
        (lambda x: ad.cond(x[0], lambda: 1, lambda: 2), ValueError, "returned 1 and false_fn 2"),
        (lambda x: ad.cond(x[0], lambda: change(x), lambda: None), RuntimeError, "x = x \\+ y"),
        (
            lambda x: ad.cond(x[0], lambda: kept.append(-x), lambda: kept[0] * 2),
            RuntimeError,
            "outside the function, loop body or branch",
        ),
    ]:
        with pytest.raises(error, match=words):
            ad.to_static(fn)(ad.ones(2))


def test_nesting_is_limited(tmp_path):
    def nest(x, depth):
        return ad.cond(x > 0, lambda: nest(x + 1, depth - 1), lambda: x) if depth else x

    static, x = ad.to_static(nest), ad.ones(())
    static.program(x, MAX_DEPTH).save(tmp_path)
    assert ad.load_program(tmp_path)(x, MAX_DEPTH).item() == 1 + MAX_DEPTH
    with pytest.raises(ValueError, match="nest more than 16 deep"):
        static(x, MAX_DEPTH + 1)


def test_changing_the_result_of_cond_spares_what_the_branch_passed_through():
    def fn(x):
        y = ad.cond(x > 0, lambda: x, lambda: -x)
        y += 1
        return x + y

    assert [each(ad.ones(())).item() for each in (fn, ad.to_static(fn))] == [3, 3]


def test_a_captured_loop_that_could_never_end_is_refused():
    trips = iter(range(3))

    def fn(x):
        return ad.while_loop(lambda x: next(trips) < 2, lambda x: x + 1, [x])

    with pytest.raises(ValueError, match="would never end"):
        ad.to_static(fn)(ad.ones(()))
