"""Compares published A100 step times with dry runs on the "a100-80gb" preset.

    python scripts/benchmarks/foretold_a100.py [TABLE.csv]

The times are those of a well-tuned GPU runtime, not ours; a100_step_times.csv names their source.
"""

import argparse
import csv
import sys
from contextlib import nullcontext
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(1, str(Path(__file__).parents[1]))

import gpt

import autodist as ad
from autodist import nn, parallel
from autodist.costs.clock import timed
from autodist.costs.dry_runs import recorded

EFFICIENCIES = np.linspace(0.7, 1.0, 31)
"""The values of `flops_efficiency` among which the fit chooses."""


class Run(NamedTuple):
    """`batch` counts the sequences of a step, and `microbatch` those of one replica's pass."""

    ranks: int
    width: int
    heads: int
    layers: int
    context: int
    batch: int
    tp: int
    dp: int
    pp: int
    microbatch: int
    seconds: float


def step(run: Run) -> None:
    """GPT-2's blocks in float16, each recomputed, under Megatron's plan and 1F1B."""
    with nn.lazy_init():
        config = gpt.Config(50257, run.context, run.width, run.heads, run.layers, dropout=0.1)
        model = gpt.GPT(config).half()
    mesh = ad.init_mesh(pp=run.pp, dp=run.dp, tp=run.tp)
    meshes, count = [mesh[at] for at in range(run.pp)], run.batch // (run.dp * run.microbatch)
    plan = gpt.tensor_parallel_plan() if run.tp > 1 else None
    parallel.parallelize(model, meshes[0], plan, axis="tp")
    for block in model.blocks:
        block.forward = partial(ad.recompute, block.forward)
    shape = run.batch if run.pp > 1 else run.batch // count, run.context
    ids = ad.zeros(shape, dtype="int64", mesh=meshes[0], placements=[ad.Shard(0), ad.Replicate()])
    if run.pp > 1:
        parallel.Pipeline(model.stages(run.pp), meshes, gpt.loss, microbatches=count).step(ids, ids)
    else:
        for index in range(count):
            with ad.no_sync() if index < count - 1 else nullcontext():
                gpt.loss(model(ids), ids).backward()
    ad.optim.AdamW(model.parameters()).step()


def foretold(run: Run) -> tuple[dict[str, float], np.ndarray]:
    """The preset's times, and the relative error at each of the efficiencies."""
    _, entries = recorded(partial(step, run), run.ranks)
    preset = parallel.Machine.preset("a100-80gb", run.ranks)
    ends = EFFICIENCIES[[-1, 0]]
    totals = [sum(timed(entries, 0, preset.replace(flops_efficiency=e)).values()) for e in ends]
    errors = np.interp(1 / EFFICIENCIES, 1 / ends, totals) / run.seconds - 1
    return timed(entries, 0, preset), errors


def fitted(errors: np.ndarray) -> int:
    """The position of the efficiency at which these runs' mean error is least."""
    return int(abs(errors).mean(0).argmin())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", default=Path(__file__).with_name("a100_step_times.csv"))
    lines = Path(parser.parse_args().table).read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    runs = [Run(*(kind(row[k]) for k, kind in Run.__annotations__.items())) for row in rows]
    found = []
    print(" width  tp  dp  pp  microbatch  published  foretold  idle  error")
    with Pool() as pool:
        for run, (time, curve) in zip(runs, pool.imap(foretold, runs)):
            seconds = sum(time.values())
            idle, error = time["idle"] / seconds, seconds / run.seconds - 1
            found.append((idle, abs(error), curve))
            plan = f"{run.width:6}{run.tp:4}{run.dp:4}{run.pp:4}{run.microbatch:12}"
            print(f"{plan}{run.seconds:9.2f} s{seconds:8.2f} s{idle:6.0%}{error:+7.0%}", flush=True)
    idles, errors, curves = map(np.array, zip(*found))
    idlest = errors[np.argsort(-idles)[: max(len(runs) // 5, 1)]]
    print(f"\nMean error {errors.mean():.1%} (target 12%), worst {errors.max():.0%}.")
    print(f"On the {len(idlest)} runs that idle most: {idlest.mean():.1%} (target 20%).")
    print(f"The flops_efficiency that fits best is {EFFICIENCIES[fitted(curves)]:.2f}.")
    widths = np.array([run.width for run in runs])
    if len(set(widths)) > 1:
        held = [curves[widths == w, fitted(curves[widths != w])] for w in set(widths)]
        print(f"Fitted to the other models alone: {abs(np.concatenate(held)).mean():.1%}.")


if __name__ == "__main__":
    main()
