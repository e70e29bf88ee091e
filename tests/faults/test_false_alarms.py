"""Correct programs in which ranks differ in ways that must not matter."""

import gc
import itertools

import numpy as np
import pytest

import autodist as ad
from autodist import Replicate, Shard, nn
from autodist.debug import CommDebugMode
from autodist.layout.spec import placed_spec
from autodist.parallel import fully_shard, parallelize, shard_optimizer
from autodist.plan.route import route
from autodist.plan.stages import AllReduce, Exchange
from autodist.plan.staging import stages_of
from autodist.testing import simulate
from tests.support import jobs, layouts

X, W = np.arange(8.0).reshape(4, 2), np.arange(6.0).reshape(3, 2)
SLOPE = np.tile(X.sum(0), (3, 1))


def batch_and_weight():
    mesh = ad.init_mesh(dp=-1)
    w = ad.shard_tensor(W, mesh, [Replicate()], stop_gradient=False)
    return ad.shard_tensor(X, mesh, [Shard(0)]), w


def test_terms_that_only_some_ranks_must_fetch_add_up_in_one_order():
    def main():
        mesh = ad.init_mesh(a=2, b=2)
        w = ad.shard_tensor([1.0], mesh, [Shard(0), Replicate()], stop_gradient=False)
        whole = ad.reshard(w, mesh, [Replicate(), Replicate()])
        cut = ad.reshard(whole, mesh, [Shard(0), Shard(0)])
        (ad.sin(whole).sum() + ad.sin(cut).sum()).backward()
        return w.grad.item()

    assert simulate(main, 4) == pytest.approx([2 * np.cos(1)] * 4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 2)])
def test_a_route_says_of_every_rank_what_its_stages_do(shape):
    with ad.debug.fake_world(6):
        mesh = ad.init_mesh(a=2, b=3)
    words = ["R", "P", "S0", "S1", "S0.1"]
    specs = [
        placed_spec(shape, ad.float32, mesh, layouts.parse(" ".join(pair)), "")
        for pair in itertools.product(words, words)
    ]
    for source, target in itertools.product(specs, specs):
        way = route(source, target)
        for rank in range(6):
            stages = stages_of(source, target, rank)
            sent = [each for each in stages if isinstance(each, AllReduce | Exchange)]
            assert way.sends or not sent
            if way.bucket is not None and sent:
                assert sent == stages[-1:] and sent[0].name == way.bucket.split()[0]


