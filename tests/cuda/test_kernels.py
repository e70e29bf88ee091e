"""The CUDA kernels against PyTorch in float64, at sizes that take several warps, blocks and bands.

With a GPU these are also what compute-sanitizer watches.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional as theirs

import autodist as ad
from autodist.backend.cuda import attention as cuda_attention
from autodist.backend.cuda import kernels as cuda_kernels
from autodist.backend.cuda import launch as cuda_launch
from autodist.nn import functional as F
from autodist.ops.nn.gelu import normal_cdf
from tests.cuda.comparing import TOLERANCES, assert_close, compare, normal
from tests.support import layouts

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture(params=TOLERANCES)
def dtype(request):
    return request.param


@pytest.mark.parametrize(("shape", "axis"), [((3, 4501), 1), ((2, 1024), 1), ((5, 3, 2), 0)])
def test_softmaxes(shape, axis, dtype):
    x = normal(*shape) * 3 + 50
    compare(lambda x: ad.softmax(x, axis), lambda x: x.softmax(axis), [x], dtype)
    compare(lambda x: ad.log_softmax(x, axis), lambda x: x.log_softmax(axis), [x], dtype)


def test_softmax_and_max_treat_infinities_and_nans_as_pytorch_does(dtype):
    x = normal(4, 1100).astype(dtype)
    x[0, 5:], x[1], x[2, 1050], x[3, 7] = -np.inf, -np.inf, np.nan, np.inf
    reference = torch.tensor(x.astype(float))
    assert_close(ad.softmax(ad.to_tensor(x)), reference.softmax(1).numpy(), dtype)
    assert_close(ad.to_tensor(x).max(1), reference.amax(1).numpy(), dtype)


@pytest.mark.parametrize("shape", [(3, 1501), (1100, 6), (2, 3, 768)])
def test_norms(shape, dtype):
    width, arrays = shape[-1:], [normal(*shape) + 3, normal(shape[-1]), normal(1, shape[-1])[0]]
    pair = (lambda x, w, b, f=f: f.layer_norm(x, width, w, b) for f in (F, theirs))
    compare(*pair, arrays, dtype)
    pair = (lambda x, f=f: f.rms_norm(x, width, None, 1e-3) for f in (F, theirs))
    compare(*pair, arrays[:1], dtype)


def test_gelu_on_a_part_that_starts_off_alignment(dtype):
    x = normal(2503) * 3
    for form in ("none", "tanh"):
        pair = (lambda x, f=f, form=form: f.gelu(x[1:], approximate=form) for f in (F, theirs))
        compare(*pair, [x], dtype)
    compare(normal_cdf, torch.special.ndtr, [x], dtype)


@pytest.mark.parametrize("classes", [2, 3301])
def test_cross_entropy_on_a_sharded_vocabulary(classes, dtype):
    target = np.array([0, classes - 1, -100, classes // 3, classes // 2])
    pair = (lambda x, t, f=f: f.cross_entropy(x, t, reduction="none") for f in (F, theirs))
    compare(*pair, [normal(5, classes) * 4], dtype, [ad.Shard(1)], [target])


@pytest.mark.parametrize("shape", [(2, 5), (11, 1030)])
def test_embedding_on_a_sharded_vocabulary_with_repeated_ids(shape, dtype, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "_IDS_AT_ONCE", 50)
    ids = np.random.default_rng(0).integers(shape[0], size=(3, 27))
    pair = (lambda w, ids, f=f: f.embedding(ids, w) for f in (F, theirs))
    compare(*pair, [normal(*shape)], dtype, [ad.Shard(0)], [ids])


@pytest.mark.parametrize("placement", [ad.Shard(1), ad.Shard(2)])
@pytest.mark.parametrize("mask", ["causal", (2, 1, 29, 21), (1, 2, 1, 21), (29, 1)])
def test_attention_in_bands(mask, placement, dtype, monkeypatch):
    monkeypatch.setattr(cuda_attention, "_SCORES_AT_ONCE", 1)
    causal, arrays = (
        mask == "causal",
        [normal(2, 2, 29, 6), normal(2, 2, 21, 6), normal(2, 2, 21, 5)],
    )
    masks = [] if causal else [normal(*mask) > -0.5]
    pair = (
        lambda *xs, f=f: f.scaled_dot_product_attention(*xs, is_causal=causal) for f in (F, theirs)
    )
    compare(*pair, arrays, dtype, [placement] * 3, masks)


def test_attention_over_many_keys_with_scores_too_large_for_half_precision(dtype):
    q, k, v = normal(1, 3, 8), normal(1, 1100, 8), normal(1, 1100, 4)
    q[..., 0] = k[..., 0] = 300
    pair = (lambda *xs, f=f: f.scaled_dot_product_attention(*xs, scale=2**-14) for f in (F, theirs))
    mine, reference = pair
    arrays = [a.astype(dtype) for a in (q, k, v)]
    expected = reference(*[torch.tensor(a.astype(float)) for a in arrays]).numpy()
    assert_close(mine(*map(ad.to_tensor, arrays)), expected, dtype)
    compare(mine, reference, [q[..., 1:] * 128, k[..., 1:] * 64, v], dtype)


def test_products_of_transposed_broadcast_sliced_and_reversed_operands(dtype):
    arrays = [normal(2, 3, 7, 5), normal(3, 7, 9)]
    compare(*[lambda x, y: x.mT @ y] * 2, arrays, dtype)
    compare(*[lambda x, y: x[0, :, 1:6, :3] @ y[:, 2:5, ::2]] * 2, arrays, dtype)
    compare(*[lambda x, y: x[:, :1, :1].mT @ y[:1, :1]] * 2, arrays, dtype)
    compare(lambda x, y: x.mT @ y[0, ::-1], lambda x, y: x.mT @ y[0].flip(0), arrays, dtype)
    compare(F.linear, theirs.linear, [normal(2, 600, 5), normal(13, 5), normal(13)], dtype)


def test_long_sums_accumulate_in_float32(dtype):
    ones = ad.ones((1100, 9), dtype)
    for total, expected in [(ones.sum(0), np.full(9, 1100.0)), (ones.sum(), np.array(9900.0))]:
        np.testing.assert_array_equal(total.numpy(), expected.astype(dtype))


def test_partial_parts_are_added_in_float32_and_rounded_once(cuda, dtype):
    parts = [(normal(7, 301, n)[..., 0]).astype(dtype) for n in range(1, 6)]
    wide = "float64" if dtype == "float64" else "float32"
    expected = sum(part.astype(wide) for part in parts).astype(dtype)
    given = [cuda.from_host(part) for part in parts[:-1]] + [cuda.from_host(parts[-1].T.copy()).T]
    total = cuda.combine(ad.ReduceType.kRedSum, given, given[1])
    assert total is given[1]
    np.testing.assert_array_equal(cuda.to_host(total), expected)


@pytest.mark.parametrize("text", ["S1 S2", "S0 R"])
def test_random_draws_equal_the_cpus_on_any_layout(text, dtype):
    def draws(device, placed):
        mesh = ad.init_mesh(x=-1, y=2 if placed else 1, device=device)
        where = {"mesh": mesh, "placements": layouts.parse(text)}
        ad.seed(3)
        shape, ones = (2, 37, 21), ad.ones((2, 37, 21), dtype, **where)
        *qkv, upstream = (
            ad.shard_tensor(a, **where, dtype=dtype if placed else "float64", stop_gradient=False)
            for a in normal(4, 2, 3, 9, 4).astype(dtype)
        )
        mixed = F.scaled_dot_product_attention(*qkv, dropout_p=0.4, is_causal=True)
        exact = [ad.rand(shape, dtype, **where), F.dropout(ones, 0.3), F.dropout(ones, 1.0)]
        exact += [ad.randint(-7, 2**40, shape, **where), ad.randint(-5, 9, shape, "int8", **where)]
        rounded = [ad.randn(shape, dtype, **where), mixed, *ad.grad(mixed, qkv, upstream.detach())]
        return [x.numpy() for x in exact], rounded

    exact, rounded = ad.testing.simulate(lambda: draws("cpu", False), 1)[0]

    def main():
        mine = draws("cuda", True)
        for actual, expected in zip(mine[0], exact, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        for actual, expected in zip(mine[1], wanted, strict=True):
            assert_close(actual, expected, dtype)

    wanted = [x.numpy().astype(float) for x in rounded]
    ad.testing.simulate(main, 6)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_on_more_tensors_than_one_launch_holds(name, dtype):
    arrays = [normal(size).astype(dtype) for size in (0, 2049, 1024, *range(1, 70))]
    mine = [ad.nn.Parameter(ad.to_tensor(a)) for a in arrays]
    reference = [torch.tensor(a.astype(float), requires_grad=True) for a in arrays]
    optimizers = [
        getattr(optim, name)(weights, lr=0.25, weight_decay=0.1)
        for optim, weights in ((ad.optim, mine), (torch.optim, reference))
    ]
    for step in range(2):
        for x, y in zip(mine, reference):
            grad = (normal(step + 1, len(x))[0] + 5).astype(dtype)
            x.grad, y.grad = ad.to_tensor(grad), torch.tensor(grad.astype(float))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ad.concat(mine), torch.cat(reference).detach().numpy(), dtype)


@pytest.mark.parametrize("power", [2, 2.5, np.inf])
def test_the_norm_of_more_gradients_than_one_launch_holds(power, dtype):
    grads = [normal(size).astype(dtype) for size in (0, 20001, *range(1, 130))]
    weights = [ad.nn.Parameter(ad.to_tensor(grad)) for grad in grads]
    for weight in weights:
        weight.grad = weight.detach()
    expected = np.linalg.norm(np.concatenate(grads).astype(float), power)
    norm = ad.nn.utils.clip_grad_norm_(weights, 1, power)
    assert_close(norm, np.array(expected), norm.dtype.name)


def test_the_norm_of_real_and_complex_gradients_together():
    weights = [ad.nn.Parameter(ad.to_tensor(np.array([each]))) for each in (12.0, 3 + 4j)]
    for weight in weights:
        weight.grad = weight.detach()
    assert ad.nn.utils.clip_grad_norm_(weights, 1).item() == pytest.approx(13)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "complex64", "int8", "uint64", "bool"])
def test_adding_at_repeated_indices_gives_numpys_bits(cuda, kind):
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(5, size=70), rng.integers(0, 4, (70, 3)) / 3 * 3
    rows = (rows * (1 + 2j) / 7 if kind == "complex64" else rows).astype(kind)
    expected, out = np.zeros((6, 3), kind), cuda.xp.zeros((6, 3), kind)
    np.add.at(expected, ids, rows)
    cuda.xp.add.at(out, cuda.from_host(ids), cuda.from_host(rows))
    np.testing.assert_array_equal(cuda.to_host(out), expected)


def test_half_precision_rounds_to_nearest_even_and_keeps_infinities(cuda):
    for half, ulp in [("float16", 2.0**-10), ("bfloat16", 2.0**-7)]:
        x = np.array([1, 1 + ulp, -1, np.inf, np.nan, 6e4, 2e38]).astype("float32")
        y = np.array([ulp / 2, ulp / 2, -ulp * 0.75, 1, 1, 6e4, 2e38]).astype("float32")
        with np.errstate(over="ignore"):
            parts = [each.astype(half) for each in (x, y)]
            expected = (parts[0].astype("float32") + parts[1].astype("float32")).astype(half)
        total = cuda.combine(ad.ReduceType.kRedSum, list(map(cuda.from_host, parts)))
        np.testing.assert_array_equal(cuda.to_host(total).astype(float), expected.astype(float))


def test_the_launcher_refuses_an_array_of_another_dtype_or_order(cuda):
    x, float32 = cuda.xp.zeros((4, 4), "float32"), np.dtype("float32")
    for bad in (x.T, x.astype("float64")):
        with pytest.raises(TypeError, match=r"softmax\(const T\* in\) takes a contiguous float32"):
            cuda.launch.grid("softmax", float32, 4, cuda_launch.WARP, x, bad, 4, False)
