"""The calls that go to cuDNN. Tests check their values, and real_cudnn.py builds their plans."""

import numpy as np

import autodist as ad
from autodist.nn import functional as F

CONVOLUTIONS = {
    "stem": ("conv2d", [(2, 3, 18, 17), (8, 3, 7, 7), (8,)], {"stride": 2, "padding": 3}),
    "sparse": ("conv2d", [(2, 8, 14, 8), (4, 8, 1, 2)], {"stride": (4, 3), "padding": (0, 3)}),
    "grouped": ("conv2d", [(1, 6, 9, 8), (4, 3, 3, 2)], {"groups": 2, "dilation": (2, 1)}),
    "depthwise": ("conv2d", [(2, 8, 7, 7), (8, 1, 3, 3), (8,)], {"groups": 8, "padding": 1}),
    "1-D": ("conv1d", [(3, 5, 11), (2, 5, 4)], {"stride": 3, "padding": 2}),
    "3-D": ("conv3d", [(1, 2, 4, 6, 5), (3, 2, 2, 3, 3)], {"stride": (1, 2, 1), "padding": 1}),
    "transposed": (
        "conv_transpose2d",
        [(2, 4, 7, 5), (4, 3, 3, 4), (3,)],
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "sparse transposed": (
        "conv_transpose1d",
        [(2, 4, 6), (4, 3, 2)],
        {"stride": 5, "output_padding": 3},
    ),
}


def padding(keys, low):
    """One sample padded at its start and one at its end, as a boolean mask or with `low` added."""
    real = np.stack([np.arange(keys) >= 37, np.arange(keys) < keys - 9]).reshape(2, 1, 1, keys)
    return real if low is None else np.where(real, 0, low)


def swamped_rows(length):
    """Every third query has only huge masks, whose highest lie among the last keys."""
    levels = np.where(np.arange(length) < length - 9, -1e38, -1e25)
    return np.where(np.arange(length)[:, None] % 3, 0, levels)


def slopes(heads, length):
    """ALiBi: a bias for each head, which samples share."""
    distance = np.abs(np.arange(length) - np.arange(length)[:, None])
    return -distance / 2.0 ** np.arange(3, 3 + heads).reshape(heads, 1, 1)


GROUPED = [(2, 128, 4, 32), (2, 128, 2, 32), (2, 128, 2, 32)]
ATTENTIONS = {  # operands as (batch, length, heads, width)
    "causal": ([(2, 128, 3, 64)] * 3, {"is_causal": True}),
    "cross": ([(2, 64, 2, 128), (2, 192, 2, 128), (2, 192, 2, 72)], {"scale": 0.05}),
    "unseen keys": ([(1, 64, 1, 64), (1, 192, 1, 64), (1, 192, 1, 64)], {"is_causal": True}),
    "grouped": (GROUPED, {"is_causal": True, "enable_gqa": True}),
    "window": (GROUPED, {"is_causal": True, "enable_gqa": True, "window": 65}),
    "both sides": ([(1, 192, 2, 32)] * 3, {"window": 65}),
    "padded": ([(2, 128, 2, 16)] * 3, {"is_causal": True, "attn_mask": padding(128, None)}),
    "swamped": ([(2, 128, 2, 16)] * 3, {"is_causal": True, "attn_mask": padding(128, -1e38)}),
    "unevenly swamped": (
        [(2, 128, 2, 16)] * 3,
        {"is_causal": True, "attn_mask": padding(128, -(1e30 * 7 ** (np.arange(128) % 5)))},
    ),
    "swamped rows": ([(2, 128, 2, 16)] * 3, {"attn_mask": swamped_rows(128)}),
    "biased": ([(2, 64, 2, 16)] * 3, {"attn_mask": slopes(2, 64)}),
}


def with_gradients(function, inputs, mesh=None, placements=None):
    """The inputs, a random upstream gradient, and the result with each input's gradient."""
    leaves = [ad.to_tensor(x).requires_grad_() for x in inputs]
    out = function(ad.reshard(leaves[0], mesh, placements) if mesh else leaves[0], *leaves[1:])
    upstream = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    out.backward(ad.to_tensor(upstream))
    return inputs, upstream, [out.numpy(), *(x.grad.numpy() for x in leaves)]


def convolve(case, dtype, *layout):
    (name, shapes, options), rng = CONVOLUTIONS[case], np.random.default_rng(0)
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return with_gradients(lambda *xs: getattr(F, name)(*xs, **options), inputs, *layout)


def attend(case, dtype, mesh=None, cut=3):
    """With a mesh, the first `cut` of q, k and v are cut along their length."""
    (shapes, options), rng = ATTENTIONS[case], np.random.default_rng(0)

    def attention(*inputs):
        qkv = [x.swapaxes(1, 2) for x in inputs]
        if mesh is not None:
            qkv[:cut] = [ad.reshard(x, mesh, [ad.Shard(2)]) for x in qkv[:cut]]
        return F.scaled_dot_product_attention(*qkv, **options).swapaxes(1, 2)

    return with_gradients(attention, [rng.standard_normal(x).astype(dtype) for x in shapes])
