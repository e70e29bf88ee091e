"""What OpInfo's samples leave out: traffic, ties, repeated indices, NaN and bad input."""

import math

import numpy as np
import pytest
import torch as pytorch

import autodist as ad
import autodist.torch as torch
from tests.support import peers

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4, 4))
IDS = RNG.integers(4, size=(5, 4, 3))

ROW_BY_ROW = {
    "gather": lambda x, ids: x.gather(2, ids),
    "take_along_dim": lambda x, ids: x.take_along_dim(ids, 2),
    "index_select": lambda x, ids: x.index_select(1, torch.tensor([3, 0])),
    "scatter": lambda x, ids: x.scatter(2, ids, x),
    "scatter of a number": lambda x, ids: x.scatter(2, ids, 1.5),
    "scatter_add": lambda x, ids: x.scatter_add(2, ids, x),
    "scatter into zeros": lambda x, ids: torch.zeros(5, 4, 4).double().scatter(2, ids, x),
    **{
        f"scatter_reduce {how}": lambda x, ids, how=how: x.scatter_reduce(
            2, ids, x, how, include_self=False
        )
        for how in ("prod", "mean", "amax")
    },
    "index_add": lambda x, ids: x.index_add(1, torch.tensor([3, 3]), x[:, :2]),
    "index_copy": lambda x, ids: x.index_copy(1, torch.tensor([3, 0]), x[:, :2]),
    "index_fill": lambda x, ids: x.index_fill(1, torch.tensor([3, 0]), 2),
    "masked_fill": lambda x, ids: x.masked_fill(x > 0, -math.inf),
    "repeat_interleave": lambda x, ids: x.repeat_interleave(3, 1),
    "sort": lambda x, ids: x.sort(1).values,
    "kthvalue": lambda x, ids: x.kthvalue(2, 1).values,
    "median": lambda x, ids: x.median(1).values,
    "mode": lambda x, ids: x.mode(1).values,
    "quantile": lambda x, ids: x.quantile(0.3, 1),
    "searchsorted": lambda x, ids: torch.searchsorted(x.sort().values, x),
    "bucketize": lambda x, ids: torch.bucketize(x, torch.tensor([0.0, 1.0])),
    "isin": lambda x, ids: torch.isin(ids, torch.arange(2, 20)),
    "multinomial": lambda x, ids: x[:, 0].exp().multinomial(2),
    "multinomial with replacement": lambda x, ids: x[:, 0].exp().multinomial(9, True),
    "bernoulli": lambda x, ids: x.sigmoid().bernoulli(),
    "normal": lambda x, ids: torch.normal(x, 2.0),
    "baddbmm": lambda x, ids: x.baddbmm(x, x, beta=2),
    "cdist": lambda x, ids: torch.cdist(x, x[:, :2], 1.5),
    "cdist by products": lambda x, ids: torch.cdist(x, x + 1, 2, "use_mm_for_euclid_dist"),
    "norm": lambda x, ids: x.norm(dim=1),
    "diag_embed": lambda x, ids: x.diagonal(1, 1, 2).diag_embed(-1),
    "lu": lambda x, ids: torch.linalg.lu_solve(*torch.linalg.lu_factor(x), x),
    "solve_ex": lambda x, ids: torch.linalg.solve_ex(x, x[:, 0]).result,
    "matrix_exp": lambda x, ids: x.matrix_exp(),
    "lstsq": lambda x, ids: torch.linalg.lstsq(x[..., :2], x).solution,
}


def test_a_cut_batch_stays_cut_and_nothing_is_sent():
    def main():
        mesh = ad.init_mesh(x=2)
        for name, function in ROW_BY_ROW.items():
            x = ad.shard_tensor(X, mesh, [ad.Shard(0)], stop_gradient=False)
            with ad.debug.CommDebugMode() as comm:
                y = function(x, ad.shard_tensor(IDS, mesh, [ad.Shard(0)]))
                if y.requires_grad:
                    y.backward(ad.ones_like(y))
            assert (y.placements, comm.get_comm_bytes()) == ([ad.Shard(0)], 0), name

    ad.testing.simulate(main, 2)


