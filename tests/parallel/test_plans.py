"""Every plan follows the one-rank loss curve, with the textbook's collectives."""

import gc
import tracemalloc
from functools import cache

import numpy as np
import pytest

import autodist as ad
from autodist import nn
from autodist.debug import CommDebugMode
from autodist.parallel import ColwiseParallel, RowwiseParallel, parallelize
from autodist.testing import simulate
from tests.support.models import Run, curve, gpt

PLANS = {
    "data": (3, {}),
    "data, more ranks than rows": (8, {}),
    "tensor": (3, {"tp": 3}),
    "sequence": (2, {"tp": 2, "sp": True}),
    "attention over a cut sequence": (6, {"tp": 3, "cp": True}),
    "zero 1": (3, {"zero": 1}),
    "zero 3": (3, {"zero": 3}),
    "1f1b": (3, {"pp": 3, "microbatches": 5}),
    "gpipe": (2, {"pp": 2, "schedule": "gpipe"}),
    "more stages than blocks or microbatches": (5, {"pp": 5, "microbatches": 2}),
    "all, zero 1": (8, {"pp": 2, "tp": 2, "zero": 1}),
    "all, zero 3": (8, {"pp": 2, "tp": 2, "sp": True, "zero": 3}),
}
EVEN = {"vocabulary": 24, "context": 8, "width": 16, "heads": 4}


@cache
def one_rank():
    return simulate(curve, 1)[0]


@pytest.mark.parametrize("name", PLANS)
def test_plan_follows_the_one_rank_curve_with_dropout_on(name):
    ranks, plan = PLANS[name]
    for losses in simulate(lambda: curve(**plan), ranks):
        np.testing.assert_allclose(losses, one_rank(), atol=1e-5)


def on_real_ranks():
    for ranks, plan in PLANS.values():
        if ranks == 8:
            np.testing.assert_allclose(curve(**plan), one_rank(), atol=1e-5)


def block_counts(sequence, dtype):
    block = Run(tp=2, sp=sequence, **EVEN).model.blocks[0]
    mesh = block.up.weight.process_mesh
    placements = [ad.Replicate(), ad.Shard(1) if sequence else ad.Replicate()]
    x = ad.randn((2, 8, 16), mesh=mesh, placements=placements, stop_gradient=False)
    with CommDebugMode() as forward, ad.autocast(dtype):
        y = block(x)
    with CommDebugMode() as backward:
        y.backward(y.detach())
    return forward.get_comm_counts(), backward.get_comm_counts()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_tensor_parallel_block_makes_two_all_reduces_each_way(dtype):
    assert simulate(lambda: block_counts(False, dtype), 2)[0] == (
        {"all_reduce": 2},
        {"all_reduce": 2},
    )


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_sequence_parallel_block_gathers_and_scatters_twice_each_way(dtype):
    forward, backward = simulate(lambda: block_counts(True, dtype), 2)[0]
    assert forward == {"all_gather": 2, "reduce_scatter": 2}
    # The replicated norms and biases saw only part of the sequence: one bucket sums them.
    assert backward == {"all_gather": 2, "reduce_scatter": 2, "all_reduce": 1}


@pytest.mark.parametrize(
    ("ranks", "plan", "counts"),
    [
        # The loss and the count of its targets take an all-reduce each.
        (2, {}, {"all_reduce": 2 + 1}),
        (2, {"zero": 1}, {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1}),
        # Six units gather in forward. In backward the embeddings need no weights.
        (2, {"zero": 3}, {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 6 + 5}),
        # Each microbatch crosses twice, and so does the tied weight; then targets and loss.
        (2, {"pp": 2, "microbatches": 4}, {"exchange": 2 * 4 + 2 + 2}),
    ],
)
def test_a_step_makes_the_textbook_collectives(ranks, plan, counts):
    def main():
        run = Run(**plan, **EVEN)
        with CommDebugMode() as comm:
            run.step(rows=8)
        return comm.get_comm_counts()

    assert simulate(main, ranks) == [counts] * ranks


