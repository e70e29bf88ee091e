"""The optimizers against PyTorch's, on layouts."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import Replicate, Shard
from tests.support.layouts import MESHES, place, random_placements, world_size

SHAPES = [(5, 7), (7, 2), (1, 3), (4, 4), (2, 5)]
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.2, "betas": (0.8, 0.9)}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.2, "eps": 1e-3}),
    ("Muon", {"lr": 0.1}),
    ("Muon", {"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
]
MORE = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2, "maximize": True, "foreach": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.2, "decoupled_weight_decay": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.2, "betas": (0.8, 0.5), "amsgrad": True}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.2, "initial_accumulator_value": 0.5}),
    ("RMSprop", {"weight_decay": 0.2}),
    ("RMSprop", {"alpha": 0.7, "momentum": 0.9, "centered": True, "maximize": True}),
    ("Adadelta", {"rho": 0.7, "weight_decay": 0.2}),
    ("Adamax", {"lr": 0.1, "weight_decay": 0.2}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.2, "momentum_decay": 2.0}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.2, "decoupled_weight_decay": True}),
]
_rng = np.random.default_rng(0)
WEIGHTS = [_rng.normal(size=shape) for shape in SHAPES]
GRADS = [[_rng.normal(size=shape) for shape in SHAPES] for _ in range(8)]


def build(library, name, options, params):
    groups = [{"params": params[:-1]}, {"params": params[-1:], "lr": 0.03}]
    return getattr(library.optim, name)(groups, **options)


def run(optimizer, params, steps, make_grad):
    """The first parameter gets no gradient in step 1."""
    for step in steps:
        for index, (each, grad) in enumerate(zip(params, GRADS[step])):
            each.grad = None if (step, index) == (1, 0) else make_grad(grad)
        optimizer.step()


def by_torch(name, options, steps=range(4)):
    params = [torch.tensor(weight, requires_grad=True) for weight in WEIGHTS]
    optimizer = build(torch, name, options, params)
    run(optimizer, params, steps, torch.tensor)
    return [each.detach().numpy() for each in params], optimizer


@pytest.fixture
def exact_muon(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def placed(rng, mesh, weights=WEIGHTS):
    layouts = [random_placements(rng, mesh.ndim, 2, ()) for _ in weights]
    return [ad.nn.Parameter(ad.shard_tensor(w, mesh, p)) for w, p in zip(weights, layouts)]


def assert_values(params, expected, tolerance=1e-10):
    for each, value in zip(params, expected, strict=True):
        if each.process_mesh is None or ad.get_rank() in each.process_mesh.process_ids:
            np.testing.assert_allclose(each.numpy(), value, rtol=0, atol=tolerance)


@pytest.mark.parametrize("ranks", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_match_pytorch_on_any_layout(name, options, ranks, exact_muon):
    expected, _ = by_torch(name, options)

    def main():
        rng, mesh = np.random.default_rng(1), ad.ProcessMesh(ranks)
        params = placed(rng, mesh)
        before = [each.placements for each in params]
        optimizer = build(ad, name, options, params)
        anywhere = lambda g: place(rng, g, mesh, random_placements(rng, mesh.ndim, 2))  # noqa: E731
        run(optimizer, params, range(4), anywhere)
        assert [each.placements for each in params] == before
        assert_values(params, expected)

    ad.testing.simulate(main, world_size(ranks))


@pytest.fixture
def float64_counters(monkeypatch):
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)


@pytest.mark.parametrize(("name", "options"), MORE)
def test_more_optimizers_match_pytorch_sharded_and_resumed_on_stages(
    name, options, float64_counters, tmp_path
):
    expected, _ = by_torch(name, options, range(8))

    def main():
        rng, mesh = np.random.default_rng(3), ad.ProcessMesh([[3, 0], [1, 2]], ["dp", "tp"])
        first = placed(rng, mesh)
        optimizer = ad.parallel.shard_optimizer(build(ad, name, options, first), "dp")
        anywhere = lambda g: place(rng, g, mesh, random_placements(rng, 2, 2))  # noqa: E731
        run(optimizer, first, range(3), anywhere)
        ad.checkpoint.save(tmp_path, {"params": first, "optimizer": optimizer})
        stages = [ad.ProcessMesh([1]), ad.ProcessMesh([0, 3, 2])]
        second = [
            ad.nn.Parameter(ad.shard_tensor(0 * w, stages[i % 2], [Shard(1)]))
            for i, w in enumerate(WEIGHTS)
        ]
        fresh = build(ad, name, {}, second)
        ad.checkpoint.load(tmp_path, {"params": second, "optimizer": fresh})
        run(fresh, second, range(3, 8), ad.to_tensor)
        assert_values(second, expected)

    ad.testing.simulate(main, 4)


def test_muon_is_within_bfloat16_rounding_of_pytorch():
    params = [ad.nn.Parameter(weight) for weight in WEIGHTS]
    run(build(ad, "Muon", {"lr": 0.1}, params), params, range(4), ad.to_tensor)
    assert_values(params, by_torch("Muon", {"lr": 0.1})[0], 0.02)


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[5]])
def test_a_fresh_optimizer_resumes_on_other_meshes(name, options, exact_muon):
    expected, _ = by_torch(name, options)

    def main():
        rng = np.random.default_rng(2)
        first = placed(rng, ad.ProcessMesh([[3, 0], [4, 2]]))
        optimizer = build(ad, name, options, first)
        run(optimizer, first, range(2), ad.to_tensor)
        stages = [ad.ProcessMesh([1, 2]), ad.ProcessMesh([0, 3, 4])]
        second = [
            ad.nn.Parameter(ad.reshard(each, stages[i % 2], [Shard(i % 2)]))
            for i, each in enumerate(first)
        ]
        snapshot = optimizer.state_dict()
        run(optimizer, first, range(2, 4), ad.to_tensor)
        fresh = build(ad, name, {"lr": 7.0}, second)
        fresh.load_state_dict(snapshot)
        run(fresh, second, range(2, 4), ad.to_tensor)
        assert_values(first, expected)
        assert_values(second, expected)

    ad.testing.simulate(main, 5)


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[5], *MORE])
def test_pytorchs_state_loads(name, options, exact_muon, float64_counters):
    halfway, theirs = by_torch(name, options, range(2))
    params = [ad.nn.Parameter(weight) for weight in halfway]
    optimizer = build(ad, name, {}, params)
    optimizer.load_state_dict(theirs.state_dict())
    run(optimizer, params, range(2, 4), ad.to_tensor)
    assert_values(params, by_torch(name, options)[0])


def test_state_lies_as_the_step_does_and_a_fresh_one_has_the_same_keys():
    def main():
        mesh = ad.init_mesh(dp=3)
        weight = ad.nn.Parameter(ad.shard_tensor(WEIGHTS[0], mesh, [Replicate()], "bfloat16"))
        weight._leaf.grad_spec = ad.reshard(weight, mesh, [Shard(0)])._spec
        frozen = ad.nn.Parameter(WEIGHTS[1], requires_grad=False)
        optimizer = ad.optim.Adam([weight, frozen])
        fresh = optimizer.state_dict()["state"]
        assert not optimizer.state
        assert fresh[0]["exp_avg"]._data.strides == (0, 0)
        assert not fresh[0]["exp_avg"].numpy().any()
        weight.grad = GRADS[0][0]
        optimizer.step()
        used = optimizer.state_dict()["state"]
        assert list(fresh) == list(used) == [0]
        for state in (fresh[0], used[0]):
            assert list(state) == ["step", "exp_avg", "exp_avg_sq"]
            assert (state["exp_avg"].placements, state["exp_avg"].dtype) == ([Shard(0)], "float32")

    ad.testing.simulate(main, 3)


def test_state_that_does_not_fit_changes_nothing():
    params = [ad.nn.Parameter(weight) for weight in WEIGHTS]
    optimizer = build(ad, "Adam", {"lr": 0.5}, params)
    run(optimizer, params, [0], ad.to_tensor)
    state = optimizer.state_dict()
    for other, message in [
        (build(ad, "Adam", {}, params[::-1]), r"parameter 0 has shape \(2, 5\)"),
        (ad.optim.Adam(params), r"\[4, 1\] parameters"),
        (build(ad, "SGD", {}, params), "lack .*momentum"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
        assert not other.state
        assert other.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("Muon", (3,), {}, "only matrices"),
        ("Muon", (3, 3), {"adjust_lr_fn": "x"}, "adjust_lr_fn"),
        ("Adam", (3,), {"betas": (0.9, 1)}, "betas"),
        ("SGD", (3,), {"nesterov": True}, "nesterov"),
        ("SGD", (3,), {"lr": -1}, "lr is -1"),
    ],
)
def test_bad_options_are_refused_in_a_group_too(name, shape, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ad.optim, name)([{"params": [ad.nn.Parameter(ad.ones(shape))], **options}])


def test_a_loop_with_muon_clipping_and_a_loader_dry_runs_with_the_real_collectives():
    def loop():
        mesh = ad.init_mesh(dp=3)
        weights = [ad.nn.Parameter(ad.ones((4, 4), mesh=mesh)) for _ in range(4)]
        optimizer = ad.parallel.shard_optimizer(ad.optim.Muon(weights), "dp")
        for x in ad.data.DataLoader(np.ones((8, 4), "float32"), 5, mesh=mesh, shuffle=True):
            sum(x @ each for each in weights).sum().backward()
            ad.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())

    def counted():
        with ad.debug.CommDebugMode() as comm:
            loop()
        return comm.get_comm_counts()

    real = ad.testing.simulate(counted, 3)[0]
    assert ad.debug.dry_run(loop, 3).comm.get_comm_counts() == real
    assert real["exchange"] == 2 * 4 * 2  # in each step, each matrix goes to one rank and back
