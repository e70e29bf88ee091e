"""Faults that users of distributed tensors have met, each with its right value."""

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, ReduceType
from tests.support import samples
from tests.support.layouts import parse

CASES = {}


def on(*shape):
    """Registers a case, which gets a mesh of this shape."""
    return lambda case: CASES.setdefault(case.__name__, (case, shape))[0]


def run(name):
    case, shape = CASES[name]
    mesh = ad.ProcessMesh(np.arange(np.prod(shape)).reshape(shape).tolist())
    if ad.get_rank() in mesh.process_ids:
        case(mesh)


def rows(data, mesh):
    return ad.shard_tensor(data, mesh, parse("S0"))


@on(2)
def a_scalar_is_added_to_a_partial_once(mesh):
    assert (rows(np.arange(10).reshape(10, 1), mesh).sum(axis=0) + 10).tolist() == [55]


@on(2)
def a_partial_is_reduced_before_its_maximum(mesh):
    part = np.array([[3, -1], [-2, 3]][ad.get_rank()])
    assert ad.from_local(part, mesh, parse("P")).max().item() == 2


@on(4)
def item_reduces_a_partial(mesh):
    assert ad.from_local(np.array(ad.get_rank()), mesh, parse("P")).item() == 6


@on(2)
def data_placed_as_any_partial_keeps_its_value(mesh):
    for kind in (ReduceType.kRedMax, ReduceType.kRedMin, ReduceType.kRedProd):
        assert ad.shard_tensor([-8, 4], mesh, [Partial(kind)]).tolist() == [-8, 4]


@on(2)
def a_mean_weighs_uneven_and_empty_parts(mesh):
    assert rows(np.arange(12).reshape(3, 4), mesh).mean().item() == 5.5
    assert rows(np.arange(4).reshape(1, 4), mesh).mean().item() == 1.5


@on(4)
def a_variance_is_global(mesh):
    assert rows(np.array([1.0, 2, 3, 4]), mesh).var(correction=1).item() == 5 / 3


@on(2)
def argmax_gives_the_lowest_global_index(mesh):
    assert rows([10, 5, 3, 8], mesh).argmax().item() == 0
    assert rows([1, 10, 10, 10], mesh).argmax().item() == 1
    assert rows([1, 2, 10, 10], mesh).argmax().item() == 2


@on(2)
def sorting_and_topk_keep_ties_in_global_order(mesh):
    x = rows([0, 5, 5, -np.inf, 5, 5, 0, 5], mesh)
    assert ad.topk(x, 3).indices.tolist() == [1, 2, 4]
    assert ad.topk(x, 3, largest=False).indices.tolist() == [3, 0, 6]
    assert ad.argsort(x, descending=True).tolist() == [1, 2, 4, 5, 7, 0, 6, 3]


@on(4, 2)
def a_running_sum_crosses_parts(mesh):
    x = ad.ones((8, 1024), mesh=mesh, placements=parse("S0 S1"))
    assert ad.cumulative_sum(x, axis=1).tolist() == [list(range(1, 1025))] * 8


@on(3)
def softmax_spans_an_unevenly_cut_axis(mesh):
    data = np.linspace(-3, 4, 14).reshape(7, 2)
    expected = np.exp(data) / np.exp(data).sum(0)
    np.testing.assert_allclose(ad.softmax(rows(data, mesh), 0).numpy(), expected)


@on(4)
def parts_of_any_size_assemble(mesh):
    x = ad.from_local(np.arange(10)[3 * ad.get_rank() :][:3], mesh, parse("S0"))
    assert (x.shape, x.tolist()) == ((10,), list(range(10)))


@on(2, 2)
def the_second_axis_may_cut_first(mesh):
    x = ad.shard_tensor(np.arange(8), mesh, parse("S0.1 S0.0"))
    assert x.to_local().tolist() == [[0, 1], [4, 5], [2, 3], [6, 7]][ad.get_rank()]
    assert x.tolist() == list(range(8))


@on(8)
def every_op_on_five_rows_or_fewer_is_as_on_one_rank(mesh):
    for name in samples.SAMPLED:
        call, arrays = next(samples.calls(name))
        inputs = [ad.shard_tensor(a, mesh, parse("S0" if a.ndim else "R")) for a in arrays]
        for y, plain in zip(call(*inputs), call(*map(ad.to_tensor, arrays)), strict=True):
            np.testing.assert_allclose(y.numpy(), plain.numpy(), 1e-6, 1e-9, err_msg=name)


