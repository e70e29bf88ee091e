"""A mixture of experts, beside the Mixtral block of `transformers` in each of its forms."""

from importlib import import_module
from typing import Any

import numpy as np
import work
from ported import PACKAGES

SIZES = {"few": (1024, 512, 1024, 8), "many": (1024, 256, 256, 64)}
"""Tokens, width, hidden width and experts. Each token takes two."""


def _ours(router: np.ndarray, up: np.ndarray, gate: np.ndarray, down: np.ndarray) -> Any:
    experts, hidden, width = up.shape
    layer = import_module("autodist").nn.MixtureOfExperts(width, hidden, experts)
    weights = {"experts.up": up, "experts.gate": gate, "experts.down": down}
    layer.load_state_dict({"router.weight": router, **weights})
    return layer


def _mixtral(
    form: str, router: np.ndarray, up: np.ndarray, gate: np.ndarray, down: np.ndarray
) -> Any:
    import torch
    from transformers.models.mixtral import MixtralConfig, modeling_mixtral

    sizes = dict(zip(("num_local_experts", "intermediate_size", "hidden_size"), up.shape))
    block = modeling_mixtral.MixtralSparseMoeBlock(
        MixtralConfig(**sizes, experts_implementation=form)
    )
    weights = {"experts.gate_up_proj": np.concatenate([gate, up], 1), "experts.down_proj": down}
    block.load_state_dict(
        {k: torch.tensor(x) for k, x in {"gate.weight": router, **weights}.items()}
    )
    return block


def mixture(side: str, size: str, form: str = "") -> work.Job:
    """Forward and backward."""
    torch, (tokens, width, hidden, experts) = import_module(PACKAGES[side]), SIZES[size]
    shapes = (experts, width), *[(experts, hidden, width)] * 2, (experts, width, hidden)
    rng = np.random.default_rng(0)
    weights = [(rng.normal(size=shape) * shape[-1] ** -0.5).astype("float32") for shape in shapes]
    layer = _mixtral(form, *weights) if side == "torch" else _ours(*weights)
    x, g = (
        torch.tensor(each) for each in rng.normal(size=(2, 4, tokens // 4, width)).astype("float32")
    )
    inputs = [x.requires_grad_(), *layer.parameters()]

    def run() -> Any:
        return torch.autograd.grad(layer(x) if side == "torch" else layer(x)[0], inputs, g)[0]

    cost = {"flops": 3 * 2 * 2 * tokens * 3 * width * hidden, "traffic": 0}
    return work.repeated(run, values=[work.magnitude(run())], **cost)
