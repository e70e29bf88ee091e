"""Softmax and its gradient lie exactly where Paddle's rules put them, on a 2 x 2 x 2 mesh."""

from functools import cache

import numpy as np

import autodist as ad
from tests.support.layouts import parse

SHAPE = (32, 48, 128)
# The axis, the placements of each operand, and those of the result.
SOFTMAX = [
    (0, "S0.0 S0.1 S1", "R R S1"),
    (-3, "S0.0 S0.1 S1", "R R S1"),
    (1, "S0.0 S0.1 S1", "S0.0 S0.1 R"),
]
SOFTMAX_GRAD = [
    (0, "S0.0 S0.1 S1", "S0.0 S0.1 S1", "R R S1"),
    (0, "S0.0 S0.1 S1", "S0 S1.0 S1.1", "R S1.0 S1.1"),
    (1, "S0.0 S0.1 S1", "S1.0 S1.1 S0", "S0.0 S0.1 S0.2"),
    (1, "S0.0 S0.1 R", "R R S2", "S0.0 S0.1 S2"),
    (-1, "S0 S1 R", "S1.0 S1.1 R", "S1.0 S1.1 R"),
    (-1, "S0 S1 R", "S0.0 S0.1 R", "S0.0 S0.1 R"),
    (-1, "S0 S1.0 S1.1", "S1.0 S1.1 R", "S0 S1.0 S1.1"),
]


@cache
def dense(axis):
    """Logits, an upstream gradient, and NumPy's softmax and its gradient."""
    logits, upstream = np.random.default_rng(0).normal(size=(2, *SHAPE))
    out = np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)
    return logits, upstream, out, out * (upstream - (upstream * out).sum(axis, keepdims=True))


def exact_cases():
    mesh = ad.init_mesh(x=2, y=2, z=2)
    for axis, *layouts, expected in SOFTMAX + SOFTMAX_GRAD:
        logits, upstream, out, slope = dense(axis % 3)
        x = ad.shard_tensor(logits, mesh, parse(layouts[0]), stop_gradient=False)
        g, y = ad.shard_tensor(upstream, mesh, parse(layouts[-1])), ad.softmax(x, axis)
        result, value = y, out
        if len(layouts) == 2:
            result = ad.ops.softmax_grad(ad.shard_tensor(out, mesh, parse(layouts[0])), g, axis)
            value = slope
        assert result.placements == parse(expected), (axis, layouts)
        np.testing.assert_allclose(result._local_value(), value[result.local_slices], atol=1e-13)
        (grad,) = ad.grad(y, x, g)
        assert grad.placements == x.placements
        np.testing.assert_allclose(grad._local_value(), slope[grad.local_slices], atol=1e-13)


def test_exact_cases_in_simulate():
    ad.testing.simulate(exact_cases, 8)