AGGREGATES = {
    "index_add": lambda zeros, ids, rows: zeros.index_add(0, ids, rows),
    "scatter_add": lambda zeros, ids, rows: zeros.scatter_add(
        0, ids[:, None].expand_as(rows), rows
    ),
    "index_put": lambda zeros, ids, rows: zeros.index_put([ids], rows, accumulate=True),
    "index_copy": lambda zeros, ids, rows: zeros.index_copy(0, ids, rows),
    "amax": lambda zeros, ids, rows: zeros.index_reduce(0, ids, rows, "amax", include_self=False),
    "mean": lambda zeros, ids, rows: zeros.index_reduce(0, ids, rows, "mean"),
}


@pytest.mark.parametrize("placement", [ad.Replicate(), ad.Shard(0)], ids=str)
@pytest.mark.parametrize(("nodes", "edges"), [(4000, 40), (40, 4000)])
def test_message_passing_sends_the_rows_or_the_dense_result_whichever_is_less(
    nodes, edges, placement
):
    ends = RNG.integers(nodes, size=(2, edges))

    def main():
        mesh = ad.init_mesh(x=2)
        sources, targets = (ad.shard_tensor(each, mesh, [ad.Shard(0)]) for each in ends)
        for name, aggregate in AGGREGATES.items():
            h = ad.ones((nodes, 32), mesh=mesh, placements=[placement], stop_gradient=False)
            with ad.debug.CommDebugMode() as comm:
                y = aggregate(torch.zeros_like(h), targets, h[sources].sin()).tanh()
                y.sum().backward()
            assert y.placements == h.grad.placements == [placement], name
            # The larger of the two is 100 times the smaller.
            assert comm.get_comm_bytes() < 5 * min(nodes, edges) * 32 * 4, name

    ad.testing.simulate(main, 2)


def test_the_gradient_of_a_few_rows_of_a_large_table_travels_as_rows():
    def main():
        mesh = ad.init_mesh(x=2)
        table = ad.ones((4000, 8), mesh=mesh, stop_gradient=False)
        rows = table.index_select(0, ad.shard_tensor([7, 7, 9, 3], mesh, [ad.Shard(0)]))
        loss = (rows * rows).sum()
        with ad.debug.CommDebugMode() as comm:
            loss.backward()
        assert table.grad[[3, 7, 8], 0].tolist() == [2, 4, 0]
        assert comm.get_comm_bytes() == 2 * (8 * 4 + 8)

    ad.testing.simulate(main, 2)


def with_a_diagonal_scaled(t, x):
    y = x.sin()
    y.diagonal(-1, 2, 0).mul_(3)
    return y


