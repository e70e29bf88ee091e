"""PyTorch's options, closures, master weights, a user's own optimizer, and parameters' order."""

import copy
import pickle

import numpy as np
import pytest

import autodist as ad
from autodist import Shard, checkpoint, nn, optim

NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Muon",
]


def step(optimizer, *grads):
    for each, grad in grads:
        each.grad = np.full(each.shape, grad)
    optimizer.step()


@pytest.mark.parametrize("name", NAMES)
def test_maximize_holds_in_a_group_and_in_loaded_state(name):
    up, loaded, down = (nn.Parameter(ad.ones((1, 1))) for _ in range(3))
    kind = getattr(optim, name)
    first = kind([{"params": [up], "maximize": True, "name": "mine", "fused": True}], lr=0.1)
    second = kind([loaded])
    second.load_state_dict(first.state_dict())
    step(first, (up, 1))
    step(second, (loaded, 1))
    step(kind([down], lr=0.1), (down, -1))
    assert up.item() == loaded.item() == down.item() > 1
    assert name != "SGD" or up.item() == pytest.approx(1.1)


def test_options_that_are_not_built_are_refused_by_name():
    w = nn.Parameter([1.0])
    state = optim.SGD([w]).state_dict()
    state["param_groups"][0]["differentiable"] = True
    for call in (
        lambda: optim.Adam([w], differentiable=True),
        lambda: optim.RMSprop([{"params": [w], "differentiable": True}]),
        lambda: optim.SGD([w]).load_state_dict(state),
    ):
        with pytest.raises(NotImplementedError, match="differentiable"):
            call()
    with pytest.raises(NotImplementedError, match="maximize"):
        optim.LBFGS([{"params": [w], "maximize": True}])


def test_the_state_of_a_kindred_optimizer_is_refused():
    w = nn.Parameter([1.0])
    step(adamax := optim.Adamax([w]), (w, 1))
    with pytest.raises(ValueError, match="exp_inf"):
        optim.Adam([w]).load_state_dict(adamax.state_dict())


def test_a_closure_is_taped_even_under_no_grad_and_its_loss_is_returned():
    w = nn.Parameter([3.0])

    def closure():
        (loss := (w * w).sum()).backward()
        return loss

    with ad.no_grad():
        assert optim.SGD([w], lr=0.25).step(closure).item() == 9
    assert w.item() == 1.5


@pytest.mark.parametrize("name", NAMES)
def test_master_weights_follow_the_float32_run_through_sharding_and_a_checkpoint(name, tmp_path):
    start = np.random.default_rng(0).normal(size=(3, 2)).astype(ad.bfloat16)

    def main():
        mesh, kind = ad.init_mesh(dp=2), getattr(optim, name)
        wide = nn.Parameter(start.astype("float32"))
        half, resumed = (nn.Parameter(ad.shard_tensor(start, mesh, [ad.Replicate()])) for _ in "ab")
        plain = kind([wide], lr=0.003)
        first = ad.parallel.shard_optimizer(kind([half], lr=0.003, master_weights=True), "dp")
        for _ in range(3):
            step(plain, (wide, 0.5))
            step(first, (half, 0.5))
        assert first.state[half]["master_weight"].placements == [Shard(0)]
        checkpoint.save(tmp_path, {"w": half, "optimizer": first})
        second = kind([resumed], master_weights=True)
        checkpoint.load(tmp_path, {"w": resumed, "optimizer": second})
        step(plain, (wide, -2))
        step(second, (resumed, -2))
        master = second.state[resumed]["master_weight"].numpy()
        np.testing.assert_allclose(master, wide.numpy(), rtol=1e-6, strict=True)
        np.testing.assert_array_equal(resumed.numpy(), master.astype(ad.bfloat16), strict=True)

    ad.testing.simulate(main, 2)


def test_master_weights_add_up_small_steps_and_follow_a_write_to_the_parameter():
    w = nn.Parameter(ad.ones(2, "bfloat16"))
    optimizer = optim.SGD([w], lr=2**-10, master_weights=True)
    for count in range(16):
        if count == 8:
            with ad.no_grad():
                w[1] = 2
        step(optimizer, (w, 1))
    assert w.astype("float32").tolist() == [1 - 2**-6, 2 - 2**-7]


