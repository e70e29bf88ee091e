"""Averaged models and their schedule against PyTorch's."""

import numpy as np
import pytest
import torch

import autodist as ad

X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")


def averaged(library, model, as_batch, annealing):
    swa = library.optim.swa_utils
    optimizer = library.optim.SGD(model.parameters(), 0.5)
    schedule = swa.SWALR(optimizer, 0.1, *annealing)
    mean = swa.AveragedModel(model)
    ema = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7), use_buffers=True)
    for x in X:
        optimizer.zero_grad()
        (model(as_batch(x)) ** 3).mean().backward()
        optimizer.step()
        schedule.step()
        mean.update_parameters(model)
        ema.update_parameters(model)
    swa.update_bn([(as_batch(x), None) for x in X], mean)
    return [each.eval()(as_batch(X[0])).tolist() for each in (mean, ema)]


@pytest.mark.parametrize("schedule", [(3, "cos"), (2, "linear"), (0,)])
def test_averages_match_pytorch_under_fully_shard(schedule):
    def build(library):
        return library.nn.Sequential(library.nn.Linear(3, 4), library.nn.BatchNorm1d(4))

    theirs = build(torch)
    start = {name: x.clone() for name, x in theirs.state_dict().items()}
    expected = averaged(torch, theirs, torch.tensor, schedule)

    def main():
        mesh, model = ad.init_mesh(dp=3), build(ad)
        model.load_state_dict(start)
        ad.parallel.fully_shard(ad.parallel.parallelize(model, mesh), "dp")
        as_batch = lambda x: ad.shard_tensor(x, mesh, [ad.Shard(0)])  # noqa: E731
        return averaged(ad, model, as_batch, schedule)

    np.testing.assert_allclose(ad.testing.simulate(main, 3)[0], expected, atol=1e-4)


@pytest.mark.parametrize("convert", [ad.from_torch, lambda _: ad.nn.SyncBatchNorm(3)])
def test_update_bn_finds_every_kind_of_batch_norm(convert):
    norm = convert(torch.nn.BatchNorm1d(3))
    ad.optim.swa_utils.update_bn(map(ad.to_tensor, X), norm)
    np.testing.assert_allclose(norm.running_mean.numpy(), X.mean((0, 1)), atol=1e-6)
    np.testing.assert_allclose(norm.running_var.numpy(), X.var(1, ddof=1).mean(0), atol=1e-6)
    assert norm.momentum == 0.1
