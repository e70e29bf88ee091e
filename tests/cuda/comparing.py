"""Holds a function on the CUDA back end to PyTorch in float64."""

import numpy as np
import torch

import autodist as ad

# The error allowed, as a share of the largest expected value: a few roundings of the dtype.
TOLERANCES = {"float64": 1e-13, "float32": 3e-6, "float16": 2e-3, "bfloat16": 1.6e-2}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_close(actual, expected, dtype):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    assert actual.device == "cuda"
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy().astype(float), expected, 0, TOLERANCES[dtype] * scale)


def compare(mine, reference, arrays, dtype, placements=None, constants=()):
    """Values and gradients, on one rank or with each array placed on a mesh of three."""
    arrays = [a.astype(dtype) for a in arrays]
    leaves = [torch.tensor(a.astype(float), requires_grad=True) for a in arrays]
    expected = reference(*leaves, *map(torch.tensor, constants))
    upstream = np.random.default_rng(1).normal(size=expected.shape).astype(dtype)
    slopes = torch.autograd.grad(expected, leaves, torch.tensor(upstream.astype(float)))

    def main():
        inputs = [ad.to_tensor(a, stop_gradient=False) for a in arrays]
        if placements:
            mesh = ad.init_mesh(x=3)
            inputs = [ad.shard_tensor(x, mesh, [p]) for x, p in zip(inputs, placements)]
        out = mine(*inputs, *constants)
        assert_close(out, expected.detach().numpy(), dtype)
        grads = ad.grad(out, inputs, ad.to_tensor(upstream, out.dtype))
        for grad, slope in zip(grads, slopes, strict=True):
            assert grad.dtype == dtype
            assert_close(grad, slope.numpy(), dtype)

    ad.testing.simulate(main, 3 if placements else 1)
