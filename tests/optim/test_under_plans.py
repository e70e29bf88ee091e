"""The optimizers that branch on values decide alike on all ranks, under every plan."""

import numpy as np
import pytest

import autodist as ad
from autodist import Shard, nn, optim, parallel
from tests.support.jobs import run_function

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(8, 3)), _rng.normal(size=(8, 2))


def trained(plan, name):
    ad.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    scaler = optim.GradScaler(init_scale=8.0, enabled=name != "LBFGS")
    loss_fn = lambda out, y: scaler.scale(nn.functional.mse_loss(out, y))  # noqa: E731
    x, mesh = ad.to_tensor(X), ad.init_mesh(dp=-1)
    if plan == "pipeline":
        meshes = [ad.ProcessMesh([2]), ad.ProcessMesh([0, 1])]
        pipeline = parallel.Pipeline([model[:2], model[2:]], meshes, loss_fn, microbatches=2)
    elif plan != "plain":
        x = ad.shard_tensor(X, mesh, [Shard(0)])
        parallel.parallelize(model, mesh)
    if plan == "fully_shard":
        parallel.fully_shard(model, "dp")
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"} if name == "LBFGS" else {}
    optimizer = getattr(optim, name)(model.parameters(), **options)
    if plan == "shard_optimizer":
        parallel.shard_optimizer(optimizer, "dp")

    def closure():
        optimizer.zero_grad()
        if plan == "pipeline":
            return pipeline.step(x, Y)
        with ad.no_sync():
            (loss := loss_fn(model(x), ad.to_tensor(Y))).backward()
        return loss

    curve = []
    for step in range(4):
        if name == "LBFGS":
            curve.append(optimizer.step(closure).item())
            continue
        curve.append(closure().item())
        if step == 1:  # unless the plan is plain, one rank alone holds this element
            model[0].bias.grad = model[0].bias.grad + np.array([0, 0, 0, np.inf])
        scaler.step(optimizer)
        scaler.update()
    return curve


def check_plans():
    for name in ("LBFGS", "RMSprop"):
        expected = trained("plain", name)
        assert name == "LBFGS" or expected[2] == expected[1] / 2 > expected[3]
        for plan in ("shard_optimizer", "fully_shard", "pipeline"):
            np.testing.assert_allclose(trained(plan, name), expected, rtol=1e-8, err_msg=plan)


def test_every_plan_follows_the_plain_curve():
    ad.testing.simulate(check_plans, 3)


@pytest.mark.mpi
def test_every_plan_follows_the_plain_curve_under_mpiexec():
    run_function(check_plans, 3)
