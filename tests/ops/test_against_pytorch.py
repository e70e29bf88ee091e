"""Every public function's values, and gradients of first and second order, against PyTorch's."""

# ruff: noqa: E501  a row of the table is one line

import ast

import numpy as np
import pytest
import torch

import autodist as ad
from tests.ops import test_array_api
from tests.support import peers, samples

_rng = samples.generator("against pytorch")


def _eighths(*shape, low=-16, high=16):
    """Numbers that half precision holds, and that Partial parts add up to exactly."""
    return _rng.permutation(np.arange(low, high) + 0.5)[: np.prod(shape)].reshape(shape) / 8


ARRAYS = {
    "a": _eighths(5, 3),
    "b": _eighths(5, 3),
    "v": _eighths(3),
    "w": _eighths(13),
    "c": _eighths(2, 5, 3),
    "d": _eighths(2, 3, 4),
    "p": _eighths(5, 3, low=2, high=24),
    "u": _eighths(5, 3, low=-7, high=8),
    "q": _eighths(2, 3, 3) + 5 * np.eye(3),
    "ties": np.array([[1.0, 0, 1, 0, 0], [2, 2, 0, -1, 2], [3, -2, 0.5, 0.5, 1]]),
    "none": np.zeros((0, 3)),
    "i": _rng.integers(0, 3, (5, 3)),
    "j": _rng.integers(1, 5, (5, 3)),
    "k": np.array([4, 0, 4, 2]),
    "m": _rng.random((5, 3)) < 0.5,
    "n": _rng.random(3) < 0.5,
}

