"""Pairs of features, each of which must behave inside the other as it does alone."""

import tracemalloc
import weakref

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard, nn
from autodist.core import context
from autodist.debug import CommDebugMode
from autodist.parallel import fully_shard, parallelize, shard_optimizer
from autodist.spellings.sampling_streams import Generator
from autodist.testing import simulate

F = nn.functional


class Cube(ad.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


class NumPyCube(Cube):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return ad.from_local(x.to_local().numpy() ** 3, x.process_mesh, x.placements)


def test_function_and_recompute_work_inside_lazy_init():
    held = []

    def block(x):
        h = ad.sin(x)
        held.append(weakref.ref(h._data))
        return ad.sin(h)

    with nn.lazy_init():
        w = nn.Linear(3, 2).weight
        Cube.apply(w).sum().backward()
        np.testing.assert_allclose(w.grad.numpy(), 3 * w.numpy() ** 2, 1e-6)
        y = ad.recompute(block, w)
        assert held[0]() is None
        slope = np.cos(np.sin(w.numpy())) * np.cos(w.numpy())
        np.testing.assert_allclose(ad.grad(y.sum(), w)[0].numpy(), slope, 1e-6)


def test_a_captured_function_inside_lazy_init_stays_lazy():
    with nn.lazy_init():
        huge = ad.to_static(lambda x: 2 * x)(ad.ones((10**6, 10**6)))
    assert huge.shape == (10**6, 10**6)


STEPS = {
    "in ops": Cube.apply,
    "in NumPy, on parts": NumPyCube.apply,
    "local_map": ad.local_map(lambda part: part**3, [[Shard(0)]]),
}


@pytest.mark.parametrize("name", STEPS)
def test_python_steps_run_inside_to_static_and_only_saving_is_refused(name, tmp_path):
    def main():
        mesh, fn = ad.init_mesh(x=3), ad.to_static(lambda x: STEPS[name](2 * x).sum())
        for values in (np.arange(5.0), np.arange(5.0) - 7):
            x = ad.shard_tensor(values, mesh, [Shard(0)], stop_gradient=False)
            if ad.get_rank() == 1:
                assert "python" in str(fn.program(x))  # tracing sends nothing
            (slope,) = ad.grad(y := fn(x), x, create_graph=True)
            assert y.item() == (8 * values**3).sum() and slope.tolist() == list(24 * values**2)
            assert ad.grad(slope.sum(), x)[0].tolist() == list(48 * values)
            with ad.no_grad():
                assert fn(x).item() == y.item()
        with pytest.raises(TypeError, match="cannot hold Python code"):
            fn.program(x).save(tmp_path)

    simulate(main, 3)


def test_a_python_step_whose_shape_follows_the_data_is_refused_on_replay():
    class Positive(Cube):
        @staticmethod
        def forward(ctx, x):
            return ad.to_tensor(x.numpy()[x.numpy() > 0])

    with pytest.raises(RuntimeError, match="only the values of tensors may depend on data"):
        ad.to_static(Positive.apply)(ad.to_tensor([1.0, -1.0]))


def test_a_parameter_keeps_its_hook_and_its_sharding_through_freezing():
    def main():
        mesh, seen = ad.init_mesh(dp=2), []
        model = parallelize(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), mesh)
        model[0].weight.register_hook(seen.append)
        model[1].requires_grad_(False)
        optimizer = shard_optimizer(ad.optim.AdamW(model[:2].parameters()), "dp")
        optimizer.add_param_group({"params": model[2].parameters()})
        model.requires_grad_(False).requires_grad_(True)
        model(ad.ones((4, 4), mesh=mesh, placements=[Shard(0)])).sum().backward()
        optimizer.step()
        return len(seen), [optimizer.state[layer.weight]["exp_avg"].local_shape for layer in model]

    assert simulate(main, 2) == [(1, [(2, 4)] * 3)] * 2


@pytest.mark.parametrize("recomputed", [False, True])
def test_fully_shard_lowers_only_what_autocast_would(recomputed):
    class Block(nn.Module):
        def __init__(self):
            self.linear = nn.Linear(1, 1, bias=False)
            nn.init.constant_(self.linear.weight, 1.001)

        def work(self, x):
            with ad.autocast(None):
                exact = self.linear(x)
            return ad.concat([exact, self.linear.weight * 1, self.linear(x)])

        def forward(self, x):
            return ad.recompute(self.work, x) if recomputed else self.work(x)

    def main():
        model = fully_shard(parallelize(nn.Sequential(Block()), ad.init_mesh(dp=2)), "dp")
        with ad.autocast("bfloat16"):
            y = model(ad.ones((1, 1), stop_gradient=False))
        y.sum().backward()
        return y.numpy().ravel().tolist(), model[0].linear.weight.grad.item()

    exact = float(np.float32(1.001))
    assert simulate(main, 2) == [([exact, exact, 1.0], 3.0)] * 2


