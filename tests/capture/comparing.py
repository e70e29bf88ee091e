"""Compares a captured function with the eager one, bit for bit."""

import numpy as np

import autodist as ad
from autodist.core.rng import stream_position
from autodist.ops.array import views
from tests.support import samples


def assert_same(actual, expected):
    if expected is None:
        assert actual is None
        return
    assert (actual._spec, actual.stop_gradient) == (expected._spec, expected.stop_gradient)
    assert (actual._data is None) == (expected._data is None)
    if expected._data is not None:
        parts = [x._local_value().numpy() for x in (actual, expected)]
        np.testing.assert_array_equal(*parts, strict=True)


def reaches(x, tensors):
    """Whether a write into `x` is refused, or goes on to one of `tensors`."""
    root = views.root_of(x)
    return root._view is views.READ_ONLY or (root is not x and id(root) in map(id, tensors))


def outcome(fn, args, leaves):
    with ad.fork_rng(), ad.debug.CommDebugMode() as comm:
        outputs = fn(*args)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        grads = samples.gradients(outputs, leaves, 0)
        sent = comm.get_comm_counts(), comm.get_comm_bytes()
        return outputs, grads, (sent, stream_position(), [reaches(x, leaves) for x in outputs])


def check(eager, captured, *args, extra=(), own=None):
    """Both the first and a later call agree with eager, on gradients and collectives too.

    `extra` are leaves that `eager` closes over, and `own` those of `captured`, if they differ.
    """
    given = [x for x in args if isinstance(x, ad.Tensor)]
    outputs, grads, effects = outcome(eager, args, [*given, *extra])
    for _ in range(2):
        actual = outcome(captured, args, [*given, *(extra if own is None else own)])
        for pair in zip([*actual[0], *actual[1]], [*outputs, *grads], strict=True):
            assert_same(*pair)
        assert actual[2] == effects
    return outputs
