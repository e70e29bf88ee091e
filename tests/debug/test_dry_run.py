"""A dry run foretells a real one."""

import gc
import math
import tracemalloc
from functools import partial

import numpy as np
import pytest

import autodist as ad
from autodist import Replicate, Shard, nn
from autodist.backend import resolve_device
from autodist.layout.spec import placed_spec
from autodist.nn import functional as F
from autodist.plan.stages import Exchange, index_shape
from autodist.plan.staging import stages_of
from tests.support import jobs, layouts
from tests.support.models import Run

WIDE = {"vocabulary": 1000, "context": 32, "width": 384, "heads": 4, "layers": 2, "dropout": 0}
LONG = {"vocabulary": 256, "context": 128, "width": 64, "heads": 4, "layers": 4}


def train(steps=2, rows=7, **plan):
    run = Run(**plan)
    for _ in range(steps):
        assert math.isfinite(1 / math.exp(run.step(rows)))
        ad.barrier()


def compare_with_a_real_run():
    cases = [
        {"tp": 2},
        {"tp": 4, "sp": True, "zero": 1},
        {"tp": 2, "cp": True},
        {"pp": 2, "tp": 2, "zero": 3},
        {"tp": 2, "rows": 8, **WIDE},
        {"tp": 2, "rows": 8, "zero": 3, **WIDE},
        {"tp": 2, "rows": 32, "sp": True, "zero": 1, **LONG},
        {"pp": 2, "rows": 48, **LONG},
    ]
    for options in cases:
        run = partial(train, **options)
        plan = ad.debug.dry_run(run, ad.get_world_size(), ad.get_rank())
        measured = "width" in options  # elsewhere Python's own objects outweigh the tensors
        if measured:
            run(1)  # fills the caches of plans, which are not tensor memory
            gc.collect()
            tracemalloc.start()
        with ad.debug.CommDebugMode() as comm:
            run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert plan.comm.get_comm_bytes() == comm.get_comm_bytes() > 0
        assert str(plan.comm) == str(comm)
        if measured:
            print(f"{options} rank {ad.get_rank()}: planned/measured {plan.peak_bytes / peak:.3f}")
            assert plan.peak_bytes == pytest.approx(peak, rel=0.15), (options, plan, peak)


@pytest.mark.mpi
def test_collectives_equal_those_of_8_real_ranks_and_memory_is_within_15_percent():
    print(jobs.run_function(compare_with_a_real_run, 8, env={"AUTODIST_DEVICE": "cpu"}).out)


def test_the_peak_is_split_by_role():
    def step():
        layers = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(5)))
        optimizer = ad.optim.AdamW(layers.parameters())
        x = ad.ones((2, 1000))
        layers(x).sum().backward()
        optimizer.step()

    report = ad.debug.dry_run(step, 1)
    weights = 5 * 1000 * 1000 * 4
    assert report.memory == {
        "parameters": weights,
        "gradients": weights,
        "optimizer": 2 * weights,
        "activations": 2 * 1000 * 4,
    }
    assert report.peak_bytes == 4 * weights + 8000


def test_gradients_are_known_without_an_optimizer():
    def step():
        layers = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(5)))
        layers(ad.ones((2, 1000))).sum().backward()

    memory = ad.debug.dry_run(step, 1).memory
    assert (memory["parameters"], memory["gradients"], memory["optimizer"]) == (2e7, 2e7, 0)


def test_gradients_count_as_such_while_they_are_reduced():
    def step():
        mesh = ad.init_mesh(dp=-1)
        layer = ad.parallel.parallelize(nn.Linear(2000, 1000, bias=False), mesh)
        layer(ad.ones((4, 2000), mesh=mesh, placements=[Shard(0)])).sum().backward()

    memory = ad.debug.dry_run(step, 4).memory
    # The unreduced one, the reduced one, and inboxes for two peers' quarters.
    assert memory["gradients"] == 2.5 * memory["parameters"] == 2.5 * 8e6
    assert memory["activations"] < 20000


def test_flops_equal_pytorchs_count():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    def step(xp, **leaf):
        x, y, z = (xp.ones(shape, **leaf) for shape in [(2, 1, 3, 5), (7, 5, 4), (4, 3, 6)])
        xp.einsum("abij,jik->abk", xp.tanh(x @ y), z).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step(torch, requires_grad=True)
    report = ad.debug.dry_run(lambda: step(ad, stop_gradient=False), 1)
    assert report.flops == counter.get_total_flops()


def test_a_model_built_beforehand_counts():
    layer = nn.Linear(100, 50, bias=False, device="meta")
    report = ad.debug.dry_run(lambda: layer(ad.ones((1, 100))), 1)
    assert (report.memory["parameters"], report.peak_bytes) == (20000, 20000 + 400 + 200)


def test_views_take_no_memory_and_keep_their_buffer_alive():
    def views():
        x = ad.ones((100, 10))
        kept = [x.T, x.reshape(-1), x[:5], x.detach(), x.clone(), ad.broadcast_to(x, (9, 100, 10))]
        row = kept[2]
        del x, kept
        return row + 1

    assert ad.debug.dry_run(views, 1).peak_bytes == 4000 + 200


