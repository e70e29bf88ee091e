"""Clipping against NumPy, over every mix of meshes."""

import math

import numpy as np
import pytest

import autodist as ad
from autodist import Replicate, Shard
from autodist.core.context import Context, acting_as
from autodist.nn.utils import clip_grad_norm_
from tests.support.layouts import place, random_placements

SHAPES = [(5, 7), (2,), (), (3, 700), (1, 3), (4, 2)]
MIXES = {
    "plain": lambda world: [None],
    "one mesh": lambda world: [world],
    "two meshes and plain": lambda world: [world, None, ad.init_mesh(x=6)],
    "stages": lambda world: [world[0], world[1]],
    "a rank on no mesh": lambda world: [ad.ProcessMesh([4, 0]), None, ad.ProcessMesh([2, 3, 1])],
    "own sub-mesh": lambda world: [world["tp"]],
    "everything": lambda world: [world["tp"], world["dp"], world, None, world[1]],
}


def check(mix, power=2, max_norm=1.5):
    rng, meshes = np.random.default_rng(3), MIXES[mix](ad.init_mesh(dp=2, tp=3))
    grads, params = [rng.normal(size=shape) for shape in SHAPES], []
    for index, grad in enumerate(grads):
        mesh, ndim = meshes[index % len(meshes)], grad.ndim
        placements = mesh and random_placements(rng, mesh.ndim, ndim, ())
        each = ad.nn.Parameter(ad.zeros(grad.shape, "float64", mesh=mesh, placements=placements))
        each.grad = (
            place(rng, grad, mesh, random_placements(rng, mesh.ndim, ndim)) if mesh else grad
        )
        params.append(each)
    unused = ad.nn.Parameter([1.0])
    norm = clip_grad_norm_([unused, *params, params[0]], max_norm, power)
    expected = np.linalg.norm(np.concatenate([np.ravel(grad) for grad in grads]), power)
    assert norm.process_mesh is None and unused.grad is None
    assert norm.item() == pytest.approx(expected, rel=1e-12)
    for each, grad in zip(params, grads):
        assert each.grad.placements == each.placements
        if each.process_mesh is None or ad.get_rank() in each.process_mesh.process_ids:
            scale = min(1, max_norm / (expected + 1e-6))
            np.testing.assert_allclose(each.grad.numpy(), grad * scale, rtol=1e-10)
    return norm.item()


@pytest.mark.parametrize(("power", "max_norm"), [(2, 1.5), (2, 1e3), (1, 2), (math.inf, 0.5)])
@pytest.mark.parametrize("mix", MIXES)
def test_every_rank_gets_the_norm_of_the_global_gradients(mix, power, max_norm):
    assert len(set(ad.testing.simulate(lambda: check(mix, power, max_norm), 6))) == 1


def check_all():
    for mix in MIXES:
        check(mix)


def test_gradients_accumulated_under_no_sync_are_reduced_first():
    def main():
        mesh = ad.init_mesh(dp=3)
        x = ad.shard_tensor([3.0, -5, 4, 1], mesh, [Shard(0)])
        params = [ad.nn.Parameter([1.0]), ad.nn.Parameter(ad.ones(1, mesh=mesh))]
        with ad.no_sync():
            ((params[0] * 3 + params[1] * 4) * x).sum().backward()
        return clip_grad_norm_(params, 5).item(), *(each.grad.item() for each in params)

    np.testing.assert_allclose(ad.testing.simulate(main, 3), [(15, 3, 4)] * 3, rtol=1e-6)


def counted(layouts, stages, device):
    mesh = ad.init_mesh(pp=stages, dp=2, tp=2, device=device)
    params = [
        ad.nn.Parameter(ad.ones((4, 4), mesh=mesh[stage], placements=layout))
        for stage in range(stages)
        for layout in layouts
    ]
    for each in params:
        each.grad = ad.ones_like(each)
    with ad.debug.CommDebugMode() as comm:
        norm = clip_grad_norm_(params, 1)
    assert norm.device == device
    return dict(comm.get_comm_counts())


@pytest.mark.parametrize(
    ("cut", "stages", "count"), [(False, 1, 0), (True, 1, 1), (False, 2, 1), (True, 2, 2)]
)
def test_few_collectives_run_and_a_dry_run_counts_the_same(cut, stages, count):
    layouts = [[Replicate(), Replicate()]] * 2
    layouts += [[Shard(0), Replicate()], [Replicate(), Shard(1)], [Shard(0), Shard(0)]] * cut
    expected = {"all_reduce": count} if count else {}
    assert ad.testing.simulate(lambda: counted(layouts, stages, "cpu"), 4 * stages)[1] == expected
    with acting_as(Context(1, 4 * stages)):
        assert counted(layouts, stages, "meta") == expected


def test_a_nan_in_one_stage_raises_on_every_rank():
    def main():
        params = [ad.nn.Parameter(ad.ones(2, mesh=ad.ProcessMesh([rank]))) for rank in (0, 1)]
        params[0].grad, params[1].grad = [1, 2], [math.nan, 0]
        with pytest.raises(RuntimeError, match="norm is nan"):
            clip_grad_norm_(params, 1, error_if_nonfinite=True)

    ad.testing.simulate(main, 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_long_sums_keep_their_precision_and_gradients_their_dtype(dtype):
    weight = ad.nn.Parameter(ad.zeros(1001**2, dtype))
    weight.grad = ad.full(1001**2, 300, dtype)
    assert clip_grad_norm_(weight, 1001).item() == pytest.approx(300 * 1001, rel=1e-6)
    assert weight.grad.dtype == dtype
    np.testing.assert_allclose(weight.grad.numpy().astype(float), 1, rtol=1e-6)


def test_no_gradients_have_norm_zero_and_bad_limits_are_refused():
    assert clip_grad_norm_([], 1).item() == clip_grad_norm_(ad.nn.Parameter([1.0]), 1).item() == 0
    with pytest.raises(ValueError, match="max_norm is -1"):
        clip_grad_norm_([], -1)


@pytest.mark.parametrize("size", [1, 3])
def test_a_norm_whose_squares_overflow_is_the_same_for_large_and_small_parts(size):
    def main():
        w = ad.nn.Parameter(ad.zeros(1600, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)]))
        w.grad = ad.full_like(w, 1e20)
        return ad.nn.utils.clip_grad_norm_([w], 1).item()

    assert ad.testing.simulate(main, size) == pytest.approx([4e21] * size, rel=1e-6)