CHAINS = {
    "a transpose": lambda w: w.T,
    "a reshard": lambda w: ad.reshard(w, w.process_mesh, [Replicate()]).T,
    "a scaled slice": lambda w: 1 * w[:].T,
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_hook_on_one_rank_sees_the_reduced_gradient_and_adds_no_traffic(chain):
    def main(watcher):
        (x, w), seen = batch_and_weight(), []
        v = CHAINS[chain](w)
        if ad.get_rank() == watcher:
            v.register_hook(lambda g: seen.append(g.numpy()))
        with CommDebugMode() as comm:
            (x @ v).sum().backward()
        np.testing.assert_array_equal(w.grad.numpy(), SLOPE)
        np.testing.assert_array_equal(seen, [SLOPE.T] * (ad.get_rank() == watcher))
        return comm.get_comm_counts(), comm.get_comm_bytes()

    assert simulate(lambda: main(0), 2) == simulate(lambda: main(None), 2)


@pytest.mark.parametrize("late", [False, True])
def test_a_hook_on_one_rank_sees_each_backward_of_an_accumulation(late):
    def main():
        (x, w), seen = batch_and_weight(), []
        for number, block in enumerate([ad.no_sync(), ad.autocast(None)]):
            if ad.get_rank() == 0 and number == late:
                w.register_hook(lambda g: seen.append(g.numpy()))
            with block:
                (x @ w.T).sum().backward()
        np.testing.assert_array_equal(w.grad.numpy(), 2 * SLOPE)
        return seen

    np.testing.assert_array_equal(simulate(main, 2)[0], [SLOPE] * (2 - late))


def test_a_hook_that_changes_the_gradient_on_one_rank_is_still_reported():
    def main():
        x, w = batch_and_weight()
        if ad.get_rank() == 0:
            w.register_hook(lambda g: 2 * g)
        (x @ w.T).sum().backward()
        (x * w.grad[0]).sum()

    with pytest.raises(RuntimeError, match="hook"):
        simulate(main, 2)


def test_a_backward_that_sends_nothing_can_run_on_one_rank_alone():
    def main():
        _, w = batch_and_weight()
        if ad.get_rank() == 1:
            return ad.grad((w.T * w.T).sum(), w)[0].tolist()

    assert simulate(main, 2) == [None, (2 * W).tolist()]


@pytest.mark.parametrize("cycle", [False, True])
def test_a_leaf_may_die_on_one_rank_before_backward(cycle):
    def main():
        x, w = batch_and_weight()
        holder = [ad.zeros(3, "float64", mesh=x.process_mesh, stop_gradient=False)]
        loss = (x @ w.T + holder[0]).sum()
        holder += [holder] * cycle
        if ad.get_rank() == 1:
            del holder
            gc.collect(1)
        loss.backward()
        return w.grad.tolist()

    assert simulate(main, 2) == [SLOPE.tolist()] * 2


def test_one_rank_may_keep_an_output_of_a_fully_sharded_model():
    class Model(nn.Module):
        def __init__(self):
            self.a, self.aux, self.b = (nn.Linear(2, 2) for _ in range(3))

        def forward(self, x):
            h = self.a(x)
            kept.append(self.aux(h)) if ad.get_rank() == 0 else self.aux(h)
            return self.b(h)

    def main():
        x, _ = batch_and_weight()
        model = fully_shard(parallelize(Model(), x.process_mesh), "dp")
        for _ in range(2):
            model(x.astype("float32")).sum().backward()
        return model.a.weight.grad.numpy()

    kept = []
    np.testing.assert_allclose(simulate(main, 2)[1], simulate(main, 1)[0], 1e-6)


@pytest.mark.parametrize("kind", [ad.optim.AdamW, ad.optim.SGD, ad.optim.Muon])
def test_ranks_may_list_parameters_in_different_orders(kind):
    def main():
        mesh = ad.init_mesh(dp=-1)
        layers = [nn.Linear(4, n, bias=kind is not ad.optim.Muon) for n in (4, 4, 2)]
        model = nn.Sequential(*(parallelize(layer, mesh) for layer in layers))
        listed = list(model.parameters())[:: -1 if ad.get_rank() else 1]
        optimizer = shard_optimizer(kind(listed, lr=0.1), "dp")
        for _ in range(2):
            model(ad.randn((4, 4), mesh=mesh, placements=[Shard(0)])).sum().backward()
            nn.utils.clip_grad_norm_(listed, 1)
            optimizer.step()
        return np.concatenate([p.numpy().ravel() for p in model.parameters()])

    np.testing.assert_allclose(simulate(main, 2)[1], simulate(main, 1)[0], atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_recompute_knows_host_data_by_its_content_with_the_guard_off(ranks, monkeypatch):
    def main():
        v, weights = ad.to_tensor([1.0, 2.0], stop_gradient=False), np.array([3.0, 4.0])
        ad.recompute(lambda v: (v * weights).sum(), v).backward()
        loss = ad.recompute(lambda v: (v * weights).sum(), v)
        weights[0] = 5
        with pytest.raises(RuntimeError, match="computed something else"):
            loss.backward()
        return v.grad.tolist()

    monkeypatch.setenv("AUTODIST_CHECK", "0")
    assert simulate(main, ranks) == [[3, 4]] * ranks


def outlast_the_tags():
    """Rank 1 comes late to each exchange, so it never waits, and never looks at the prefetch."""
    import time

    from autodist.comm import channel

    channel._NUMBERS, usual = 16, channel._NUMBERS
    mesh = ad.init_mesh(dp=2)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(64, 64, bias=False))
    fully_shard(parallelize(model, mesh), "dp")
    values = ad.arange(4096.0, mesh=mesh, placements=[Shard(0)])
    for small in range(14, 18):
        model[0](ad.ones((1, 2)))
        for _ in range(small):
            time.sleep(0.003 * ad.get_rank())
            ad.barrier()
        time.sleep(0.003 * ad.get_rank())
        np.testing.assert_array_equal(values.numpy(), np.arange(4096))
    channel._NUMBERS = usual


@pytest.mark.mpi
def test_a_forgotten_prefetch_is_not_taken_for_a_later_message():
    jobs.call_on(2, [outlast_the_tags]).ok()
