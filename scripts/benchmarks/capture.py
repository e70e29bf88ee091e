"""Times replay against eager, and the dry run of a 70-billion-parameter GPT.

python scripts/benchmarks/capture.py
"""

import argparse
import math
import multiprocessing
import resource
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import autodist as ad

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import gpt

LARGE = gpt.Config(vocabulary=50304, context=4096, width=8192, heads=64, layers=87)
PLANS = {"tp=8, fully_shard": (1, 8), "fully_shard alone": (1, 1), "pp=4, tp=8, ZeRO-1": (4, 8)}
MICROBATCHES = 4


def chain(x: ad.Tensor, w: ad.Tensor) -> ad.Tensor:
    for _ in range(5):
        x = ad.tanh(x * w + 0.5) - w
    return x


def time_replay() -> bool:
    print("A chain of 20 ops on 4 x 4 tensors (target: 1.5x)")
    mesh, met = ad.init_mesh(x=1, device="cpu"), True
    for label, where in [("plain", {"device": "cpu"}), ("on a mesh", {"mesh": mesh})]:
        for taped in (False, True):
            x, w = (ad.randn((4, 4), stop_gradient=not taped, **where) for _ in range(2))
            calls = [partial(fn, x, w) for fn in (chain, ad.to_static(chain))]
            # The two take turns, so that a busy machine slows both.
            rounds = [[timeit.timeit(call, number=50) / 50 for call in calls] for _ in range(60)]
            eager, replay = map(min, zip(*rounds))
            met &= eager / replay >= 1.5
            print(
                f"  {label + ', taped' * taped:17} eager {eager * 1e6:5.1f} µs, "
                f"replay {replay * 1e6:5.1f} µs: {eager / replay:.2f}x"
            )
    return met


def train(pp: int, tp: int) -> None:
    mesh = ad.init_mesh(pp=pp, dp=-1, tp=tp)
    with ad.nn.lazy_init():
        model = gpt.GPT(LARGE)
    ad.parallel.parallelize(model, mesh[0], gpt.tensor_parallel_plan(sequence=True))
    optimizer = ad.optim.AdamW(model.parameters())
    if pp == 1:
        ad.parallel.fully_shard(model, "dp")
    else:
        meshes = [mesh[stage] for stage in range(pp)]
        pipeline = ad.parallel.Pipeline(
            model.stages(pp), meshes, gpt.loss, microbatches=MICROBATCHES
        )
        ad.parallel.shard_optimizer(optimizer, "dp")
    shape = (mesh.shape[1] * (1 if pp == 1 else MICROBATCHES), LARGE.context)
    where = {"mesh": mesh[0], "placements": [ad.Shard(0), ad.Replicate()]}
    for _ in range(2):
        ids, targets = (ad.randint(0, LARGE.vocabulary, shape, **where) for _ in range(2))
        if pp == 1:
            gpt.loss(model(ids), targets).backward()
        else:
            pipeline.step(ids, targets)
        optimizer.step()
        optimizer.zero_grad()


def plan(name: str, ranks: int) -> tuple[float, int, str]:
    """The seconds and the bytes that this process needs, and the report."""
    began = time.process_time()
    report = ad.debug.dry_run(partial(train, *PLANS[name]), ranks)
    seconds = time.process_time() - began
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, str(report)


def time_planning(verbose: bool) -> bool:
    with ad.nn.lazy_init():
        size = sum(math.prod(each.shape) for each in gpt.GPT(LARGE).parameters())
    print(f"Two steps of a GPT with {size / 1e9:.1f} billion parameters")
    print("(target: under 10 s and 1 GB on 1,024 ranks, and less than twice as long on 16,384)")
    met, spawn = True, multiprocessing.get_context("spawn")
    for name in PLANS:
        figures = []
        for ranks in (1024, 16384):
            with ProcessPoolExecutor(1, spawn) as fresh:  # no plan is cached there
                seconds, nbytes, report = fresh.submit(plan, name, ranks).result()
            figures.append((seconds, nbytes))
            print(f"  {name:19} {ranks:6,} ranks: {seconds:5.2f} s, {nbytes / 1e6:4.0f} MB")
            if verbose:
                print(report, end="\n\n")
        (seconds, nbytes), (longer, _) = figures
        met &= seconds < 10 and nbytes < 1e9 and longer < 2 * seconds
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", action="store_true", help="print each dry run's report")
    arguments = parser.parse_args()
    if not all([time_replay(), time_planning(arguments.reports)]):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