def test_flops_are_this_ranks_share_of_the_products():
    def step():
        mesh = ad.init_mesh(x=3)
        where = {"mesh": mesh, "stop_gradient": False}
        x = ad.ones((7, 5, 16), placements=[Shard(0)], **where)
        hidden = ad.tanh(F.linear(x, ad.ones((8, 16), **where), ad.ones(8, **where)))
        F.scaled_dot_product_attention(hidden, hidden, x).sum().backward()

    for rank, batch in enumerate([3, 2, 2]):
        linear = 3 * (2 * batch * 5 * 16 * 8)
        attention = 2 * batch * 5 * 5 * ((8 + 16) + (3 * 8 + 2 * 16))
        assert ad.debug.dry_run(step, 3, rank).flops == linear + attention


def test_the_report_names_axes_and_source_lines():
    def step():
        mesh = ad.init_mesh(dp=-1, tp=4)
        x = ad.ones((2**20, 2**20), mesh=mesh, placements=[Shard(0), Shard(1)])
        ad.reshard(x, mesh, [Shard(0), Replicate()])

    report = ad.debug.dry_run(step, 4096, rank=77)
    assert report.bytes_by_axis == {"tp": 3 * 2**30}
    text = " ".join(str(report).split())
    assert "rank 77 of 4,096 peak memory 5.00 GiB" in text and "sent 3.00 GiB tp 3.00 GiB" in text
    assert f"test_dry_run.py:{step.__code__.co_firstlineno + 3}" in text


def test_any_device_is_meta_and_values_are_placeholders():
    seen = []

    def step():
        x = ad.zeros(3, device="cuda")
        seen.extend([x.device, ad.init_mesh(x=-1).device, ad.get_rank(), ad.get_world_size()])
        seen.extend([x.tolist(), f"{x.sum():.1f}", bool(ad.isnan(x).any())])

    ad.debug.dry_run(step, 64, 5)
    assert seen == ["meta", "meta", 5, 64, [1, 1, 1], "1.0", False]


def test_a_captured_model_is_planned_as_the_eager_one_is():
    def step(wrap):
        run = Run(tp=2)
        wrap(run.model)(run.batch()[0]).sum().backward()

    eager, captured = (ad.debug.dry_run(partial(step, w), 6) for w in (lambda m: m, ad.to_static))
    assert (captured.flops, captured.bytes_by_axis) == (eager.flops, eager.bytes_by_axis)
    assert captured.memory["parameters"] == eager.memory["parameters"] > 0


def test_an_error_in_the_step_restores_the_real_world():
    device = resolve_device(None)
    with pytest.raises(ValueError, match="needs a multiple of 7 ranks"):
        ad.debug.dry_run(lambda: ad.init_mesh(dp=-1, tp=7), 64)
    assert (ad.get_world_size(), resolve_device(None)) == (1, device)
    with pytest.raises(RuntimeError, match="has no values"):
        ad.ones((), device="meta").item()


def test_a_fake_world_computes_its_own_part_and_sends_nothing():
    with ad.debug.fake_world(3, rank=1), ad.debug.CommDebugMode() as comm:
        x = ad.arange(8, mesh=ad.init_mesh(x=3), placements=[Shard(0)])
        assert (x * 2).to_local().tolist() == [6, 8, 10]
        assert x.tolist() == [0] * 8
    assert (comm.get_comm_counts(), comm.get_comm_bytes()) == ({"all_gather": 1}, 2 * 3 * 8)


@pytest.mark.parametrize(
    ("size", "rank", "error", "words"),
    [
        (0, 0, ValueError, "give 1 to"),
        (10**9, 0, ValueError, "give 1 to"),
        (4, 4, ValueError, "use 0 to 3"),
        (4, -1, ValueError, "use 0 to 3"),
        (4.0, 0, TypeError, "integers"),
    ],
)
def test_an_impossible_world_is_refused(size, rank, error, words):
    with pytest.raises(error, match=words):
        ad.debug.dry_run(lambda: None, size, rank)


def test_the_planners_byte_counts_equal_the_sum_over_peers():
    rng, checked = np.random.default_rng(0), set()
    with ad.debug.fake_world(24):
        mesh = ad.ProcessMesh(rng.permutation(24).reshape(2, 3, 1, 4))
    for _ in range(1500):
        shape = tuple(rng.integers(0, 14, 2).tolist())
        source, target = (
            placed_spec(shape, ad.float32, mesh, layouts.random_placements(rng, 4, 2), "test")
            for _ in range(2)
        )
        for stage in stages_of(source, target, int(rng.integers(24))):
            if isinstance(stage, Exchange) and stage.known_elements is not None:
                pieces = [s for i, s in enumerate(stage.sends) if s is not None and i != stage.own]
                assert stage.sent_elements == sum(math.prod(index_shape(s)) for s in pieces)
                checked.add(stage.name)
    assert checked == {"all_gather", "all_to_all", "reduce_scatter"}


@pytest.mark.parametrize("rank", [0, 3])
def test_local_map_of_uneven_parts_has_the_shape_of_a_real_run(rank):
    def main():
        x = ad.ones((7, 3), mesh=ad.init_mesh(x=4), placements=[ad.Shard(0)], stop_gradient=False)
        same, doubled = ad.local_map(lambda x: (-x, ad.concat([x, x])), [[ad.Shard(0)]] * 2)(x)
        ((same + x).sum() + doubled.sum()).backward()
        shapes.append([(y.shape, y.local_shape) for y in (same, doubled, x.grad)])

    shapes, rows = [], {n: len(np.array_split(range(n), 4)[rank]) for n in (7, 14)}
    ad.debug.dry_run(main, 4, rank=rank)
    assert shapes == [[((n, 3), (rows[n], 3)) for n in (7, 14, 7)]]