# An expression in `xp`, and after a bar PyTorch's way of saying it, where that differs.
TABLE = """
xp.add(a, v), xp.subtract(a, v), xp.multiply(a, b), xp.divide(a, p), xp.negative(a), xp.positive(a)
a + 2, 2 - a, a * 3, 3 / p, p ** a, a ** 3, 2 ** a, -a, +a, abs(a), a % p
7 % p | 7 - (7 / p).floor() * p
a // p, 7 // p, xp.floor_divide(a, -p) | (a / p).floor(), (7 / p).floor(), (a / -p).floor()
xp.pow(p, v), xp.pow(ties, 2), xp.pow(ties, 0), xp.square(a), xp.reciprocal(p), xp.sqrt(p)
xp.exp(a), xp.expm1(a), xp.log(p), xp.log1p(u), xp.log2(p), xp.log10(p), xp.logaddexp(a, v)
xp.sin(a), xp.cos(a), xp.tan(u), xp.asin(u), xp.acos(u), xp.atan(a), xp.atan2(a, v), xp.hypot(a, v)
xp.sinh(a), xp.cosh(a), xp.tanh(a), xp.asinh(a), xp.acosh(p + 1), xp.atanh(u)
xp.abs(ties), xp.sign(ties), xp.floor(a), xp.ceil(a), xp.trunc(a), xp.round(8 * a), xp.signbit(a)
xp.remainder(a, -p), xp.copysign(a, v), xp.nextafter(a, b.detach() + 9)
xp.maximum(ties, ties[0]), xp.minimum(ties, ties[0]), xp.where(m, a, v), xp.where(m, a, 0.5)
xp.clip(ties, 0, 1), xp.clip(a, v, None), xp.clip(a, None, 0.5), xp.clip(a, v, u + 1 / 32)
xp.real(a), xp.conj(a), xp.imag(a) | a, a, a * 0
xp.isnan(xp.sqrt(a)), xp.isinf(1 / ties), xp.isfinite(1 / ties)
xp.equal(i, j), xp.not_equal(i, j), i == 1, i != j | i == j, i != j, i == 1, i != j
xp.less(i, j), xp.less_equal(i, j), xp.greater(a, v), xp.greater_equal(i, j), a < 0, i <= 1, i >= j
xp.logical_and(m, n), xp.logical_or(m, i), xp.logical_xor(m, n), xp.logical_not(i), ~m, ~i
xp.bitwise_and(i, j), xp.bitwise_or(i, j), xp.bitwise_xor(i, j), i & 1, 2 ^ i, i << j, 40 >> j
xp.bitwise_left_shift(i, j), xp.bitwise_right_shift(j, i), -i // j, -i % j, i ** j
xp.bitwise_invert(i), xp.astype(a, int), xp.astype(m, a.dtype) | ~i, a.long(), m.double()
xp.sum(c), xp.sum(c, axis=(0, 2)), c.sum(1, keepdims=True), xp.sum(m), xp.sum(none, axis=0)
xp.mean(c), xp.mean(c, axis=1), xp.prod(u), xp.prod(ties, axis=1), xp.prod(none, axis=0)
xp.max(ties), xp.max(ties, axis=1), xp.min(ties, 0) | ties.amax(), ties.amax(1), ties.amin(0)
xp.var(c, axis=1, correction=1), xp.std(c, axis=(0, 2), correction=0), xp.var(a, correction=0)
xp.argmax(ties, axis=1), xp.argmin(ties, axis=1), xp.argmax(c), xp.argmin(c, axis=0, keepdims=True)
xp.any(m, axis=0), xp.all(m, axis=1), xp.all(a), xp.count_nonzero(ties, 1)
xp.logsumexp(c, 1), xp.logsumexp(400 * a, (0, 1)), xp.logsumexp(none, 0)
xp.softmax(c, 1), xp.log_softmax(c, 0)
xp.cumulative_sum(c, axis=1), xp.cumulative_prod(ties, axis=1) | c.cumsum(1), ties.cumprod(1)
xp.cumulative_prod(v, include_initial=True) | xp.cat([xp.ones(1), v]).cumprod(0)
xp.diff(c, axis=1, n=2), xp.diff(a, axis=0, prepend=b, append=v[None]), xp.diff(m)
xp.sort(ties), xp.sort(c, 1) | ties.sort(stable=True)[0], c.sort(1)[0]
xp.argsort(ties, descending=True, stable=True), xp.argsort(c, axis=1)
*xp.topk(w, 2), *xp.topk(c, 4, 1), *xp.topk(w, 3, largest=False), *xp.topk(a, 0)
xp.searchsorted(w, a, sorter=xp.argsort(w)), xp.searchsorted(k, j, side="right", sorter=xp.argsort(k))
xp.nonzero(ties) | ties.nonzero(as_tuple=True)
xp.bincount(k), xp.bincount(k, minlength=7), xp.bincount(k, w[:4].detach())
xp.bincount(k, w[:4]) | xp.zeros(5, dtype=w.dtype).index_add(0, k, w[:4])
xp.unique_values(i), *xp.unique_counts(i) | i.unique(), *i.unique(return_counts=True)
xp.unique_inverse(i) | i.unique(return_inverse=True)
xp.reshape(c, (3, -1)), c.reshape(-1), xp.squeeze(c[:1], 0), xp.broadcast_to(v, (2, 4, 3)), a.T
xp.permute_dims(c, (2, 0, 1)), xp.expand_dims(a, 1) | c.permute(2, 0, 1), a[:, None]
xp.matrix_transpose(c), *xp.broadcast_arrays(a, v) | c.mT, *xp.broadcast_tensors(a, v)
xp.moveaxis(c, (0, 1), (-1, 0)), xp.flip(c, (1, 2)), xp.roll(c, (2, -4), (1, 2)), xp.roll(a, 4)
xp.concat([a, none, b]), xp.concat([a, b], axis=1), xp.stack([a, b], axis=1), xp.tile(a, (2, 1, 3))
*xp.unstack(a, axis=1), *xp.split(w, [2, 7, 20]) | *a.unbind(1), *w.tensor_split([2, 7, 20])
xp.split(d, 2, axis=2) | d.chunk(2, 2)
xp.repeat(a, 2, axis=0), xp.repeat(w[:4], k) | a.repeat_interleave(2, 0), w[:4].repeat_interleave(k)
*xp.meshgrid(v, w, indexing="xy"), *xp.meshgrid(v, w, v, indexing="ij")
xp.pad(a, ((1, 2), (0, 3))), xp.pad(w, 2, constant_values=3) | F.pad(a, (0, 3, 1, 2)), F.pad(w, (2, 2), value=3)
xp.pad(c, ((0, 0), (3, 1), (2, 2)), "reflect") | F.pad(c, (2, 2, 3, 1), "reflect")
xp.pad(c, ((0, 0), (3, 1), (0, 2)), "edge") | F.pad(c, (0, 2, 3, 1), "replicate")
xp.tril(c), xp.triu(c, 1), xp.tril(a, -2)
xp.take(c, k, axis=1), xp.take(a, j), xp.take(w, -j) | c[:, k], a.take(j), w[-j]
xp.take_along_axis(a, j, axis=0), xp.take_along_axis(c, i[None], axis=2) | a.gather(0, j), c.take_along_dim(i[None], 2)
xp.scatter_add(a, 0, j, b), xp.scatter_add(a, 1, i[:4, :2], b) | a.scatter_add(0, j, b), a.scatter_add(1, i[:4, :2], b[:4, :2])
xp.one_hot(j), xp.one_hot(k, 7) | F.one_hot(j), F.one_hot(k, 7)
a[1], a[::2, 1:], c[..., None, -1], a[k], a[j, i], c[:, m], a[m], c[:, k, 1:], d[i % 2, :, i]
xp.matmul(c, d), a @ v, v @ d, v @ v, c @ a.T, none @ d
xp.einsum("bij,bjk->kbi", c, d), xp.einsum("ij,kj,bkl", a, b, c), xp.einsum("i,j", v, w)
xp.einsum("bii->i", q), xp.einsum("...ii", q), xp.einsum("...j,...j->...", c, a), xp.einsum("ji", a)
xp.einsum("ij,ij->j", a, b[:1]), xp.einsum("ij,k->", a, w), xp.einsum("aii,bi->ab", q, a)
xp.tensordot(c, a, 2), xp.tensordot(c, d, ([0, 2], [0, 1])), xp.tensordot(v, w, 0)
xp.vecdot(c, v), xp.vecdot(a, b, axis=-2) | c @ v, (a * b).sum(0)
xp.asarray([a, b]), xp.asarray(a, copy=True) | xp.stack([a, b]), a.clone()
xp.zeros_like(a), xp.ones_like(i), xp.full_like(a, 3), xp.empty_like(a) * 0 | a * 0, i ** 0, a.detach() * 0 + 3, a * 0
la.cross(a, v[None]), la.outer(v, w) | la.cross(a, v[None]), xp.outer(v, w)
la.diagonal(c), la.diagonal(c, offset=-3), la.diagonal(d, offset=1), la.diagonal(a, offset=7)
la.trace(d, offset=1), la.matrix_transpose(a) | la.diagonal(d, offset=1).sum(-1), a.T
la.matmul(c, v), la.vecdot(a, b), la.tensordot(a, v, 1) | c @ v, la.vecdot(a, b), a @ v
la.inv(q), la.det(q), *la.slogdet(-q), la.solve(q, d), la.solve(q, v), la.solve(q[0], d)
la.matrix_power(q, 0), la.matrix_power(q, 1), la.matrix_power(q, 5), la.matrix_power(q, -2)
la.cholesky(q @ q.mT), la.cholesky(q @ q.mT, upper=True), la.eigvalsh(q + q.mT), la.svdvals(c)
(t := la.eigh(q + q.mT)).eigenvalues, t.eigenvectors ** 2
(t := la.svd(c, full_matrices=False)).U ** 2, t.S, t.Vh ** 2
la.svd(d, full_matrices=False).Vh ** 2, la.svd(q).U ** 2, la.svd(c).Vh ** 2
(t := la.svd(c).U[..., 3:]) @ t.mT | xp.eye(5) - c @ la.pinv(c)
(t := la.svd(d).Vh[:, 3:]).mT @ t | xp.eye(4) - la.pinv(d) @ d
*la.qr(c), *la.qr(d), la.qr(q).R, la.qr(q).Q
(t := la.qr(c, mode="complete").Q[..., 3:]) @ t.mT | xp.eye(5) - c @ la.pinv(c)
la.pinv(c), la.pinv(d), la.matrix_rank(c), la.matrix_rank(a[:, :1] * v), la.matrix_rank(c, rtol=0.6)
la.vector_norm(c), la.vector_norm(c, axis=1, ord=3), la.vector_norm(c, axis=(0, 2), ord=-1)
la.vector_norm(ties, axis=1, ord=0), la.vector_norm(a, ord=1), la.vector_norm(a, ord=xp.inf)
la.matrix_norm(c), la.matrix_norm(c, ord="nuc"), la.matrix_norm(c, ord=-2), la.matrix_norm(c, ord=2)
la.matrix_norm(d, ord=1), la.matrix_norm(d, ord=-xp.inf), la.matrix_norm(d, ord=-1)
"""
ROWS = TABLE.strip().splitlines()
NO_PEER = {"from_local", "reshard", "shard_tensor", "to_tensor", "rand", "randint", "randn"}
"""Placing and drawing, which tests/core and test_creation.py check against dense values."""
ABOUT_DTYPES = {"__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype", "result_type"}
"""These take no tensors, and test_array_api.py compares them."""