def test_fully_shard_keeps_no_gathered_weight_on_the_tape():
    def main():
        mesh = ad.init_mesh(dp=4)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(12)))
        ad.parallel.fully_shard(parallelize(model, mesh), "dp")
        x = ad.ones((4, 256), mesh=mesh, placements=[ad.Shard(0)])
        model(x).sum().backward()
        ad.barrier()
        before = tracemalloc.get_traced_memory()[0]
        ad.barrier()
        loss = model(x).sum()
        ad.barrier()
        grown = tracemalloc.get_traced_memory()[0] - before
        ad.barrier()
        loss.backward()
        assert model[0].weight.grad.placements == model[0].weight.placements == [ad.Shard(0)]
        return grown

    gc.collect()
    tracemalloc.start()
    try:
        assert max(simulate(main, 4)) < 4 * 256 * 256 * 4  # under one layer for each rank
    finally:
        tracemalloc.stop()


def test_a_tied_weight_stays_one_parameter_across_stages():
    def main():
        run = Run(pp=2, tp=2, zero=3)
        run.step()
        return run.model.head.weight is run.model.embed.tokens.weight

    assert all(simulate(main, 4))


def test_a_pipeline_evaluates_to_the_same_logits_on_every_rank():
    def main(pp):
        run = Run(pp=pp)
        run.model.eval()
        return (run.pipeline or run.model)(run.batch()[0]).numpy()

    (expected,) = simulate(lambda: main(1), 1)
    for logits in simulate(lambda: main(2), 4):
        np.testing.assert_allclose(logits, expected, atol=1e-6)


@pytest.mark.parametrize("plan", [{}, {"zero": 1}, {"zero": 3}, {"pp": 2}])
def test_no_sync_accumulates_to_the_same_step(plan):
    def main(**plan):
        run = Run(**plan)
        with ad.no_sync():
            run.backward()
        return [run.step(), run.step()]

    np.testing.assert_allclose(
        simulate(lambda: main(**plan), 4)[0], simulate(main, 1)[0], atol=1e-5
    )


@pytest.mark.parametrize("plan", [{"zero": 3}, {"tp": 2}])
def test_autocast_trains_float32_weights_close_to_the_float32_curve(plan):
    def main():
        run = Run(**plan)
        with ad.autocast("bfloat16"):
            assert run.model(ad.to_tensor([[1]])).dtype == ad.bfloat16
            ad.seed(5)
            run = Run(**plan)
            losses = [run.step() for _ in range(4)]
        assert all(p.dtype == ad.float32 for p in run.model.parameters())
        return losses

    np.testing.assert_allclose(simulate(main, 2)[0], one_rank(), atol=2e-2)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"blocks.*.upp": ColwiseParallel()}, "'blocks.*.upp' matches no module.*blocks.2.up"),
        ({"norm": ColwiseParallel()}, "'norm' is a LayerNorm"),
        ({"head": RowwiseParallel(), "embed.tokens": RowwiseParallel()}, "share a weight"),
        ({"head": RowwiseParallel(), "h*": ColwiseParallel()}, "matches both"),
        ({"head": ColwiseParallel}, "use ColwiseParallel()"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(plan, message):
    model = gpt.GPT(gpt.Config(width=8))
    with pytest.raises((TypeError, ValueError), match=message):
        parallelize(model, ad.init_mesh(tp=1), plan)
    assert all(p.process_mesh is None for p in model.parameters())


def test_zero_needs_placed_parameters_and_a_known_axis():
    with pytest.raises(ValueError, match="call parallelize"):
        ad.parallel.fully_shard(nn.Linear(2, 2), "dp")
    with pytest.raises(ValueError, match="no axis 'data'"):
        ad.parallel.fully_shard(parallelize(nn.Linear(2, 2), ad.init_mesh(dp=1)), "data")
