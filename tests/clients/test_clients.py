"""einops and opt_einsum compute with sharded tensors, and keep their gradients."""

import subprocess
import sys

import einops
import numpy as np
import opt_einsum
import pytest
import torch

import autodist as ad
from tests.support import layouts, peers, samples
from tests.support.jobs import ROOT

_rng = samples.generator("clients")
ARRAYS = [_rng.normal(size=shape) for shape in [(3, 5, 4), (4, 2), (5, 2)]]


def packed(x, y, z):
    whole, shapes = einops.pack([x, x[:, :2] * 2], "b * w")
    return whole, *einops.unpack(whole, shapes, "b * w")


CALLS = {
    "heads": lambda x, y, z: einops.rearrange(x, "b t (h d) -> (b h) 1 d t", h=2),
    "a list": lambda x, y, z: einops.rearrange([x, x * x], "n b ... -> b ... n"),
    "reductions": lambda x, y, z: [
        einops.reduce(x, "b t (h d) -> h t", how, h=2)
        for how in ("sum", "mean", "max", "min", "prod")
    ],
    "repeat": lambda x, y, z: einops.repeat(z * z, "t w -> a (t b) w c", a=3, b=2, c=1),
    "einsum": lambda x, y, z: einops.einsum(x, y, z, "... time w, w out, time out -> out ..."),
    "pack": packed,
    "a chain": lambda x, y, z: opt_einsum.contract("btw,wo,to->b", x, y, z),
    "a transposed product": lambda x, y, z: opt_einsum.contract("btw,wo->otb", x, y),
    "outer and trace": lambda x, y, z: opt_einsum.contract("ii,to,ab->bta", y[:2], z, y),
    "numbered dims": lambda x, y, z: opt_einsum.contract(x, [70, 1, 2], y, [2, 3], [3, 70]),
    "an expression": lambda x, y, z: opt_einsum.contract_expression("wo,to->tw", (4, 2), (5, 2))(
        y, z
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_two_orders_of_gradients_are_pytorchs_on_any_layout(name):
    expected = peers.by_pytorch(CALLS[name], ARRAYS)
    peers.assert_agrees(CALLS[name], samples.leaves(ARRAYS), expected, name)

    def main():
        mesh, rng = ad.ProcessMesh(layouts.MESHES["2x2"]), samples.generator(name)
        peers.assert_agrees(CALLS[name], peers.scattered(rng, ARRAYS, mesh), expected, name)

    ad.testing.simulate(main, 5)


def test_a_cut_batch_stays_cut_and_nothing_is_sent():
    def main():
        x = ad.shard_tensor(ARRAYS[0], ad.init_mesh(dp=2), [ad.Shard(0)])
        weight = ad.nn.Parameter(ARRAYS[1])
        with ad.debug.CommDebugMode() as comm:
            results = [
                einops.rearrange(x, "b t (h d) -> h b t d", h=2),
                einops.repeat(x, "b t w -> n b (t m) w", n=2, m=3),
                einops.reduce(x, "b t w -> w b", "mean"),
                opt_einsum.contract("wo,btw->obt", weight, x),
            ]
        assert [y.placements for y in results] == [[ad.Shard(1)]] * 4
        assert comm.get_total_counts() == 0

    ad.testing.simulate(main, 2)


def test_einops_reads_shapes_values_and_dtypes():
    x = ad.to_tensor([[1, 0, 2], [3, 4, 5]])
    assert einops.parse_shape(x, "rows _") == {"rows": 2}
    assert einops.asnumpy(x).tolist() == x.tolist()
    assert einops.reduce(x > 0, "a b -> a", "all").tolist() == [False, True]
    assert einops.reduce(x.astype("bfloat16"), "a b -> a", "mean").tolist() == [1, 4]
    assert isinstance(einops.rearrange(torch.ones(2, 3), "a b -> b a"), torch.Tensor)


def test_transpose_is_numpys():
    for axes in (None, (1, 2, 0)):
        np.testing.assert_array_equal(
            ad.transpose(ARRAYS[0], axes).numpy(), ARRAYS[0].transpose(axes)
        )


@pytest.mark.parametrize(
    "imports",
    [
        "import autodist as ad; assert 'einops' not in sys.modules; import einops",
        "import einops, numpy; einops.rearrange(numpy.ones(1), 'a -> a'); import autodist as ad",
    ],
    ids=["autodist first", "einops first"],
)
def test_either_may_be_imported_first(imports):
    use = "gc.collect(); print(einops.rearrange(ad.arange(4), '(a b) -> b a', a=2).tolist())"
    command = [sys.executable, "-W", "error", "-c", f"import gc, sys; {imports}; {use}"]
    assert subprocess.check_output(command, cwd=ROOT, timeout=60) == b"[[0, 2], [1, 3]]\n"