def compiled(text, **modules):
    """An expression as a function of the arrays that it names, and those arrays."""
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    names = [name for name in ARRAYS if name in used]
    return eval(f"lambda {', '.join(names)}: ({text})", modules), [ARRAYS[name] for name in names]


def ours(row):
    return compiled(row.split(" | ")[0], xp=ad, la=ad.linalg)


class Noting:
    """Stands for a namespace, and notes which of its functions are called."""

    def __init__(self, module):
        self.module, self.called = module, set()

    def __getattr__(self, name):
        value = getattr(self.module, name)

        def noted(*args, **kwargs):
            self.called.add(name)
            return value(*args, **kwargs)

        return noted if callable(value) else value


def test_every_public_function_is_called_by_a_row_that_is_compared_with_a_peer():
    xp, la = Noting(ad), Noting(ad.linalg)
    xp.linalg = la
    for row in ROWS:
        function, arrays = compiled(row.split(" | ")[0], xp=xp, la=la)
        function(*map(ad.to_tensor, arrays))
    for row in test_array_api.ROWS + test_array_api.NEWEST_ROWS:
        eval(f"({row})", {"xp": xp, "np": np, "x": ad.to_tensor(test_array_api.DATA, "float64")})
    for noting, names in [(xp, ad.ops.__all__), (la, ad.linalg.__all__)]:
        functions = {name for name in names if callable(getattr(noting.module, name))}
        assert functions - noting.called - NO_PEER - ABOUT_DTYPES == set()