TIED = np.array([[2.0, 0, 2, 5, 0, -1, 2], [0, 3, 3, 1, 0, 4, 4]])
SLOTS = np.array([[0, 1, 0, 2, 1, 2, 0], [1, 1, 0, 0, 2, 2, 2]])
WITH_NAN = np.array([[3.0, np.nan, 1, 2, np.nan], [4, 1, 3, 2, 0], [np.nan] * 5])
CORNERS = {
    "tied maxima": (lambda t, x, v, i: x.scatter_reduce(1, i, v, "amax"), TIED[:, :4], TIED, SLOTS),
    "tied minima": (lambda t, x, v, i: x.scatter_reduce(1, i, v, "amin"), TIED, TIED, SLOTS),
    "mode": (lambda t, x: x.mode(1), TIED),
    "tied median": (lambda t, x: x.median(), TIED),
    "median of NaN": (lambda t, x: x.detach().median(1), WITH_NAN),
    "nanmedian": (lambda t, x: x.nanmedian(1).values[:2], WITH_NAN),
    "quantile of NaN": (lambda t, x: x.detach().quantile(0.4, 1), WITH_NAN),
    "nanquantile": (lambda t, x: x.detach().nanquantile(0.4, 1), WITH_NAN),
    "last write": (lambda t, x, i: x.detach().scatter(1, i, x.detach() + 9), TIED, SLOTS),
    "isin": (lambda t, x, y: t.isin(x.detach(), y.detach(), invert=True), WITH_NAN, TIED),
    "counts given": (lambda t, x, i: x.repeat_interleave(i[0], 1, output_size=6), TIED, SLOTS),
    "counts alone": (lambda t, i: t.repeat_interleave(i[1]), SLOTS),
    "fill_diagonal_": (lambda t, x: x.reshape(7, 2).clone().fill_diagonal_(7, wrap=True), TIED),
    "write into a diagonal": (with_a_diagonal_scaled, X),
    "labels": (lambda t, x: t.einsum(x, [..., 30], x, [1, 30], [1, ...]), TIED),
    "vander": (lambda t, x: t.vander(x[0].detach(), 3), TIED),
    "cdist": (lambda t, x: t.cdist(x.reshape(-1, 2)[:30], x.reshape(-1, 2)[30:]), X),
    "matrix_exp": (lambda t, x: (x * 3).matrix_exp(), X[:2]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_agree_with_pytorch_on_random_layouts(name):
    function, *arrays = CORNERS[name]
    expected = peers.by_pytorch(lambda *xs: function(pytorch, *xs), arrays)

    def main():
        inputs = peers.scattered(np.random.default_rng(1), arrays, ad.init_mesh(x=3), kinds=())
        peers.assert_agrees(lambda *xs: function(torch, *xs), inputs, expected, name)

    ad.testing.simulate(main, 3)


def test_zeros_in_a_scattered_product_have_exact_gradients_of_both_orders():
    def product(values):
        return torch.ones(2, 3).double().scatter_reduce(1, torch.tensor(SLOTS), values, "prod")

    ad.testing.gradcheck(product, TIED, order=2)


def test_a_singular_matrix_in_a_batch_is_reported_and_spares_the_others():
    batch = np.array([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]], [[-1, 0], [0, 1]]])
    for name in ("inv_ex", "cholesky_ex"):
        result, info = getattr(torch.linalg, name)(torch.tensor(batch))
        expected, codes = getattr(pytorch.linalg, name)(pytorch.tensor(batch))
        assert info.tolist() == codes.tolist()
        np.testing.assert_allclose(result[0].numpy(), expected[0])
        assert np.isnan(result[1].numpy()).all()
        with pytest.raises(torch.linalg.LinAlgError):
            getattr(torch.linalg, name)(torch.tensor(batch), check_errors=True)


def test_eig_gives_complex_eigenpairs_of_a_cut_batch():
    def main():
        x = ad.shard_tensor(X, ad.init_mesh(x=2), [ad.Shard(0)])
        values, vectors = ad.linalg.eig(x)
        assert (values.dtype, values.placements) == (ad.complex128, [ad.Shard(0)])
        np.testing.assert_allclose(X @ vectors.numpy(), (vectors * values[:, None]).numpy())
        np.testing.assert_allclose(ad.linalg.eigvals(x).numpy(), np.linalg.eigvals(X))
        assert ad.linalg.eigvals(ad.eye(2)).dtype == ad.complex64

    ad.testing.simulate(main, 2)


REFUSED = {
    "index -1 is out of range": lambda x: x.gather(1, torch.tensor([[-1]])),
    "index 3 is out of range": lambda x: x.index_add(1, torch.tensor([3]), x[:, :1]),
    "as many dims": lambda x: x.scatter(0, torch.tensor([0]), 1.0),
    "float32 is not supported": lambda x: x.index_select(0, x[0]),
    "give bools": lambda x: x.masked_fill(x, 0),
    "more than the 2 source": lambda x: x.masked_scatter(x > 0, torch.zeros(2)),
    "must give 5 items": lambda x: x.repeat_interleave(torch.tensor([1, 2]), 0, output_size=5),
    "between 0 and 1": lambda x: x.quantile(1.5),
    "use one of": lambda x: x.scatter_reduce(0, x.long(), x, "max"),
    r"expected \(b, n, k\)": lambda x: x[None].bmm(x.T.expand(2, 3, 2)),
    "must broadcast to": lambda x: x[None, :, :2].addmm(x, x.T),
    "pivot is out of range": lambda x: x.lu_solve(x[:, :2], torch.tensor([1, 3])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_pytorch_refuses_is_refused(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        REFUSED[message](torch.ones(2, 3))
