"""Layers as functions. They follow PyTorch, with `axis` for `dim`."""

from autodist.nn.functional import spatial
from autodist.nn.functional.classification import cross_entropy, nll_loss
from autodist.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from autodist.nn.functional.spatial import *  # noqa: F403
from autodist.ops import one_hot
from autodist.ops.linalg.contraction import linear
from autodist.ops.nn.attention import scaled_dot_product_attention
from autodist.ops.nn.embedding import embedding
from autodist.ops.nn.gelu import gelu
from autodist.ops.nn.norm import layer_norm, rms_norm

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "embedding",
    "gelu",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "linear",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "rms_norm",
    "scaled_dot_product_attention",
    "smooth_l1_loss",
]
__all__ += spatial.__all__
