"""Placements for bare parameters, and `fully_shard`'s axes, `ignore` and `dtype`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import autodist as ad
from autodist import Replicate, Shard, nn
from autodist.parallel import ColwiseParallel, fully_shard, parallelize


class Mixed(nn.Module):
    def __init__(self):
        ad.seed(0)
        self.stack = nn.Parameter(ad.randn((5, 6, 7)))
        self.norm, self.out = nn.LayerNorm(7), nn.Linear(7, 2)

    def forward(self, x):
        return self.out(self.norm((x @ self.stack).sum(axis=0)))


def gradients(model):
    y = model(ad.to_tensor(np.cos(np.arange(24, dtype="float32")).reshape(4, 6)))
    ad.sin(y.astype("float32")).sum().backward()
    return y.dtype, np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])


def test_a_plan_places_parameters_by_name():
    def main():
        plan = {"stack": Shard(-3), "norm.*": Replicate(), "out": ColwiseParallel()}
        model = parallelize(Mixed(), ad.init_mesh(dp=2, tp=3), plan)
        assert model.stack.placements == [Replicate(), Shard(0)]
        return gradients(model)[1]

    np.testing.assert_allclose(ad.testing.simulate(main, 6)[5], gradients(Mixed())[1], 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"stak": Shard(0)}, "matches no parameter.*'stack'"),
        ({"out": Shard(0)}, "matches no parameter.*'out.bias'"),
        ({"stack": Shard(3)}, r"does not fit stack, of shape \(5, 6, 7\)"),
        ({"stack": ad.Partial()}, "does not fit stack"),
        ({"out": ColwiseParallel(), "out.weight": Shard(1)}, "different dims"),
    ],
)
def test_a_bad_placement_is_refused_before_anything_is_placed(plan, message):
    model = Mixed()
    with pytest.raises(ValueError, match=message):
        parallelize(model, ad.init_mesh(tp=1), plan)
    assert model.stack.placements is None


def test_sharding_over_two_axes_leaves_ignored_parameters_as_they_lie():
    def main():
        model = parallelize(Mixed(), ad.init_mesh(a=2, b=3), {"out.weight": Shard(1)}, axis="b")
        fully_shard(model, ("a", "b"), ignore=["out.*"])
        assert model.out.weight.placements == [Replicate(), Shard(1)]
        model.out.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.placements))
        return model.stack.to_local().size, gradients(model)[1]

    seen = []
    held, found = zip(*ad.testing.simulate(main, 6))
    assert sum(held) == 5 * 6 * 7 and seen[0] == [Replicate(), Shard(1)]
    np.testing.assert_allclose(found[4], gradients(Mixed())[1], 1e-4, 1e-6)


def test_an_axis_may_be_given_by_its_number():
    def main():
        model = parallelize(Mixed(), ad.init_mesh(a=2, tp=3), {"stack": Shard(2)}, axis=0)
        assert model.stack.placements == [Shard(2), Replicate()]
        fully_shard(model, 1)
        model.out.register_forward_hook(lambda *call: seen.append(call[-1].placements[1]))
        return gradients(model)[1]

    seen = []
    np.testing.assert_allclose(ad.testing.simulate(main, 6)[5], gradients(Mixed())[1], 1e-4, 1e-6)
    assert seen == [Replicate()] * 6


def test_an_optimizer_that_could_not_be_sharded_stays_as_it_was():
    model = parallelize(Mixed(), ad.init_mesh(dp=1))
    optimizer = ad.optim.SGD(model.out.parameters())
    with pytest.raises(ValueError, match="has no axis 'pd'"):
        ad.parallel.shard_optimizer(optimizer, "pd")
    optimizer.add_param_group({"params": [model.stack]})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_dtype_halves_what_is_gathered_and_keeps_parameters_and_gradients_wide(dtype):
    def main(dtype):
        model = fully_shard(parallelize(Mixed(), ad.init_mesh(dp=-1)), "dp", dtype=dtype)
        with ad.no_grad(), ad.debug.CommDebugMode() as comm:
            model(ad.ones((4, 6)))
        return comm.get_comm_bytes(), model.stack.dtype, *gradients(model)

    wide, narrow = (ad.testing.simulate(lambda d=each: main(d), 3)[0] for each in (None, dtype))
    assert narrow[:3] == (wide[0] / 2, ad.float32, np.dtype(dtype))
    assert narrow[3].dtype == np.float32
    np.testing.assert_allclose(narrow[3], wide[3], 0, 0.03 * abs(wide[3]).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": ()}, "one or more mesh axes"),
        ({"axis": ("dp", "dp")}, "each once"),
        ({"axis": "dp", "ignore": ["nrom.*"]}, "matches no parameter"),
        ({"axis": "dp", "dtype": "int8"}, "floating-point"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fully_shard(parallelize(Mixed(), ad.init_mesh(dp=1)), **options)


def test_export_casts_floats_alone(tmp_path):
    values = {"x": np.linspace(0, 1, 7, dtype="float32"), "count": np.arange(3, dtype="int16")}

    def main():
        x = ad.shard_tensor(values["x"], ad.init_mesh(dp=-1), [Shard(0)])
        ad.checkpoint.export(tmp_path / "file", {**values, "x": x}, dtype="float16")

    ad.testing.simulate(main, 3)
    found = load_file(tmp_path / "file")
    np.testing.assert_array_equal(found["x"], values["x"].astype("float16"), strict=True)
    np.testing.assert_array_equal(found["count"], values["count"], strict=True)
