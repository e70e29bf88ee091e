"""Every op's samples on the CUDA back end, against the CPU's results."""

from itertools import chain

import numpy as np
import pytest

import autodist as ad
from tests.ops.test_generated import results
from tests.support import samples

# The error allowed, as a share of the largest value in the result.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def outcome(call, arrays, device, monkeypatch):
    monkeypatch.setenv("AUTODIST_DEVICE", device)
    inputs = [ad.to_tensor(a, stop_gradient=a.dtype.kind not in "fV") for a in arrays]
    if any(a.dtype == "float64" for a in arrays):
        return list(chain(*results(call, inputs)))
    return [*call(*inputs), *samples.gradients(call(*inputs), inputs, 1)]


@pytest.mark.parametrize("name", samples.SAMPLED)
def test_an_op_and_its_gradients_match_the_cpu_in_every_float_dtype(name, cuda, monkeypatch):
    for call, drawn in samples.calls(name):
        for dtype in TOLERANCES if any(a.dtype == "float64" for a in drawn) else ["float64"]:
            arrays = [a.astype(dtype) if a.dtype == "float64" else a for a in drawn]
            expected, actual = (outcome(call, arrays, d, monkeypatch) for d in ("cpu", "cuda"))
            for mine, theirs in zip(actual, expected, strict=True):
                assert (mine is None) == (theirs is None)
                if mine is None:
                    continue
                assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
                assert (mine._data.shape, mine._data.dtype) == (theirs.shape, theirs.dtype)
                got, wanted = (x.numpy().astype(complex) for x in (mine, theirs))
                single = {"float32", "complex64"} & {x.dtype.name for x in (mine, *arrays)}
                tolerance = max(TOLERANCES[dtype], TOLERANCES["float32"] * bool(single))
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(got, wanted, 0, tolerance * scale, err_msg=dtype)


def test_topk_takes_the_first_of_equals(cuda):
    x = ad.to_tensor([[0.0, 5, 1, 5, 0, 7, 5, 0, 0], [3] * 9])
    assert x.device == "cuda" and ad.topk(x, 2).indices.tolist() == [[5, 1], [0, 1]]
