"""The sequence layers, tables and normalised weights train alike under every plan."""

import tracemalloc
from functools import cache

import numpy as np
import pytest

import autodist as ad
from autodist import Replicate, Shard, nn
from autodist.nn import functional as F
from autodist.parallel import ColwiseParallel, Pipeline, RowwiseParallel, fully_shard, parallelize
from autodist.testing import simulate


class Front(nn.Module):
    def __init__(self):
        self.table, self.bags = nn.Embedding(9, 6, padding_idx=0), nn.EmbeddingBag(9, 6, mode="max")
        self.lstm = nn.LSTM(6, 3, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.gains = nn.ParameterList([ad.rand(6), ad.rand(6)])

    def forward(self, ids):
        x = self.table(ids) + self.bags(ids)[:, None]
        return self.lstm(x)[0] * self.gains[0] + self.gains[1:][0]


class Back(nn.Module):
    def __init__(self, spectral):
        self.block = nn.TransformerDecoderLayer(6, 2, 5, dropout=0.2, batch_first=True)
        self.cell, self.pair = nn.GRUCell(6, 4), nn.Bilinear(4, 6, 5)
        self.head = nn.Sequential(
            nn.utils.weight_norm(nn.Linear(5, 5)),
            nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)),
        )
        if spectral:  # which a pipeline cannot cut into microbatches
            self.head.append(nn.utils.spectral_norm(nn.Linear(5, 5)))
            self.head.append(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)))

    def forward(self, x):
        x = self.block(x, x, tgt_is_causal=True)
        return self.head(self.pair(self.cell(x[:, 1], self.cell(x[:, 0])), x[:, 2]))


def loss_of(scores, targets):
    labels, weights = targets
    return F.multi_margin_loss(scores, labels) + F.mse_loss(scores, 1 - weights, weight=weights)


