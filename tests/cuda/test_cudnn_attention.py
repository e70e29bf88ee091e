"""Attention on cuDNN, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist.backend.cuda import attention as own
from autodist.backend.cuda.cudnn import attention
from autodist.nn import functional as F
from tests.cuda import cudnn_cases
from tests.cuda.cudnn_cases import ATTENTIONS
from tests.cuda.cudnn_stand_in import library

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}
SWAMPED = [case for case in ATTENTIONS if "swamped" in case]


def pytorchs(inputs, upstream, is_causal=False, window=None, attn_mask=None, scale=None, **_):
    leaves = [torch.tensor(x.astype("float64"), requires_grad=True) for x in inputs]
    q, k, v = (x.transpose(1, 2) for x in leaves)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
    seen = ((ahead <= 0) | (not is_causal)) & (ahead.abs() < (window or 2**30))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if attn_mask is not None and attn_mask.dtype == bool:
        seen = seen & torch.tensor(attn_mask)
    elif attn_mask is not None:
        with np.errstate(over="ignore"):
            mask = torch.tensor(attn_mask.astype(inputs[0].dtype).astype("float64"))
        seen, scores = seen & mask.isfinite(), scores + mask.nan_to_num(neginf=0)
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    out = (weights @ v).transpose(1, 2)
    return out, *torch.autograd.grad(out, leaves, torch.tensor(upstream.astype("float64")))


def assert_right(case, inputs, upstream, found):
    for mine, theirs in zip(found, pytorchs(inputs, upstream, **ATTENTIONS[case][1]), strict=True):
        bound = TOLERANCES[mine.dtype.name] * theirs.abs().max().item()
        np.testing.assert_allclose(mine.astype("float64"), theirs.detach(), 0, bound)


@pytest.fixture
def only_cudnn(cuda, monkeypatch):
    for name in ("attend", "attend_grad"):
        monkeypatch.setattr(own, name, lambda *_: pytest.fail("our own kernel ran"))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_and_its_gradients_are_pytorchs_and_repeat(only_cudnn, case, dtype):
    inputs, upstream, found = cudnn_cases.attend(case, dtype)
    assert_right(case, inputs, upstream, found)
    again = cudnn_cases.attend(case, dtype)[2]
    assert [x.tobytes() for x in again] == [x.tobytes() for x in found]


@pytest.mark.parametrize(("ranks", "cut"), [(2, 3), (3, 3), (2, 1)])
@pytest.mark.parametrize("case", ["grouped", "window", "both sides", "padded", *SWAMPED])
def test_blocks_of_a_cut_length_go_to_cudnn(cuda, ran, case, ranks, cut, monkeypatch):
    monkeypatch.setattr(attention, "_ROUND_LENGTH", 1)

    def main():
        return cudnn_cases.attend(case, "bfloat16", ad.init_mesh(cp=-1), cut)

    assert_right(case, *ad.testing.simulate(main, ranks)[0])
    blocks = [outputs for outputs in ran if outputs[0].shape[2] != 139]  # less the trials
    assert {len(outputs) for outputs in blocks} == {2, 3} and len(blocks) >= 2 * ranks


@pytest.mark.parametrize("low", [-(2**20), -1e7, -1e9])
def test_our_blocks_and_cudnns_agree_on_masks_that_leave_some_of_a_score(ran, low):
    """Each query that sees only masked keys takes their mean, whichever kernels its blocks get."""
    qkv = (3.5 * np.random.default_rng(0).standard_normal((3, 1, 1, 257, 16))).astype("bfloat16")
    mask = np.where(np.arange(257) < 200, low, 0).astype("bfloat16")

    def main():
        leaves = [ad.to_tensor(x, stop_gradient=False) for x in qkv]
        cut = [ad.reshard(x, ad.init_mesh(cp=-1), [ad.Shard(2)]) for x in leaves]
        out = F.scaled_dot_product_attention(*cut, mask, is_causal=True)[:, :, :200]
        return out.numpy(), ad.grad(out.sum(), leaves[2])[0].numpy()

    weights = np.tril(np.ones((200, 257))) / np.arange(1, 201)[:, None]
    expected = weights @ qkv[2].astype(float), weights.T @ np.ones((1, 1, 200, 16))
    for found, right in zip(ad.testing.simulate(main, 2)[0], expected):
        np.testing.assert_allclose(found.astype(float), right, 0, 2e-2 * np.abs(right).max())
    assert any(outputs[0].shape[2] != 139 for outputs in ran)


@pytest.mark.parametrize("case", ["causal", "cross", "window", "both sides", *SWAMPED])
def test_a_large_backward_goes_in_tiles_of_bounded_workspace(only_cudnn, ran, case, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_IN_BACKWARD", 2**12)
    assert_right(case, *cudnn_cases.attend(case, "bfloat16"))
    tiles = [outputs[:2] for outputs in ran if len(outputs) == 3 and outputs[0].shape[2] != 139]
    assert len(tiles) >= 3 and {x.shape[2] for tile in tiles for x in tile} == {64}


@pytest.mark.parametrize("refused", ["sdpa", "sdpa_backward"])
@pytest.mark.parametrize("case", ["causal", *SWAMPED])
def test_either_pass_may_keep_our_kernels_alone(fake, case, refused, monkeypatch):
    monkeypatch.setenv("AUTODIST_DEVICE", "cuda")
    monkeypatch.setattr(library, "refuses", lambda graph: graph.method == refused)
    with pytest.warns(RuntimeWarning, match="for .*attention.* in bfloat16.*no engine") as seen:
        assert_right(case, *cudnn_cases.attend(case, "bfloat16"))
    assert len(seen) == 1


@pytest.mark.parametrize("output", range(5))
def test_the_trial_sees_an_error_in_any_output(fake, output, monkeypatch):
    def spoil(graph, outputs):
        if 0 <= (at := output - 2 * (graph.method != "sdpa")) < len(outputs):
            outputs[at][1, -1, -1] += 1

    monkeypatch.setenv("AUTODIST_DEVICE", "cuda")
    monkeypatch.setattr(library, "after", spoil)
    with pytest.warns(RuntimeWarning, match="is not the reference's"):
        assert_right("swamped", *cudnn_cases.attend("swamped", "bfloat16"))


def test_heads_are_read_from_one_projection_and_written_for_the_next_with_no_copy(
    fake, monkeypatch
):
    monkeypatch.setenv("AUTODIST_DEVICE", "cuda")
    joined = ad.ones((2, 64, 3, 4, 16), "bfloat16")
    qkv = [joined[:, :, i].swapaxes(1, 2).requires_grad_() for i in range(3)]
    upstream = ad.ones((2, 64, 4, 16), "bfloat16").swapaxes(1, 2)
    for _ in range(2):  # the first time has the trials
        launches, waits = [], fake.waits
        fake.on_launch = launches.append
        out = F.scaled_dot_product_attention(*qkv, is_causal=True)
        for x in (out, *ad.grad(out, qkv, upstream)):
            x.swapaxes(1, 2).reshape(2, 64, 64)
    assert [each.name for each in launches] == ["sdpa", "sdpa_backward"]
    assert fake.waits == waits


@pytest.mark.parametrize(
    "lay",
    [
        lambda x: x[..., 1:17],
        lambda x: x[..., :32:2],
        lambda x: ad.flip(x[..., :16], 2),
        lambda x: ad.broadcast_to(x[:1, :, :, :16], (2, 2, 64, 16)),
        lambda x: x[0, :, :, :16],
        lambda x: x[0, 0, :, :16],
    ],
)
def test_operands_may_lie_in_any_way(only_cudnn, lay):
    values = np.random.default_rng(0).standard_normal((2, 2, 64, 40)).astype("float16")

    def results(dtype, device):
        leaf = ad.to_tensor(values.astype(dtype), device=device).requires_grad_()
        out = F.scaled_dot_product_attention(*[lay(leaf)] * 3, is_causal=True)
        return out.numpy(), ad.grad(out.sum(), leaf)[0].numpy()

    for mine, exact in zip(results("float16", "cuda"), results("float64", "cpu")):
        np.testing.assert_allclose(mine, exact, 0, 3e-3 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 1, 64, 16), "float32", {}),
        ((1, 1, 64, 12), "bfloat16", {}),
        ((1, 1, 64, 136), "bfloat16", {}),
        ((1, 1, 70, 16), "bfloat16", {}),
        ((1, 1, 64, 16), "bfloat16", {"dropout_p": 0.5}),
        ((1, 1, 64, 16), "bfloat16", {"scale": -1}),
        ((1, 1, 64, 16), "bfloat16", {"segment_ids": [0] * 64}),
    ],
)
def test_the_rest_keeps_our_kernels(ran, shape, dtype, options):
    out = F.scaled_dot_product_attention(*[ad.ones(shape, dtype)] * 3, **options)
    assert not ran and out.numpy().astype(float).mean() == pytest.approx(1, 0.1)


def causal(x):
    return F.scaled_dot_product_attention(x, x * 0.5, x, is_causal=True)


def through_backward(function):
    def gradient(x):
        x = x.detach().requires_grad_()
        return ad.grad((function(x) ** 2).sum(), x)[0]

    return gradient


@pytest.mark.parametrize(
    "make",
    [
        lambda: through_backward(lambda x: ad.recompute(causal, x)),
        lambda: through_backward(ad.func.vmap(causal)),
        lambda: ad.func.grad(lambda x: (causal(x) ** 2).sum()),
        lambda: through_backward(ad.to_static(causal)),
    ],
    ids=["recompute", "vmap", "grad", "capture"],
)
def test_cudnn_inside_a_transform_gives_the_same_bits(only_cudnn, make):
    x = ad.to_tensor(np.random.default_rng(0).standard_normal((2, 2, 64, 16)), "bfloat16")
    wanted, function = through_backward(causal)(x).numpy(), make()
    for _ in range(3):
        np.testing.assert_array_equal(function(x).numpy(), wanted)
