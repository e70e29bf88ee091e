"""from_local and to_local."""

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard
from autodist.testing import simulate


def test_parts_of_any_sizes_are_rebalanced_and_get_their_own_gradients():
    value, rows, columns = np.arange(50.0).reshape(10, 5), [0, 9, 9, 10], [0, 1, 5]

    def main():
        i, j = divmod(ad.get_rank(), 2)
        box = np.s_[rows[i] : rows[i + 1], columns[j] : columns[j + 1]]
        part = ad.to_tensor(value[box], stop_gradient=False)
        x = ad.from_local(part, ad.init_mesh(a=3, b=2), [Shard(0), Shard(1)])
        np.testing.assert_array_equal(x._local_value(), value[x.local_slices])
        (slope,) = ad.grad((x * x * x).sum(), part, create_graph=True)
        np.testing.assert_array_equal(slope.detach(), 3 * value[box] ** 2)
        np.testing.assert_array_equal(ad.grad(slope.sum(), part)[0], 6 * value[box])
        return x.shape

    assert simulate(main, 6) == [(10, 5)] * 6


@pytest.mark.parametrize(
    ("kind", "value", "slopes"),
    [
        (ReduceType.kRedSum, 9, [1, 1, 1]),
        (ReduceType.kRedAvg, 3, [1 / 3] * 3),
        (ReduceType.kRedMax, 4, [0, 0, 1]),
        (ReduceType.kRedMin, 2, [1, 0, 0]),
        (ReduceType.kRedProd, 24, [12, 8, 6]),
    ],
)
def test_a_part_of_a_partial_gets_the_gradient_of_its_reduction(kind, value, slopes):
    def main():
        part = ad.to_tensor([ad.get_rank() + 2.0], "float64", stop_gradient=False)
        x = ad.from_local(part, ad.init_mesh(x=3), [Partial(kind)])
        assert x.placements == [Partial(kind)] and x.item() == value
        x.sum().backward()
        return part.grad.item()

    assert simulate(main, 3) == pytest.approx(slopes)


def test_a_second_gradient_through_a_partial_is_reduced():
    def main():
        mesh = ad.init_mesh(x=2)
        x = ad.shard_tensor([1.0, 2.0], mesh, [Shard(0)], stop_gradient=False)
        y = ad.from_local((x.to_local() ** 2).sum(), mesh, [Partial()])
        (slope,) = ad.grad(y * y, x, create_graph=True)
        return ad.grad(slope.sum(), x)[0].tolist()

    assert simulate(main, 2) == [[44, 68]] * 2


def test_the_gradient_of_a_replica_must_be_declared():
    def main(grad_placements):
        mesh = ad.init_mesh(x=2)
        w = ad.ones((), mesh=mesh, stop_gradient=False)
        x = ad.shard_tensor([1.0, 2, 3, 4], mesh, [Shard(0)])
        (w.to_local(grad_placements) * x.to_local()).sum().backward()
        return w.grad.item()

    assert simulate(lambda: main([Partial()]), 2) == [10, 10]
    with pytest.raises(RuntimeError, match="grad_placements"):
        simulate(lambda: main(None), 2)


def test_a_rank_outside_the_mesh_has_an_empty_part_and_no_value():
    def main():
        x = ad.shard_tensor(np.ones((4, 3)), ad.ProcessMesh([1]), [Shard(0)]) * 2
        if ad.get_rank() == 0:
            with pytest.raises(RuntimeError, match="rank 0 is outside"):
                x.numpy()
        return x.shape, x.local_shape, x.to_local().size

    assert simulate(main, 2) == [((4, 3), (0, 0), 0), ((4, 3), (4, 3), 12)]


@pytest.mark.parametrize(
    ("shapes", "placement", "shape", "message"),
    [
        ([(2, 3), (2, 4)], Shard(0), None, "dim 1 must be equal"),
        ([(2,), (3,)], Replicate(), None, "dim 0 must be equal"),
        ([(2,), (2, 1)], Shard(0), None, "number of dims"),
        ([(1,), (3,)], Shard(0), (4,), "omit shape="),
    ],
)
def test_parts_that_do_not_fit_are_refused_on_every_rank(shapes, placement, shape, message):
    def main():
        with pytest.raises(ValueError, match=message):
            ad.from_local(
                np.ones(shapes[ad.get_rank()]), ad.init_mesh(x=2), [placement], shape=shape
            )

    simulate(main, 2)


@pytest.mark.parametrize("placement", [Replicate(), Partial()])
def test_local_gradients_that_count_as_replicas_must_be_equal(placement):
    def main(scale):
        w = ad.shard_tensor([1.0, 2.0], ad.init_mesh(x=3), [placement], stop_gradient=False)
        (w.to_local([Replicate()]) * scale).sum().backward()
        return w.grad.tolist()

    assert simulate(lambda: main(3), 3) == [[3, 3]] * 3
    with pytest.raises(RuntimeError, match="grad_placements must be Partial"):
        simulate(lambda: main(ad.get_rank()), 3)


@pytest.mark.parametrize("kind", [ReduceType.kRedAvg, ReduceType.kRedMax, ReduceType.kRedMin])
def test_the_gradient_of_a_partial_other_than_a_sum_must_be_declared(kind):
    def main(grad_placements):
        mesh = ad.init_mesh(x=2)
        x = ad.shard_tensor([2.0, -3.0], mesh, [Partial(kind)], stop_gradient=False)
        ad.from_local(x.to_local(grad_placements), mesh, x.placements).backward([5.0, 7.0])
        return x.grad.tolist()

    assert simulate(lambda: main([Partial()]), 2) == [[5, 7]] * 2
    with pytest.raises(RuntimeError, match="not those of a sum"):
        simulate(lambda: main(None), 2)


def test_a_second_gradient_passes_through_parts_on_a_mesh_that_lacks_some_ranks():
    def main():
        world, pair = ad.init_mesh(x=3), ad.ProcessMesh([2, 0])
        x = ad.shard_tensor([1.0, 2.0, 3.0], world, [Shard(0)], stop_gradient=False)
        part = ad.reshard(x, pair, [Shard(0)]).to_local()
        y = ad.from_local(part * 2, pair, [Shard(0)], shape=(3,))
        (slope,) = ad.grad((y**3).sum(), x, create_graph=True)
        return ad.grad(slope.sum(), x)[0].tolist()

    assert simulate(main, 3) == [[48, 96, 144]] * 3