def curve(plan, spectral):
    ad.seed(1)
    if "lazy" in plan:
        with nn.lazy_init():
            model = nn.Sequential(Front(), Back(spectral))
    else:
        model = nn.Sequential(Front(), Back(spectral))
    whole = ad.init_mesh(pp=2 if "pipeline" in plan else 1, dp=-1, tp=2 if "tp" in plan else 1)
    mesh, run = whole[0], model
    styles = {"*.linear1": ColwiseParallel(), "*.linear2": RowwiseParallel()}
    styles |= {"*.out_proj": RowwiseParallel(), "0.table": RowwiseParallel()}
    parallelize(model, mesh, styles if "tp" in plan else None)
    if "zero" in plan:
        fully_shard(model, "dp")
    if "recompute" in plan:
        run = lambda ids: ad.recompute(model[1], ad.recompute(model[0], ids))  # noqa: E731
    if "static" in plan:
        run = ad.to_static(run)
    if "pipeline" in plan:
        pipeline = Pipeline(list(model), [whole[0], whole[1]], loss_of, microbatches=2)
    optimizer, rng, losses = ad.optim.SGD(model.parameters(), lr=0.3), np.random.default_rng(0), []
    for _ in range(3):
        arrays = rng.integers(9, size=(5, 3)), rng.integers(5, size=5), rng.random((5, 5), "f")
        ids, *targets = (ad.shard_tensor(a, mesh, [Shard(0), Replicate()]) for a in arrays)
        if "pipeline" in plan:
            loss = pipeline.step(ids, tuple(targets))
        else:
            (loss := loss_of(run(ids), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@cache
def plain_curve(spectral):
    return simulate(lambda: curve("", spectral), 1)[0]


@pytest.mark.parametrize("plan", ["lazy zero recompute", "tp static", "pipeline"])
def test_training_follows_the_plain_curve(plan):
    spectral = plan != "pipeline"
    for found in simulate(lambda: curve(plan, spectral), 2):
        np.testing.assert_allclose(found, plain_curve(spectral), 2e-5)


@pytest.mark.parametrize("cut", [0, 1])
def test_a_recurrence_sends_no_more_for_a_longer_sequence(cut):
    def main():
        mesh, counts = ad.init_mesh(dp=3), []
        layer = parallelize(nn.LSTM(3, 4, bidirectional=True, proj_size=2), mesh)
        for steps in (3, 6):
            x = ad.randn((steps, 5, 3), mesh=mesh, placements=[Shard(cut)])
            with ad.debug.CommDebugMode() as comm:
                y, (h, c) = layer(x)
                (y.sum() + c.sum()).backward()
            assert y.placements == h.placements == c.placements == [Shard(1)]
            counts.append(comm.get_total_counts())
        assert counts == [3 + (cut == 0)] * 2  # two sums, the gradients, and a move from time

    simulate(main, 3)


def test_the_losses_and_bags_keep_the_batch_cut_and_gather_nothing():
    def main():
        mesh = ad.init_mesh(dp=3)
        cut = {"mesh": mesh, "placements": [Shard(0)]}
        x, y, ids = ad.randn((5, 4), **cut), ad.rand((5, 4), **cut), ad.randint(1, 4, (5, 4), **cut)
        frames = ad.randn((6, 5, 4), mesh=mesh, placements=[Shard(1)])
        none, table = {"reduction": "none"}, ad.randn((4, 2), mesh=mesh)
        with ad.debug.CommDebugMode() as comm:
            results = [
                F.ctc_loss(frames, ids, [6] * 5, ids[:, 0], **none),
                F.multi_margin_loss(x, ids[:, 0], **none),
                F.multilabel_margin_loss(x, ids - 2, **none),
                F.cosine_embedding_loss(x, y, ids[:, 0], **none),
                F.triplet_margin_loss(x, y, x * y, **none),
                F.gaussian_nll_loss(x, y, y, **none),
                F.linear_cross_entropy(x[:, :2], table, ids[:, 0], **none),
                F.embedding_bag(ids, table, mode="max"),
            ]
        assert comm.get_total_counts() == 0
        results.append(F.embedding_bag(ids.reshape(20), table, [0, 2, 9, 9, 11]))
        results.append(F.pdist(x))
        assert [each.placements for each in results] == [[Shard(0)]] * len(results)

    simulate(main, 3)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_half_precision_layers_keep_their_dtype(device):
    model = nn.Sequential(Front(), Back(spectral=True)).to(device, ad.bfloat16)
    y = model(ad.ones((2, 3), int, device=device))
    y.sum().backward()
    assert {y.dtype, *(p.grad.dtype for p in model.parameters())} == {ad.bfloat16}
    with ad.autocast(ad.bfloat16):
        assert model.float()(ad.ones((2, 3), int, device=device)).dtype == ad.bfloat16


@pytest.mark.filterwarnings("ignore:Pipeline")
@pytest.mark.parametrize(
    "build",
    [
        lambda: [nn.Embedding(4, 3), nn.utils.spectral_norm(nn.Linear(3, 3))],
        lambda: [nn.Embedding(4, 3), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))],
        lambda: [nn.Embedding(4, 3, scale_grad_by_freq=True), nn.Linear(3, 3)],
        lambda: [nn.Embedding(4, 3, max_norm=0.5), nn.Linear(3, 3)],
    ],
)
def test_a_pipeline_changes_nothing_for_layers_that_remember_or_count(build):
    def main():
        ad.seed(0)
        model, ids = nn.Sequential(*build()), np.array([1, 2, 1, 1, 0, 2])
        whole, optimizer = ad.init_mesh(pp=-1, dp=1), ad.optim.SGD(model.parameters(), lr=1)
        if piped := ad.get_world_size() > 1:
            pipeline = Pipeline(list(model), [whole[0], whole[1]], F.cross_entropy, microbatches=3)
        for _ in range(3):
            optimizer.zero_grad()
            if piped:
                loss = pipeline.step(ids, ids)
            else:
                (loss := F.cross_entropy(model(ids), ids)).backward()
            optimizer.step()
        return loss.item()

    assert simulate(main, 2) == pytest.approx(simulate(main, 1) * 2, 1e-5)


def test_chunks_of_a_linear_cross_entropy_keep_no_logits():
    def kept(options):
        head = nn.LinearCrossEntropyLoss(4, 2000, options=options)
        x, ids = ad.randn((64, 4), device="cpu"), ad.arange(64, device="cpu")
        head.cpu()(x, ids)
        tracemalloc.start()
        loss = head(x, ids)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return loss.item(), size

    with ad.fork_rng():
        whole, large = kept(None)
    chunked, small = kept(nn.LinearCrossEntropyOptions(batch_chunk_size=16))
    assert chunked == pytest.approx(whole, 1e-6) and small < 64 * 2000 * 4 / 4 < large / 4