class Signs(optim.Optimizer):
    """Written as one would for PyTorch, with state of several shapes and dtypes."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.5, "shift": -1})

    @ad.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                state = self.state[each]
                if len(state) == 0:
                    state.update(rows=0, seen=ad.zeros_like(each, "int64"))
                state["rows"] = state["rows"] + each.grad.sum(axis=1)
                state["seen"] += 1
                each -= group["lr"] * (state["rows"][:, None] + state["seen"] + group["shift"])


def test_a_users_own_optimizer_resumes_on_another_layout(tmp_path):
    def main():
        mesh = ad.init_mesh(x=2)
        old, new = (
            nn.Parameter(ad.zeros((3, 2), mesh=mesh, placements=[Shard(d)])) for d in (0, 1)
        )
        first, second = Signs([old]), Signs([new])
        second.load_state_dict(first.state_dict())
        step(first, (old, 1))
        checkpoint.save(tmp_path, {"w": old, "optimizer": first})
        checkpoint.load(tmp_path, {"w": new, "optimizer": second})
        assert second.state[new]["seen"].dtype == "int64"
        step(second, (new, 1))
        return new.tolist()

    assert ad.testing.simulate(main, 2) == [[[-3.5] * 2] * 3] * 2


class Trainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {
            "optimizer": self.optimizer.state_dict(),
            "model": self.model.state_dict(keep_vars=False),
        }

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def pair(names="ab"):
    model = nn.Module()
    for name in names:
        setattr(model, name, nn.Parameter([0.0, 0.0]))
    return model


def momenta(optimizer, *params):
    return [optimizer.state[each]["momentum_buffer"].tolist()[0] for each in params]


BUNDLES = [
    Trainer,
    lambda model, optimizer: {"optimizer": optimizer, "model": model},
    lambda model, optimizer: {"optimizer": optimizer, "model": model.state_dict(keep_vars=False)},
]


@pytest.mark.parametrize("bundle", BUNDLES)
def test_momenta_follow_their_parameters_into_another_order(bundle, tmp_path):
    old, new = pair(), pair()
    step(first := optim.SGD([old.a, old.b], momentum=0.9), (old.a, 1), (old.b, 2))
    checkpoint.save(tmp_path, bundle(old, first))
    checkpoint.load(tmp_path, bundle(new, second := optim.SGD([new.b, new.a])))
    assert momenta(second, new.a, new.b) == [1, 2]
    assert new.b.tolist() == old.b.tolist() != [0, 0]


def test_state_is_refused_for_another_parameter_or_group(tmp_path):
    model = pair()
    first = optim.SGD([{"params": [model.a]}, {"params": [model.b]}])
    checkpoint.save(tmp_path, {"model": model, "optimizer": first})
    swapped = optim.SGD([{"params": [model.b]}, {"params": [model.a]}])
    with pytest.raises(ValueError, match=r"model\.b where the saved one had model\.a.*order"):
        checkpoint.load(tmp_path, {"model": model, "optimizer": swapped})


def test_a_parameter_that_replaces_another_starts_afresh_unless_strict(tmp_path):
    old, new = pair("ab"), pair("cb")
    step(first := optim.SGD(old.parameters(), momentum=0.9), (old.a, 1), (old.b, 2))
    checkpoint.save(tmp_path, {"model": old, "optimizer": first})
    second = optim.SGD(new.parameters())
    with pytest.warns(UserWarning, match="'c'"):
        checkpoint.load(tmp_path, {"model": new, "optimizer": second}, strict=False)
    assert (momenta(second, new.b), new.c in second.state) == ([2], False)


def test_a_state_dict_follows_the_same_tensors_or_their_names_and_pickles_as_a_dict():
    old, new = pair("ab"), pair("ba")
    step(first := optim.SGD(old.named_parameters(), momentum=0.9), (old.a, 1), (old.b, 2))
    same, named = optim.SGD([old.b, old.a]), optim.SGD(new.named_parameters())
    same.load_state_dict(first.state_dict())
    named.load_state_dict(state := pickle.loads(pickle.dumps(first.state_dict())))
    assert momenta(same, old.a, old.b) == momenta(named, new.a, new.b) == [1, 2]
    assert type(state) is type(copy.deepcopy(first.state_dict())) is dict


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Muon", "LBFGS"])
def test_a_rank_may_list_the_parameters_in_another_order(name, tmp_path):
    def main():
        mesh = ad.init_mesh(dp=-1)
        model = nn.Sequential(*(nn.Linear(4, n, bias=False) for n in (4, 4, 2)))
        params = list(ad.parallel.parallelize(model, mesh).parameters())
        x = ad.randn((5, 4), mesh=mesh, placements=[Shard(0)])

        def closure():
            model.zero_grad()
            (loss := (model(x) ** 2).mean()).backward()
            return loss

        for _ in range(2):
            listed = params[::-1] if ad.get_rank() else params
            options = {"max_iter": 2} if name == "LBFGS" else {"lr": 0.1}
            optimizer = ad.parallel.shard_optimizer(getattr(optim, name)(listed, **options), "dp")
            state, path = {"model": model, "optimizer": optimizer}, tmp_path / str(mesh.shape[0])
            if params[0].grad is not None:
                checkpoint.load(path, state)
            optimizer.step(closure)
            checkpoint.save(path, state)
        return np.concatenate([each.numpy() for each in params])

    (expected,) = ad.testing.simulate(main, 1)
    for weights in ad.testing.simulate(main, 2):
        np.testing.assert_allclose(weights, expected, atol=1e-4)
