"""Our own float32 matrix products against NumPy's in float64."""

import numpy as np
import pytest

import autodist as ad
from autodist.backend import backend_for
from autodist.backend.base import Frame
from autodist.backend.cpu import _native
from autodist.backend.cpu import kernels as cpu_kernels
from autodist.nn import functional as F

pytestmark = pytest.mark.skipif(not _native.has_avx2, reason="the kernel needs AVX2")
RNG = np.random.default_rng(0)
# Every remainder of a tile, and more than one block along each of the three dims.
SIZES = [(m, 17 + 3 * m, 16 + 5 * m) for m in range(1, 20)]
SIZES += [(1, 1, 1), (1600, 9, 20), (7, 1030, 300), (25, 16, 4200), (48, 128, 64)]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "spaced": lambda x: np.repeat(np.repeat(x, 2, 0), 3, 1)[::2, ::3],
    "padded": lambda x: np.pad(x, 3, constant_values=np.nan)[3:-3, 3:-3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "constant": lambda x: np.broadcast_to(x[:1, :1], x.shape),
}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def judge_of(x, y):
    """What checks a result against the product of these, plus any bias."""
    x, y = x.astype(float), y.astype(float)
    exact, magnitude = x @ y, np.abs(x) @ np.abs(y)

    def judge(actual, bias=0):
        # The classical bound for a float32 sum of that many terms, in any order.
        bound = (x.shape[-1] + 2) * 2.0**-24 * (magnitude + np.abs(bias))
        assert actual.dtype == np.float32 and (np.abs(actual - (exact + bias)) <= bound).all()

    return judge


def assert_product(actual, x, y, bias=0):
    judge_of(x, y)(actual, bias)


@pytest.mark.parametrize("left", LAYOUTS)
def test_every_size_and_layout(left):
    for m, k, n in SIZES:
        for right in LAYOUTS:
            x, y, bias = LAYOUTS[left](normal(m, k)), LAYOUTS[right](normal(k, n)), normal(2 * n)
            guarded = np.full((m + 2, n), np.nan, np.float32)
            out = guarded[1:-1]
            judge = judge_of(x, y)
            judge(_native.matmul(out, x, y))
            judge(_native.outer_sum(out, x.T, y))
            judge(_native.linear(out, x, y.T, bias[::2]), bias[::2])
            assert np.isnan(guarded[[0, -1]]).all()


def test_nan_and_infinity_stay_in_their_row_and_column():
    x, y = normal(19, 21), normal(21, 23)
    x[3, 20], x[18, 0], y[5, 22] = np.nan, np.inf, -np.inf
    with np.errstate(all="ignore"):
        expected = x.astype(float) @ y
    out = _native.matmul(np.empty((19, 23), np.float32), x, y)
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_layers_use_it_on_any_leading_dims(ranks, monkeypatch):
    monkeypatch.setattr(_native, "has_avx512", False)
    monkeypatch.setattr(backend_for("cpu"), "preparers", cpu_kernels.preparers(threads=1))
    calls, real = [], _native.linear
    monkeypatch.setattr(_native, "linear", lambda *given: calls.append(1) or real(*given))
    arrays, upstream = (normal(9, 7, 18), normal(20, 18), normal(20)), normal(7, 9, 20)

    def main():
        mesh = ad.init_mesh(x=ranks, device="cpu")
        x, w, b = (
            ad.shard_tensor(a, mesh, [p], stop_gradient=False)
            for a, p in zip(arrays, [ad.Shard(0), ad.Replicate(), ad.Replicate()])
        )
        y = F.linear(ad.permute_dims(x, (1, 0, 2)), w, b)
        shifted = F.linear(x, w, 2.0)  # a scalar bias is left to NumPy
        return [each.numpy() for each in (y, shifted, *ad.grad(y, [x, w], upstream))]

    y, shifted, x_grad, w_grad = ad.testing.simulate(main, ranks)[0]
    x, w, b = arrays
    assert len(calls) == ranks
    assert_product(y, x.swapaxes(0, 1), w.T, b)
    assert_product(shifted, x, w.T, 2.0)
    assert_product(x_grad, upstream.swapaxes(0, 1), w)
    assert_product(w_grad, upstream.reshape(-1, 20).T, x.swapaxes(0, 1).reshape(-1, 18))


@pytest.mark.parametrize(("m", "ours"), [(15, False), (16, True), (1023, True), (1024, False)])
def test_blas_keeps_the_thinnest_and_the_thickest_products(m, ours, monkeypatch):
    monkeypatch.setattr(_native, "has_avx512", False)
    shapes = (m, 2048), (2048, 2048), (m, 2048)
    boxes = tuple(tuple(map(range, shape)) for shape in shapes)
    frame = Frame(shapes[:2], boxes[:2], shapes[2:], boxes[2:], ad.float32, shapes[2])
    assert (cpu_kernels.preparers(threads=1)["matmul"](ad.float32, frame) is not None) == ours