def test_fully_shard_gathers_half_the_bytes_under_autocast():
    def main(dtype):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        model = fully_shard(parallelize(nn.Sequential(*blocks), ad.init_mesh(dp=2)), "dp")
        with CommDebugMode() as comm, ad.autocast(dtype):
            model(ad.ones((1, 8), stop_gradient=False)).sum().backward()
        return comm.get_comm_bytes()

    assert simulate(lambda: (main(None), main("bfloat16")), 2)[0] == (4 * 36 * 4, 4 * 36 * 2)


def test_a_fully_sharded_layer_may_lose_or_replace_a_parameter():
    def main():
        layer = fully_shard(parallelize(nn.Linear(2, 2), ad.init_mesh(dp=2)), "dp")
        layer.bias = None
        np.testing.assert_allclose(layer(ad.eye(2)).numpy(), layer.weight.numpy().T)
        layer.weight = nn.Parameter(ad.eye(2))
        assert layer(ad.ones((1, 2))).tolist() == [[1, 1]]

    simulate(main, 2)


HALVES = np.array([4e4, 4e4, -4e4, -3e4], np.float16)
TOTAL = float(np.float16(HALVES.astype(float).sum()))
PARTIALS = {
    "sum": lambda x: x.sum(),
    "sum of a dim": lambda x: x.reshape(4, 1).sum(axis=0),
    "product": lambda x: x.reshape(1, 4) @ ad.ones((4, 1), "float16"),
    "moved about": lambda x: (-(-x.reshape(4, 1, 1).sum(axis=0)).T).astype("float32"),
    "added": lambda x: (y := x.reshape(4, 1).sum(axis=0)) + y - y,
    "gradient": lambda x: ad.grad(
        x * (w := ad.ones(1, "float16", mesh=x.process_mesh, stop_gradient=False)), w, x * 0 + 1
    )[0],
}


@pytest.mark.parametrize("name", PARTIALS)
def test_the_parts_of_a_float16_value_do_not_overflow(name):
    def main():
        x = ad.shard_tensor(HALVES, ad.init_mesh(x=2), [Shard(0)])
        return PARTIALS[name](x).item()

    assert simulate(main, 2) == [TOTAL] * 2


def test_a_float16_partial_is_float16_to_its_user():
    def main():
        mesh = ad.init_mesh(x=2)
        x = ad.from_local(np.ones(2, np.float16), mesh, [Partial()])
        y = ad.reshard(ad.reshard(x, mesh, [Replicate()]), mesh, [Partial()])
        return [str(each.numpy().dtype) for each in (x, x.to_local(), y)], (x + y).tolist()

    assert simulate(main, 2) == [(["float16"] * 3, [4, 4])] * 2


@pytest.mark.parametrize("captured", [False, True])
def test_a_second_run_changes_no_tensor_and_sees_the_ones_that_the_first_saw(captured):
    class Counting(nn.Module):
        def __init__(self):
            self.register_buffer("rows", ad.zeros(()))

        def forward(self, x):
            self.rows += len(x)
            return ad.sin(x * self.rows)

    module, x = Counting(), ad.zeros(3, stop_gradient=False)
    call = ad.to_static(module) if captured else module
    (ad.recompute(call, x) + ad.recompute(call, x)).sum().backward()
    assert (module.rows.item(), x.grad.tolist()) == (6, [3 + 6] * 3)


def test_a_second_run_sees_modules_as_the_first_did_and_leaves_them_alone():
    class Switch(nn.Module):
        def __init__(self):
            self.on, self.calls, self.scale = True, 0, nn.Parameter(1.0)

        def forward(self, x):
            self.calls += 1
            return ad.sin((2 * x if self.on and self.training else x) * self.scale)

    module, x = Switch(), ad.zeros((), stop_gradient=False)
    first, second = ad.recompute(module, x), ad.recompute(module, x)
    module.eval().on = False
    first.backward()
    assert (x.grad.item(), module.on, module.training, module.calls) == (2, False, False, 2)
    nn.init.constant_(module.scale, 3)
    with pytest.raises(RuntimeError, match="computed something else"):
        second.backward()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("per_call", [0, 1])
def test_recompute_adds_no_gather_to_fully_shard(per_call, dtype):
    def main():
        blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
        fully_shard(parallelize(blocks, ad.init_mesh(dp=2)), "dp")
        x = ad.ones((2, 4), stop_gradient=False)
        with CommDebugMode() as comm, ad.autocast(dtype):
            for block in blocks:
                x = ad.recompute(block, x) if per_call else block(x)
            x.sum().backward()
        return comm.get_comm_counts()["all_gather"]

    assert simulate(main, 2) == [8, 8]


@pytest.mark.parametrize("captured", [False, True])
def test_layers_that_read_one_tensor_share_its_cast(captured):
    layers, x = [nn.Linear(256, 8) for _ in range(3)], ad.ones((4096, 256))

    def heads(x):
        return [layer(x) for layer in layers]

    call = ad.to_static(heads) if captured else heads
    with ad.autocast("bfloat16"):
        call(x)
        tracemalloc.start()
        try:
            outputs = call(x)
            assert 2 <= tracemalloc.get_traced_memory()[0] / 2**20 < 2.5
        finally:
            tracemalloc.stop()
        x += 1
        assert not ad.all(call(x)[0] == outputs[0])


