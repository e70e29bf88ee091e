"""LBFGS against PyTorch's: the same trials, on any layout."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import Replicate, Shard, nn

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(7, 3)), _rng.normal(size=(7, 2))
WEIGHTS = [_rng.normal(size=shape) for shape in [(3, 4), (4, 2), (2,), (3,)]]
WOLFE = {"line_search_fn": "strong_wolfe"}
OPTIONS = [
    {"lr": 0.2, "max_iter": 4, "history_size": 3},
    {"max_iter": 4, "history_size": 3, **WOLFE},
    {"lr": 300, "max_iter": 2, "max_eval": 12, **WOLFE},
    {"lr": 1e-3, "max_iter": 2, "max_eval": 3, **WOLFE},
    {"tolerance_change": 0.05, **WOLFE},
    {"tolerance_grad": 0.1, **WOLFE},
]


def losses(library, optimizer, x, y, steps, onward=lambda h: h):
    """The loss at every call of the closure. The last parameter never gets a gradient."""
    first, second, bias, _ = optimizer.param_groups[0]["params"]
    seen = []

    def closure():
        optimizer.zero_grad()
        loss = ((onward(library.tanh(x @ first)) @ second + bias - y) ** 2).mean()
        loss.backward()
        seen.append(loss)
        return loss

    for _ in range(steps):
        count = len(seen)
        assert optimizer.step(closure) is seen[count]
    return seen


def by_torch(options, steps):
    optimizer = torch.optim.LBFGS([nn_parameter(w) for w in WEIGHTS], **options)
    seen = losses(torch, optimizer, torch.tensor(X), torch.tensor(Y), steps)
    return [loss.item() for loss in seen], optimizer


def nn_parameter(weight):
    return torch.tensor(weight, requires_grad=True)


def assert_same(seen, expected):
    assert len(seen) == len(expected)
    if ad.get_rank() in (seen[0].process_mesh or [ad.get_rank()]):
        np.testing.assert_allclose([loss.item() for loss in seen], expected, rtol=1e-8)


@pytest.mark.parametrize("options", OPTIONS)
def test_every_trial_is_pytorchs(options):
    expected, theirs = by_torch(options, 3)
    ours = ad.optim.LBFGS([nn.Parameter(w) for w in WEIGHTS], **options)
    assert_same(losses(ad, ours, ad.to_tensor(X), Y, 3), expected)
    for name in ("n_iter", "func_evals"):
        assert (
            ours.state[ours.param_groups[0]["params"][0]][name]
            == theirs.state[theirs._params[0]][name]
        )


@pytest.mark.parametrize("options", OPTIONS[:2])
def test_it_resumes_from_a_sharded_run_on_stages_and_on_a_mesh_for_each_row(options, tmp_path):
    (head, _), (expected, _) = by_torch(options, 2), by_torch(options, 3)

    def main():
        mesh = ad.init_mesh(dp=2, tp=2)
        layouts = [Shard(1), Shard(0), Replicate(), Shard(0)]
        params = [
            nn.Parameter(ad.shard_tensor(w, mesh, [Replicate(), p]))
            for w, p in zip(WEIGHTS, layouts)
        ]
        optimizer = ad.parallel.shard_optimizer(ad.optim.LBFGS(params, **options), "dp")
        x = ad.shard_tensor(X, mesh, [Shard(0), Replicate()])
        assert_same(losses(ad, optimizer, x, Y, 2), head)
        ad.checkpoint.save(tmp_path, {"params": params, "optimizer": optimizer})
        for early, late in [(ad.ProcessMesh([2]), ad.ProcessMesh([3, 0, 1])), [mesh["tp"]] * 2]:
            params = [
                nn.Parameter(ad.shard_tensor(0 * w, on, [Shard(0)]))
                for w, on in zip(WEIGHTS, [early, late, late, early])
            ]
            optimizer = ad.optim.LBFGS(params)
            ad.checkpoint.load(tmp_path, {"params": params, "optimizer": optimizer})
            onward = lambda h: ad.reshard(h, late, [Shard(0)])  # noqa: B023, E731
            seen = losses(ad, optimizer, ad.to_tensor(X), Y, 1, onward)
            assert_same(seen, expected[len(head) :])

    ad.testing.simulate(main, 4)


def test_pytorchs_flat_state_loads():
    (head, theirs), (expected, _) = by_torch(OPTIONS[1], 2), by_torch(OPTIONS[1], 3)
    ours = ad.optim.LBFGS([nn.Parameter(each.detach().numpy()) for each in theirs._params])
    ours.load_state_dict(theirs.state_dict())
    assert_same(losses(ad, ours, ad.to_tensor(X), Y, 1), expected[len(head) :])


def test_the_line_search_backs_away_from_a_loss_that_is_not_finite():
    w = nn.Parameter(np.array([3.0]))

    def closure():
        w.grad = None
        (loss := (w - ad.log(w)).sum()).backward()
        return loss

    ad.optim.LBFGS([w], lr=20, max_eval=100, **WOLFE).step(closure)
    assert w.item() == pytest.approx(1, abs=1e-3)


def test_master_weights_keep_what_rounding_drops():
    w = nn.Parameter(ad.ones(1, "bfloat16"))

    def closure():
        w.grad = [1.0]
        return w.sum()

    optimizer = ad.optim.LBFGS([w], lr=2**-10, max_iter=1, master_weights=True)
    for _ in range(8):
        optimizer.step(closure)
    assert w.item() == 1 - 2**-7


def test_ranks_whose_losses_differ_are_told():
    def main():
        w = nn.Parameter(ad.ones(2, mesh=ad.init_mesh(x=2)))
        with pytest.raises(RuntimeError, match="whole batch"):
            ad.optim.LBFGS([w]).step(ad.get_rank)

    ad.testing.simulate(main, 2)


def test_bad_input_is_refused():
    a, b = nn.Parameter([1.0]), nn.Parameter([1.0])
    with pytest.raises(ValueError, match="second group"):
        ad.optim.LBFGS([{"params": [a]}, {"params": [b]}])
    with pytest.raises(ValueError, match="line_search_fn"):
        ad.optim.LBFGS([a], line_search_fn="wolfe")
    with pytest.raises(TypeError, match="return the loss"):
        ad.optim.LBFGS([a]).step(lambda: None)