@pytest.mark.parametrize("row", ROWS)
def test_values_and_two_orders_of_gradients_agree_plain_and_on_a_mesh(row):
    theirs = compiled(row.split(" | ")[-1], xp=torch, la=torch.linalg, F=torch.nn.functional)
    expected, (function, arrays) = peers.by_pytorch(*theirs), ours(row)
    peers.assert_agrees(function, samples.leaves(arrays), expected, row)

    def main():
        mesh, rng = ad.init_mesh(x=2, y=2), samples.generator(row)
        peers.assert_agrees(function, peers.scattered(rng, arrays, mesh), expected, row)

    ad.testing.simulate(main, 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype_and_stays_near_float64(dtype):
    for row in ROWS:
        function, arrays = ours(row)
        halves = samples.leaves(arrays, dtype)
        exact = [x.astype("float64") if x.requires_grad else x for x in halves]
        outputs = peers.as_tuple(function(*halves))
        for y, wanted in zip(outputs, peers.as_tuple(function(*exact))):
            if wanted.dtype != "float64":
                continue
            assert y.dtype == dtype, row
            wanted = wanted.numpy()
            slack = 8 * ad.finfo(dtype).eps * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(y.numpy().astype(float), wanted, 0, slack, err_msg=row)
        slopes = samples.gradients(outputs, halves, row)
        assert all(g is None or g.dtype == dtype for g in slopes), row


def test_changing_a_result_in_place_reaches_an_operand_or_is_refused_only_for_views():
    views = set()
    for row in ROWS:
        function, arrays = ours(row)
        inputs = list(map(ad.to_tensor, arrays))
        for y in peers.as_tuple(function(*inputs)):
            try:
                y[...] = 1
            except RuntimeError:
                views.add(row)
        if not all(np.array_equal(x.numpy(), array) for x, array in zip(inputs, arrays)):
            views.add(row)
    making_views = "reshape permute_dims transpose moveaxis unstack split meshgrid diagonal a[1]"
    assert [row for row in views if not any(name in row for name in making_views.split())] == []
