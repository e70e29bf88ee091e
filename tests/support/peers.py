"""Compares a function's values and gradients, to second order, with PyTorch's."""

import numpy as np
import torch

import autodist as ad
from tests.support import layouts, samples


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _orders(grad, weight, outputs, inputs):
    """The outputs, then two rounds of gradients of randomly weighted sums. None means zero."""
    wanted, rounds = [x for x in inputs if x.requires_grad], [outputs]
    for order in (1, 2):
        live = {i: y for i, y in enumerate(rounds[-1]) if y is not None and y.requires_grad}
        upstream = [weight(samples.weights(order, i, y)) for i, y in live.items()]
        options = {"create_graph": order == 1, "allow_unused": True}
        slopes = grad([*live.values()], wanted, upstream, **options) if live else None
        rounds.append(slopes or [None] * len(wanted))
    return rounds


def by_pytorch(function, arrays):
    inputs = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    rounds = _orders(torch.autograd.grad, torch.tensor, as_tuple(function(*inputs)), inputs)
    return [[None if y is None else y.numpy(force=True).copy() for y in each] for each in rounds]


def assert_agrees(function, inputs, expected, context, tolerance=1e-8):
    """Checks `function` on tensors against what `by_pytorch` gave. Every rank calls it."""
    rounds = _orders(ad.grad, np.asarray, as_tuple(function(*inputs)), inputs)
    for order, (mine, theirs) in enumerate(zip(rounds, expected)):
        for y, wanted in zip(mine, theirs, strict=True):
            label = f"order {order} of {context} on {[x._spec for x in inputs]}"
            if y is not None and wanted is not None:
                assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), label
            if y is None or y._data is not None:
                assert y is None or y._data.shape == y.local_shape, label
                if y is None or wanted is None:
                    values = 0 if y is None else y.numpy(), 0 if wanted is None else wanted
                    np.testing.assert_allclose(*values, tolerance, tolerance, err_msg=label)
                else:
                    layouts.assert_holds(y, wanted, tolerance, label)


def scattered(rng, arrays, mesh, kinds=(ad.ReduceType.kRedSum,)):
    """Leaves with these values on random layouts. Only floats are ever Partial."""
    return [
        layouts.place(
            rng,
            a,
            mesh,
            layouts.random_placements(rng, mesh.ndim, a.ndim, kinds if a.dtype.kind == "f" else ()),
            stop_gradient=a.dtype.kind != "f",
        )
        for a in arrays
    ]