@on(4)
def tiling_a_cut_dim_keeps_the_order(mesh):
    for count in (2, 5):
        assert ad.tile(rows([1, 2, 3], mesh), (count,)).tolist() == [1, 2, 3] * count


@on(8)
def an_adam_step_on_five_rows_is_as_on_one_rank(mesh):
    data = np.arange(1.0, 11).reshape(5, 2)
    w = ad.shard_tensor(data, mesh, parse("S0"), stop_gradient=False)
    (w * w).sum().backward()
    ad.optim.Adam([w], lr=0.5).step()
    np.testing.assert_allclose(w.numpy(), data - 0.5)


@on(4)
def an_uneven_reshape_keeps_the_order(mesh):
    assert rows(np.arange(1536).reshape(6, 256), mesh).reshape(1536).tolist() == list(range(1536))


@on(2, 2)
def a_reshapes_gradient_lies_as_its_input(mesh):
    x = ad.zeros((2, 8, 4, 48), mesh=mesh, placements=parse("S0 S2"), stop_gradient=False)
    upstream = samples.generator("upstream").normal(size=(64, 48)).astype("float32")
    x.reshape(64, 48).backward(upstream)
    assert x.grad.placements == x.placements
    np.testing.assert_array_equal(x.grad.numpy(), upstream.reshape(x.shape))


@on(2)
def a_replicas_local_gradient_must_be_declared(mesh):
    x = rows([1.0, 2, 3, 4], mesh).to_local()
    w = ad.ones((), mesh=mesh, stop_gradient=False)
    with pytest.raises(Exception, match="grad_placements"):
        (w.to_local() * x).sum().backward()
    (w.to_local(grad_placements=parse("P")) * x).sum().backward()
    assert w.grad.item() == 10


@on(2)
def a_write_spans_parts(mesh):
    t = rows(np.ones((4, 2)), mesh)
    t[:3] = 0
    assert t.tolist() == [[0, 0]] * 3 + [[1, 1]]


@on(2)
def adding_in_place_to_a_partial_adds_once(mesh):
    t = ad.from_local(np.array([72]), mesh, parse("P"))
    t += 1
    assert t.tolist() == [145]


@on(2)
def a_cached_op_does_not_remember_its_scalar(mesh):
    x, flags = rows([1.0, 2, 3], mesh), rows([True, False], mesh)
    assert [(x.mean() * i).item() for i in (1, 2, 3)] == [2, 4, 6]
    sums = [flags + one for one in (1, 1.0, True)]
    assert [y.dtype for y in sums] == ["int64", "float32", "bool"]
    assert [y.tolist() for y in sums] == [[2, 1], [2, 1], [True, True]]


@on(2, 2)
def odd_buffers_survive_every_reshard(mesh):
    grid = np.arange(70).reshape(10, 7) - 20
    arrays = [np.asfortranarray(grid), grid[::-2, 1::2], grid.astype("int16"), grid % 3 == 0]
    route = ["S0 S1", "S1 S0", "S0.1 S0.0", "P S1", "P P", "S1 R", "R R", "R P"]
    for array in [*arrays, grid.astype("bfloat16")]:
        x = ad.shard_tensor(array, mesh, parse(route[-1]))
        for text in route:
            x = ad.reshard(x.T, mesh, parse(text)).T
            np.testing.assert_array_equal(x.numpy(), array, strict=True)


@on(3)
def half_precision_adds_up_in_float32(mesh):
    for dtype in ("bfloat16", "float16"):
        x = ad.ones(3072, dtype, mesh=mesh, placements=parse("S0"))
        assert x.sum().item() == (x @ x).item() == ad.cumulative_sum(x)[-1].item() == 3072
        assert ad.bincount(ad.zeros_like(x, int), x).tolist() == [3072]
        assert (100 * x).mean().item() == 100 and (x * 0.1 == 0.1).all().item()


@on(3)
def writes_through_repeated_indices_end_as_in_numpy(mesh):
    x = rows(np.zeros(4), mesh)
    x[rows([3, 0, 3, 0, 3], mesh)] = rows([1.0, 2, 3, 4, 5], mesh)
    assert x.tolist() == [4, 0, 0, 5]
    assert x[x > 0].tolist() == [4, 5] and (x > 0)[[3, 1]].tolist() == [True, False]


@pytest.mark.parametrize("name", CASES)
def test_on_simulated_ranks(name):
    ad.testing.simulate(lambda: run(name), int(np.prod(CASES[name][1])))


def run_all():
    for name in CASES:
        run(name)