def elements_written(fn):
    sizes = []
    note = [lambda step, operands, outputs: sizes.extend(y.size for y in outputs)]
    with context.observing(op_observers=note):
        fn()
    return sum(sizes)


PIECES = {
    "unstack": ad.unstack,
    "split": lambda x: ad.split(x, len(x)),
    "indexing": lambda x: [x[row] for row in range(len(x))],
}


@pytest.mark.parametrize("name", PIECES)
def test_the_gradient_of_n_pieces_takes_work_in_proportion_to_n(name):
    def work(rows):
        x = ad.ones((rows, 16), stop_gradient=False)
        total = sum(row * number for number, row in enumerate(PIECES[name](x))).sum()
        written = elements_written(total.backward)
        np.testing.assert_array_equal(x.grad.numpy()[:, 0], np.arange(rows))
        return written

    assert work(200) <= 4.1 * work(50)


def test_overlapping_slices_add_up_on_any_layout():
    def slices(x):
        return [x[1:], x[:-1] * 2, x[::2], x[3], x[:, 1:], ad.sin(x[::-1])]

    ad.testing.check_layouts(slices, [np.arange(15.0).reshape(5, 3)])


def test_a_loop_over_too_many_shapes_still_finds_most_of_them(monkeypatch):
    monkeypatch.setattr(context, "_CACHE_ENTRIES", 64)
    cache, hits = context.Context(), 0
    for key in list(range(72)) * 5:
        hits += key in cache.cache
        if key not in cache.cache:
            cache.remember(key, None)
        assert len(cache.cache) <= 64
    assert hits > 72 * 4 / 2


def test_six_hundred_batch_sizes_stay_resolved():
    def main():
        model = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.LayerNorm(2), nn.Linear(2, 2))
        for rows in range(1, 11):
            model(ad.ones((rows, 2))).sum().backward()
        return len(context.current().cache)

    assert 60 * simulate(main, 1)[0] < context._CACHE_ENTRIES / 2


def test_a_python_step_whose_surroundings_change_is_not_replayed():
    def scaled(x):
        for k in (2.0, 3.0):
            x = ad.local_map(lambda part: part * k, [[Shard(0)]])(x)  # noqa: B023
        return x

    x, fn = ad.ones(2, mesh=ad.init_mesh(x=1), placements=[Shard(0)]), ad.to_static(scaled)
    assert fn(x).tolist() == fn(x).tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="changes after its call"):
        fn.program(x)


def test_a_python_step_that_needs_real_values_runs_uncaptured_and_draws_nothing_extra():
    class Root(Cube):
        @staticmethod
        def forward(ctx, x):
            noise = np.random.random()
            return ad.to_tensor(np.linalg.cholesky(x.numpy() - np.eye(2)) + noise)

    np.random.seed(0)
    noise = np.random.random()
    np.random.seed(0)
    np.testing.assert_allclose(
        ad.to_static(Root.apply)(5 * np.eye(2)).numpy(), 2 * np.eye(2) + noise
    )


def test_recompute_keeps_no_earlier_step_through_an_attribute():
    class Noting(nn.Module):
        def forward(self, x):
            self.last = ad.tanh(x)
            return ad.sin(x)

    module, w, kept = Noting(), ad.ones(2, stop_gradient=False), []
    for _ in range(5):
        ad.recompute(module, 2 * w).sum().backward()
        kept.append(weakref.ref(module.last._data))
    assert [each() is None for each in kept[:3]] == [True] * 3


def test_recompute_repeats_a_generators_draws_and_passes_writes_to_its_arguments():
    def noisy(x):
        return x * ad.zeros(3).uniform_(generator=generator)

    generator, x = Generator().manual_seed(1), ad.ones(3, stop_gradient=False)
    y, state = ad.recompute(noisy, x), generator.get_state().tolist()
    assert ad.grad(y.sum(), x)[0].tolist() == y.tolist() and generator.get_state().tolist() == state
    h = 1 * x
    ad.recompute(lambda h: h[:1], h)[0] = 5
    assert h.tolist() == [5, 1, 1]


@pytest.mark.parametrize("zero", [False, True])
def test_a_float16_gradient_overflows_when_it_does_on_one_rank(zero):
    def main():
        mesh = ad.init_mesh(dp=-1)
        layer = parallelize(nn.Linear(2, 1, bias=False), mesh)
        layer = fully_shard(layer, "dp") if zero else layer
        x = ad.shard_tensor([[3e4, 4e4]] * 2 + [[3e4, -4e4]] * 2, mesh, [Shard(0)])
        with ad.autocast("float16"):
            y = layer(x)
        with CommDebugMode() as comm, ad.no_sync():
            y.backward(ad.ones_like(y), retain_graph=True)
        assert not comm.get_total_counts()
        layer.zero_grad()
        y.backward(ad.ones_like(y))
        return layer.weight.grad.tolist()

    assert simulate(main, 1) + simulate(main, 2) == [[[np.inf, 0]]] * 3
