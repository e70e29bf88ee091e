"""A captured function does what the eager one does, or says why it cannot."""

import copy
import gc
import tracemalloc
import weakref
from collections import UserDict, deque, namedtuple
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard, nn
from autodist.core.context import current, setting
from autodist.core.rng import Excerpt
from autodist.nn import functional as F
from autodist.transforms.capture.static import MAX_PROGRAMS
from tests.capture.comparing import assert_same, check
from tests.support import layouts, samples

RATE = 2.0


def counted(fn):
    """`to_static(fn)`, and a list that grows with each trace."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(1)
        return fn(*args, **kwargs)

    return ad.to_static(traced), traces


def leaf(*shape, seed=0):
    return ad.to_tensor(np.random.default_rng(seed).normal(size=shape), stop_gradient=False)


@pytest.mark.parametrize("mesh_name", layouts.MESHES)
def test_values_layouts_gradients_and_collectives_are_eagers(mesh_name):
    def fn(x, w, scale):
        hidden = F.dropout(ad.tanh(x @ w) * scale, 0.3)
        with ad.no_grad():
            top = hidden.max(0)
        hidden[1] = top
        noise = ad.randn(hidden.shape, "float64")
        return ad.softmax(hidden + noise, 0).T[::-1], (hidden * top).mean(), top, x.detach()

    def main():
        mesh, rng = ad.ProcessMesh(layouts.MESHES[mesh_name]), samples.generator(mesh_name)
        for _ in range(4):
            x, w = (
                layouts.place(
                    rng,
                    rng.normal(size=shape),
                    mesh,
                    layouts.random_placements(rng, mesh.ndim, 2),
                    stop_gradient=False,
                )
                for shape in [(5, 2), (2, 7)]
            )
            check(fn, ad.to_static(fn), x, w, 0.5)

    ad.testing.simulate(main, layouts.world_size(layouts.MESHES[mesh_name]))


@pytest.mark.parametrize("scalar", [0, -1, -2, 2.5, True, 1j, 1e40, float("nan"), np.float32(3)])
def test_a_replay_gives_eagers_fingerprint(scalar):
    x = leaf(3)
    assert ad.to_static(lambda x: x * scalar)(x)._fingerprint == (x * scalar)._fingerprint


def test_a_replay_is_differentiable_twice():
    fn, x = lambda x: (ad.tanh(x) * x).sum(), leaf(4)
    assert_same(
        *(
            ad.grad(ad.grad(each(x), x, create_graph=True)[0].sum(), x)[0]
            for each in (ad.to_static(fn), fn)
        )
    )


def test_only_a_new_signature_traces_again():
    def main():
        mesh = ad.init_mesh(x=3)
        fn, traces = counted(lambda x, by=1: x * by)
        calls = [
            lambda: fn(ad.ones((4, 2))),
            lambda: fn(ad.ones((5, 2))),
            lambda: fn(ad.ones((4, 2), "float64")),
            lambda: fn(ad.ones((4, 2), stop_gradient=False)),
            lambda: fn(ad.ones((4, 2), mesh=mesh, placements=[Shard(0)])),
            lambda: fn(ad.ones((4, 2), mesh=mesh, placements=[Shard(1)])),
            lambda: fn(ad.ones((4, 2)), by=1),
            lambda: fn(ad.ones((4, 2)), by=1.0),
            lambda: fn(ad.ones((4, 2)), by=ad.ones(())),
            ad.no_grad()(lambda: fn(ad.ones((4, 2), stop_gradient=False))),
            ad.autocast("bfloat16")(lambda: fn(ad.ones((4, 2)))),
        ]
        for count, call in enumerate(calls, 1):
            call()
            assert len(traces) == count
        for call in calls:
            call()
        assert len(traces) == len(calls)

    ad.testing.simulate(main, 3)


def test_the_cache_drops_the_program_used_longest_ago():
    fn, traces = counted(lambda x: x + 1)
    second = weakref.ref(fn.program(ad.ones(2)))
    for length in range(3, MAX_PROGRAMS + 3):
        fn(ad.ones(1)), fn(ad.ones(length))
    assert len(traces) == MAX_PROGRAMS + 2 and second() is None


def test_one_static_function_serves_every_simulated_rank():
    fn = ad.to_static(lambda x: x.sum())

    def main():
        return fn(ad.arange(7, mesh=ad.init_mesh(x=-1), placements=[Shard(0)])).item()

    assert ad.testing.simulate(main, 3) + ad.testing.simulate(main, 2) == [21] * 5


def test_training_a_captured_module_follows_eager():
    def curve(wrap):
        ad.seed(3)
        model = wrap(nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1)))
        optimizer, losses = ad.optim.AdamW(model.parameters(), lr=0.1), []
        for step in range(6):
            model.train(step != 3)
            loss = (model(ad.randn((5, 3))) ** 2).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert curve(ad.to_static) == curve(lambda model: model)


def test_changed_python_state_is_never_replayed(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    shift, table, options, x = ad.ones(3), np.ones(3), {"power": 1}, ad.ones((8, 3))

    def helper(y):
        return y * RATE

    def fn(x):
        return (helper(model(x)) + shift + table) ** options["power"]

    static = ad.to_static(fn)
    changes = [
        model.eval,
        lambda: setattr(model[0], "bias", nn.Parameter(ad.ones(3))),
        lambda: model.append(nn.GELU()),
        lambda: model.register_forward_hook(lambda module, args, y: -y),
        lambda: model.requires_grad_(False),
        lambda: model.load_state_dict({"0.bias": np.zeros(3)}, strict=False),
        lambda: ad.parallel.parallelize(model, ad.init_mesh(x=1)),
        lambda: monkeypatch.setitem(globals(), "RATE", 3.0),
        lambda: table.fill(5),
        lambda: options.update(power=2),
    ]
    for change in changes:
        check(fn, static, x)
        change()
    check(fn, static, x)
    shift = ad.zeros(3)
    check(fn, static, x)


def test_a_method_is_captured_for_each_instance():
    class Scale(nn.Module):
        def __init__(self, by):
            self.by = nn.Parameter(by)

        @ad.to_static
        def forward(self, x):
            return x * self.by

    first, x = Scale(2.0), ad.ones(())
    assert [first(x).item(), Scale(3.0)(x).item(), first.forward.program(x)(x).item()] == [2, 3, 2]
    twin = copy.deepcopy(first)
    nn.init.zeros_(twin.by)
    assert [first(x).item(), twin(x).item()] == [2, 0]


def test_keywords_keep_their_order_and_a_program_takes_them_in_any():
    fn = ad.to_static(lambda **parts: ad.concat(list(parts.values())))
    one, two = ad.ones(1), ad.full(1, 2.0)
    assert [fn(b=two, a=one).tolist(), fn(a=one, b=two).tolist()] == [[2, 1], [1, 2]]
    assert fn.program(b=two, a=one)(a=one, b=two).tolist() == [2, 1]


def test_a_replay_never_warns_about_data():
    assert ad.to_static(lambda x: ad.log(x) / x)(ad.zeros(2)).tolist() == [-np.inf] * 2


def test_recompute_works_on_either_side_of_to_static():
    def fn(x):
        return F.dropout(ad.tanh(x * x), 0.5)

    static = ad.to_static(fn)
    check(fn, lambda x: ad.recompute(static, x), leaf(9))
    check(fn, ad.to_static(lambda x: ad.recompute(fn, x)), leaf(9))


def test_arrays_are_inputs_and_structures_come_back():
    Pair = namedtuple("Pair", "low high")
    fn, traces = counted(lambda batch: {"range": Pair(batch["x"].min(), [batch["x"].max(), None])})
    for values in ([1, 5], [7, 2]):
        low, (high, nothing) = pair = fn({"x": np.array(values)})["range"]
        assert (type(pair), low.item(), high.item(), nothing) == (Pair, *sorted(values), None)
    assert len(traces) == 1


def test_random_draws_follow_the_stream():
    def fn(x):
        with ad.fork_rng():
            ad.seed(11)
            fixed = ad.rand(x.shape)
        return F.dropout(x, 0.5), fixed, ad.randint(0, 1000, x.shape)

    static, x = ad.to_static(fn), leaf(4, 50)
    static.program(x)
    for rows_before in (0, 4):
        with setting(excerpt=lambda shape, start=rows_before: Excerpt(0, start, 8)):
            check(fn, static, x)
    first, second = static(x), static(x)
    assert first[0].tolist() != second[0].tolist() and first[1].tolist() == second[1].tolist()


def test_changes_in_place_reach_arguments_and_buffers_but_not_constants():
    def run(wrap):
        total, x = ad.zeros(2), ad.ones(2)

        def fn(x):
            nonlocal total
            fresh = ad.to_tensor([1.0, 2.0])
            x *= 2
            fresh += x
            total += fresh
            return fresh

        fn = wrap(fn)
        return [fn(x).tolist() for _ in range(3)], total.tolist(), x.tolist()

    assert run(ad.to_static) == run(lambda fn: fn)


def test_a_returned_constant_can_be_changed_freely():
    fn = ad.to_static(lambda: ad.to_tensor([1, 2]))
    fn()[0] = 9
    assert fn().tolist() == [1, 2]


def test_stop_gradient_set_inside_is_kept(tmp_path):
    def fn(x):
        cut = x * 2
        cut.stop_gradient = True
        return cut * x, cut, ad.zeros(3, stop_gradient=False)

    check(fn, ad.to_static(fn), leaf(3))
    ad.to_static(fn).program(leaf(3)).save(tmp_path)
    check(fn, ad.load_program(tmp_path), leaf(3))


def test_captured_functions_and_programs_nest():
    w = leaf(3, seed=1)

    def inner(x):
        return ad.while_loop(lambda y: y.sum() < 9, lambda y: F.dropout(y, 0.1) + w * w, [x])[0]

    static = ad.to_static(inner)
    program = static.program(leaf(3))
    outer = ad.to_static(lambda x: program(static(x) - 5))
    check(lambda x: inner(inner(x) - 5), outer, leaf(3), extra=[w])


def test_observers_see_each_replayed_op():
    fn, x, seen = ad.to_static(lambda x: ad.tanh(x) + 1), leaf(3), []
    fn(x)
    current().op_observers.append(lambda step, *_: seen.append(step.op.name))
    try:
        fn(x)
    finally:
        current().op_observers.pop()
    assert seen == ["tanh", "add"]


def test_a_replay_frees_each_value_after_its_last_use():
    def fn(x):
        for _ in range(30):
            x = x + 1
        return x

    static, x = ad.to_static(fn), ad.ones(2**18, device="cpu")
    static(x)
    gc.disable()
    tracemalloc.start()
    static(x)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.enable()
    assert left < 2**18 and peak < 2.5 * 2**20


def test_a_program_prints_layouts_and_collectives():
    def main():
        mesh = ad.init_mesh(dp=2, tp=3)
        layer = ad.parallel.parallelize(
            nn.Sequential(nn.Linear(6, 4, bias=False)), mesh, {"0": ad.parallel.RowwiseParallel()}
        )
        x = ad.ones((5, 6), mesh=mesh, placements=[Shard(0), Shard(1)])
        return str(ad.to_static(layer).program(x)).splitlines()[2:]

    assert ad.testing.simulate(main, 6)[0] == [
        "  %0: float32[5, 6] [Shard(0), Shard(1)] = input",
        "  %1: float32[4, 6] [Replicate(), Shard(1)] stop_gradient=False = argument 0.weight",
        "  %2: float32[5, 4] [Shard(0), Partial()] stop_gradient=False = linear(%0, %1, None)",
        "  %3: float32[5, 4] [Shard(0), Replicate()] stop_gradient=False = reshard(%2)"
        "  # all_reduce over tp",
        "  return %3",
    ]


def test_a_clone_has_tensors_of_its_own():
    layer, x = nn.Linear(3, 2), ad.ones((1, 3))
    program = ad.to_static(layer).program(x)
    twin, before = program.clone(), layer(x).tolist()
    twin(x).sum().backward()
    assert layer.weight.grad is None and twin.state_dict()["weight"].grad.tolist() == [[1] * 3] * 2
    ad.optim.AdamW(twin.parameters(), lr=1).step()
    after = twin(x).tolist()
    assert program(x).tolist() == before != after
    nn.init.zeros_(layer.weight)
    assert twin(x).tolist() == after and program(x).tolist() == [layer.bias.tolist()]


def test_a_program_refuses_other_arguments():
    def main():
        mesh = ad.init_mesh(x=2)
        x = ad.ones(4, mesh=mesh, placements=[Shard(0)])
        program = ad.to_static(lambda x, by: x * by).program(x, 2)
        for arguments, error, words in [
            ((x, 3), TypeError, r"traced for \(\(tensor, 2\)"),
            ((x,), TypeError, "traced for"),
            ((x[:3], 2), ValueError, r"input 0 is float32\[3\]"),
            ((ad.reshard(x, mesh, [Partial()]), 2), ValueError, r"traced as float32\[4\] \[Shard"),
            ((ad.shard_tensor(x, mesh, [Shard(0)], stop_gradient=False), 2), ValueError, "detach"),
        ]:
            with pytest.raises(error, match=words):
                program(*arguments)

    ad.testing.simulate(main, 2)


@pytest.mark.parametrize(
    "read",
    [bool, int, float, np.asarray, ad.Tensor.item, ad.Tensor.tolist, lambda x: f"{x:.2f}"],
)
def test_reading_a_value_points_to_cond_and_while_loop(read):
    outside = ad.ones(())
    for fn in (lambda x: read(x + 1), lambda x: read(outside)):
        with pytest.raises(RuntimeError, match=r"cond\(.*while_loop\("):
            ad.to_static(fn)(ad.ones(()))
    assert (outside + 1).item() == 2


def test_what_cannot_be_captured_raises_and_changes_nothing():
    w, buffer, mesh = leaf(3), ad.ones(3), ad.init_mesh(x=1)
    (w * w).sum().backward()
    optimizer = ad.optim.AdamW([w])
    optimizer.step()
    before = w.tolist()

    def write_then_fail(x):
        buffer[0] = 5
        return x.item()

    for fn, error, words in [
        (lambda x: (x * w).sum().backward(), RuntimeError, "differentiate its result outside"),
        (lambda x: ad.grad((x * w).sum(), w), RuntimeError, "differentiate its result outside"),
        (lambda x: x * w.grad, RuntimeError, "differentiate its result outside"),
        (lambda x: (x * w).register_hook(print), RuntimeError, "gradient hooks"),
        (lambda x: optimizer.step(), RuntimeError, "optimizer's step"),
        (lambda x: x * copy.deepcopy(w), RuntimeError, "would miss its updates"),
        (lambda x: ad.reshard(x, mesh, [Replicate()]).to_local(), RuntimeError, "rank to rank"),
        (lambda x: ad.from_local(x, mesh, [Shard(0)]), RuntimeError, "rank to rank"),
        (lambda x: x[x > 0], RuntimeError, "shape depends on data"),
        (lambda x: {x}, TypeError, "returned a set"),
        (write_then_fail, ValueError, "not one number"),
    ]:
        with pytest.raises(error, match=words):
            ad.to_static(fn)(ad.ones(3))
    assert (w.tolist(), buffer.tolist()) == (before, [1, 1, 1])


def test_a_traced_tensor_cannot_outlive_its_trace():
    kept = []
    ad.to_static(lambda x: kept.append(x * 2))(ad.ones(3))
    for use in (lambda x: x + kept[0], ad.to_static(lambda x: x + kept[0])):
        with pytest.raises(RuntimeError, match="Return it instead of storing it"):
            use(ad.ones(3))


def test_a_captured_module_is_trained_saved_and_switched_by_its_parent(tmp_path):
    def run(wrap):
        ad.seed(1)
        model = wrap(nn.Sequential(wrap(nn.Linear(3, 4)), wrap(nn.Dropout(0.5))))
        model.head = wrap(nn.Linear(4, 1))
        mesh, x = ad.init_mesh(dp=2, tp=2), ad.ones((2, 3))
        ad.parallel.parallelize(model, mesh, {"0": ad.parallel.ColwiseParallel()})
        ad.parallel.fully_shard(model, "dp")
        ad.checkpoint.save(tmp_path, {"head": model.head})
        model(x).sum().backward()
        ad.optim.AdamW(model.parameters(), lr=0.1).step()
        ad.checkpoint.load(tmp_path, {"head": model.head})
        model[1].p = 0.25
        outputs = [model(x), model.eval()(x), copy.deepcopy(model)(x)]
        return [(y.tolist(), y.placements) for y in outputs], list(model.state_dict())

    eager = ad.testing.simulate(lambda: run(lambda module: module), 4)
    assert ad.testing.simulate(lambda: run(ad.to_static), 4) == eager and len(eager[0][1]) == 4


def test_state_is_watched_in_modules_function_attributes_and_other_containers():
    package, queue, flags, table = ModuleType("package"), deque([1], 1), {1}, UserDict(by=1)
    package.config = ModuleType("config")
    package.config.by = 1

    def fn(x):
        return x + package.config.by + queue[0] + max(flags) + table["by"] + fn.by

    fn.by, static = 1, ad.to_static(fn)
    for change in [
        lambda: setattr(package.config, "by", 2),
        lambda: queue.append(2),
        lambda: flags.symmetric_difference_update({1, 2}),
        lambda: table.update(by=2),
        lambda: setattr(static, "by", 2),
    ]:
        before = static(ad.zeros(())).item()
        change()
        assert static(ad.zeros(())).item() == before + 1


def test_state_that_is_rebound_is_never_replayed_stale():
    state, keys = SimpleNamespace(total=ad.zeros(())), []

    def rebind(x):
        state.total = state.total + x
        return state.total

    def append(x):
        keys.append(x)
        return sum(keys)

    for fn in map(ad.to_static, (rebind, append)):
        assert fn(ad.ones(())).item() == 1
        with pytest.raises(RuntimeError, match="Return it instead of storing it"):
            fn(ad.ones(()))

    def assign(x):
        state.total[...] = state.total + x
        state.last = x  # never read, so the second trace is kept

    state.total = ad.zeros(())
    fn, traces = counted(assign)
    for _ in range(4):
        fn(ad.ones(()))
    assert (state.total.item(), len(traces)) == (4, 2)


def test_a_change_to_an_argument_that_a_replay_would_miss_raises():
    def bump(a, b):
        a += 1
        return b * 1

    x = ad.ones(2)
    for fn, args, words in [
        (lambda state: state.update(h=state["h"] + 1), [{"h": x}], "list or dict"),
        (lambda items: items.append(1), [[x]], "list or dict"),
        (lambda x: setattr(x, "stop_gradient", False), [x], "before the call"),
        (bump, [x, x], "another name"),
        (lambda a: bump(a, x), [x], "another name"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=words):
            ad.to_static(fn)(*args)
    assert x.tolist() == [1, 1] and x.stop_gradient


def test_an_argument_that_is_cut_off_stays_so(tmp_path):
    def fn(x):
        y = x * 2
        x.stop_gradient = True
        return y * x

    static = ad.to_static(fn)
    static.program(leaf(3)).save(tmp_path)
    for each in (static, ad.load_program(tmp_path)):
        assert each(x := leaf(3)).requires_grad and x.stop_gradient


def test_an_error_in_a_replay_names_the_users_line():
    with ad.debug.detect_anomaly(), pytest.raises(FloatingPointError, match="test_to_static"):
        ad.to_static(ad.log)(-ad.ones(1))
