"""The CUDA kernels of channel norms and pools, against PyTorch in float64, and their launches."""

import numpy as np
import pytest
import torch
from torch.nn import functional as theirs

import autodist as ad
from autodist.nn import functional as F
from tests.cuda.comparing import TOLERANCES, assert_close, compare, normal

pytestmark = pytest.mark.usefixtures("cuda")
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
NORMS = {
    "batch": lambda f, x, w, b: f.batch_norm(x, None, None, w, b, True),
    "instance": lambda f, x, w, b: f.instance_norm(x, None, None, w, b),
    "group": lambda f, x, w, b: f.group_norm(x, 2, w, b),
}
POOLS = {
    "max": lambda f, x: f.max_pool2d(x, 3, 2, 1),
    "dilated": lambda f, x: f.max_pool2d(x, (2, 3), (3, 1), 1, (3, 2), ceil_mode=True),
    "wide": lambda f, x: f.max_pool2d(x, (16, 17), 1),
    "3-D": lambda f, x: f.max_pool3d(x, 2, (1, 2, 3), 1),
    "mean": lambda f, x: f.avg_pool2d(x, (3, 4), (2, 5), 1, True, False),
    "1-D": lambda f, x: f.avg_pool1d(x[0], 5, 2, 2),
}


def both(function):
    return [lambda *given, f=f: function(f, *given) for f in (F, theirs)]


@every_dtype
@pytest.mark.parametrize(
    ("norm", "shape"),
    [("batch", (301, 6)), ("batch", (7, 2, 1203)), ("instance", (2, 2, 8195))]
    + [(norm, (3, 6, 5, 7)) for norm in NORMS],
)
def test_norms_in_one_block_and_in_several(norm, shape, dtype):
    arrays = [normal(*shape) + 3, normal(shape[1]), normal(1, shape[1])[0]]
    compare(*both(NORMS[norm]), arrays, dtype)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_of_a_cut_input(norm, dim):
    arrays = [normal(2, 4, 5, 3) + 3, normal(4), normal(1, 4)[0]]
    compare(*both(NORMS[norm]), arrays, "float32", [ad.Shard(dim), *[ad.Replicate()] * 2])


def test_a_large_mean_costs_the_variance_no_digits_and_running_statistics_follow():
    x = (normal(9, 2, 1500) + 3000).astype("float32")
    mine, reference = ad.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2).double()
    for _ in range(2):  # the tickets must have returned to 0
        mine(ad.to_tensor(x)), reference(torch.tensor(x.astype(float)))
    np.testing.assert_allclose(mine.running_var.numpy(), reference.running_var, 1e-5)
    assert_close(mine.running_mean, reference.running_mean.numpy(), "float32")
    pair = (lambda x, layer=layer: layer.eval()(x) for layer in (mine, reference))
    compare(*pair, [x[:2, :, :9]], "float32")


@every_dtype
@pytest.mark.parametrize("pool", POOLS)
def test_pools(pool, dtype):
    compare(*both(POOLS[pool]), [normal(2, 3, 17, 19).round(1)], dtype)


@pytest.mark.parametrize("pool", ["max", "dilated", "mean"])
def test_pools_of_cut_rows(pool):
    compare(*both(POOLS[pool]), [normal(1, 2, 11, 9)], "float32", [ad.Shard(2)])


def test_a_max_pool_keeps_nans_and_infinities():
    x = np.array([[1, np.nan, 5, -np.inf, -np.inf, -np.inf, 2, np.inf]], "float32")
    expected = theirs.max_pool1d(torch.tensor(x), 3, 1, return_indices=True)
    for found, right in zip(F.max_pool1d(x, 3, 1, return_indices=True), expected):
        np.testing.assert_array_equal(found.numpy(), right)
    np.testing.assert_array_equal(F.max_pool1d(x, 3, 1).numpy(), expected[0])


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: ad.nn.BatchNorm2d(4), (5, 3)),
        (lambda: ad.nn.BatchNorm2d(4).eval(), (1, 3)),
        (lambda: ad.nn.GroupNorm(2, 4), (2, 3)),
        (lambda: ad.nn.MaxPool2d(3, 2, 1), (1, 1)),
        (lambda: ad.nn.AvgPool2d(3, 2, 1), (4, 4)),
    ],
)
def test_a_layer_takes_a_few_launches(make, most, launches):
    layer, x = make(), ad.ones((2, 4, 6, 6), "bfloat16", stop_gradient=False)
    upstream = ad.ones_like(layer(x))
    with launches() as forward:
        y = layer(x)
    with launches() as backward:
        ad.grad(y, [x, *layer.parameters()], upstream)
    assert (len(forward), len(backward)) == most
