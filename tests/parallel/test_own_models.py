"""Models that do what the GPT does not: share modules and buffers, recompute, ignore targets."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import autodist as ad
from autodist import nn
from autodist.debug import CommDebugMode
from autodist.parallel import Pipeline, fully_shard, parallelize, shard_optimizer
from autodist.testing import simulate

F = nn.functional


class Block(nn.Module):
    def __init__(self):
        self.norm, self.linear = nn.LayerNorm(6), nn.Linear(6, 6)

    def branch(self, x):
        return F.dropout(self.linear(self.norm(x)), 0.2)

    def forward(self, x):
        penalty = sum((p * p).sum() for p in self.parameters())
        return x + ad.recompute(self.branch, x) + 0.01 * penalty


class Head(nn.Module):
    def __init__(self, embedding):
        self.embedding = embedding
        self.register_buffer("scale", embedding.scale)

    def forward(self, x):
        return ad.recompute(lambda x: (x * self.scale) @ self.embedding.weight.T, x)


def counted(logits, targets):
    return F.cross_entropy(logits, targets, axis=-1)


LOSSES = {
    "counted": counted,
    "two terms": lambda y, t: counted(y, t) + counted(y[:, :1], t[:, :1]) + (y * y).mean(),
    "recomputed": lambda y, t: ad.recompute(counted, y, t),
    "row by row": lambda y, t: sum(counted(y[i], abs(t[i]) % 11) for i in range(len(y))) / len(y),
}


def gradients(loss_fn, pp=1, zero=False):
    ad.seed(1)
    embedding = nn.Embedding(11, 6)
    embedding.register_buffer("scale", ad.rand((6,)))
    block = Block()
    model = nn.Sequential(embedding, block, Block(), block, Head(embedding))
    mesh = ad.init_mesh(pp=pp, dp=-1)
    parallelize(model, mesh[0])
    if zero:
        fully_shard(model, "dp")
    ids, targets = np.random.default_rng(0).integers(11, size=(2, 7, 4))
    targets[:3] = targets[4, 1:] = -100  # the first microbatch has no target that counts
    ids, targets = (ad.shard_tensor(x, mesh[0], [ad.Shard(0)]) for x in (ids, targets))
    if pp > 1:
        pipeline = Pipeline([model[:3], model[3:]], [mesh[0], mesh[1]], loss_fn, microbatches=3)
        loss = pipeline.step(ids, targets)
    else:
        (loss := loss_fn(model(ids), targets)).backward()
    world = ad.init_mesh(world=-1)
    grads = [ad.reshard(p.grad, world, [ad.Replicate()]).numpy() for p in model.parameters()]
    return np.concatenate([[loss.item()], *(grad.ravel() for grad in grads)])


@pytest.mark.parametrize(
    ("loss", "ranks", "plan"),
    [
        ("counted", 3, {"zero": True}),
        ("counted", 4, {"pp": 2, "zero": True}),
        *((loss, 2, {"pp": 2}) for loss in LOSSES),
    ],
)
def test_a_plan_keeps_the_loss_and_the_gradients(loss, ranks, plan):
    (expected,) = simulate(lambda: gradients(LOSSES[loss]), 1)
    assert np.isfinite(expected).all()
    for found in simulate(lambda: gradients(LOSSES[loss], **plan), ranks):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def two_stages(*stages):
    mesh = ad.init_mesh(pp=2, dp=-1)
    return Pipeline(stages, [mesh[0], mesh[1]], F.mse_loss, microbatches=2)


def test_a_buffer_that_stages_share_may_not_change():
    def main():
        norm = nn.BatchNorm1d(3)
        with pytest.raises(RuntimeError, match="running_mean is shared between stages"):
            two_stages(norm, norm).step(ad.randn((4, 3)), ad.randn((4, 3)))

    simulate(main, 2)


def test_an_optimizer_stays_sharded_when_a_pipeline_moves_its_parameters():
    def main():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        parallelize(model, ad.init_mesh(pp=2, dp=2)[0])
        shard_optimizer(ad.optim.AdamW(model.parameters()), "dp")
        two_stages(*model).step(ad.ones((4, 4)), ad.ones((4, 4)))
        return all(p.grad.placements == [ad.Shard(0)] for p in model.parameters())

    assert all(simulate(main, 4))


def test_a_copy_of_a_fully_sharded_model_gathers_its_own_weights():
    def main():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        twin = copy.deepcopy(fully_shard(parallelize(model, ad.init_mesh(dp=2)), "dp"))
        nn.init.zeros_(twin[1].weight), nn.init.ones_(twin[1].bias)
        with CommDebugMode() as comm:
            y = twin(ad.ones((1, 4)))
        return y.placements == [ad.Replicate()], comm.get_comm_counts(), y.tolist()

    assert simulate(main, 2) == [(True, {"all_gather": 2}, [[1.0] * 4])] * 2


def test_a_copy_of_a_lazy_model_is_lazy_and_has_its_values():
    with ad.fork_rng():
        expected = nn.Linear(512, 512).weight.numpy()
    with nn.lazy_init():
        model = nn.Linear(512, 512)
    tracemalloc.start()
    try:
        twin = copy.deepcopy(model)
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 4
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(twin.weight.numpy(), expected)
    assert type(twin.weight) is nn.Parameter and twin.weight.requires_grad


def test_clipping_is_refused_inside_a_captured_function():
    w = nn.Parameter([1.0])
    with pytest.raises(RuntimeError, match="grad"):
        ad.to_static(lambda x: x * nn.utils.clip_grad_norm_([w], 1))(ad.ones(1))


def test_a_deep_fully_sharded_model_can_be_copied_and_pickled():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    expected = model(ad.ones((1, 1))).tolist()
    fully_shard(parallelize(model, ad.init_mesh(dp=1)), "dp")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(ad.ones((1, 1))).tolist() == expected


def test_a_write_to_a_gathered_weight_is_refused():
    class Decaying(nn.Linear):
        @ad.no_grad()
        def forward(self):
            self.weight[0] = 0

    with pytest.raises(RuntimeError, match=r"writes to Decaying\.weight"):
        fully_shard(parallelize(Decaying(2, 2), ad.init_mesh(dp=1)), "dp")()


def test_a_loss_module_is_trained_on_the_last_stage():
    class Scaled(nn.Module):
        def __init__(self):
            self.scale = nn.Parameter(2.0)

        def forward(self, output, targets):
            return (output * targets).mean() * self.scale

    def main():
        mesh, loss_fn = ad.init_mesh(pp=2, dp=1), Scaled()
        pipeline = Pipeline([nn.ReLU(), nn.ReLU()], [mesh[0], mesh[1]], loss_fn, microbatches=2)
        pipeline.step(ad.full((3,), 3.0), ad.ones(3))
        ad.optim.SGD(loss_fn.parameters(), 0.5).step()
        return pipeline.step(ad.full((3,), 3.0), ad.ones(3)).item()

    assert simulate(main, 2) == pytest.approx([3 * (2 - 0.5 * 3)] * 2)


@pytest.mark.parametrize(
    ("inputs", "loss_fn", "message"),
    [
        (lambda x: ad.ones(3), F.mse_loss, "dim 0 is the batch"),
        (lambda x: x, lambda y, t: (y.sum(), t), "gave shape"),
        (lambda x: x, lambda y, t: None, "gave a NoneType"),
        (lambda x: x, lambda y, t: y - t, "return the mean"),
    ],
)
def test_a_pipeline_refuses_what_it_would_misread(inputs, loss_fn, message):
    pipeline = Pipeline([nn.ReLU()], [ad.init_mesh(dp=1)], loss_fn, microbatches=1)
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline.step(inputs(ad.ones(2)), ad.ones(2))
