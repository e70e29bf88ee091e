"""Compares real training steps with what a dry run foretells on `Machine.measure()`.

    python scripts/benchmarks/foretold_steps.py [--cpu-time] [NAME ...]

It takes the zoo's models, data parallel on 2 ranks, and the GPT under train.py's plans. Each rank
needs a core to itself.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(1, str(Path(__file__).parents[1]))

TARGET = 0.15
CASES_PER_MEASUREMENT = 5
"""A shared host's speed drifts, so the machine is measured again after so many."""
GPTS = {"small": "", "wide": "--width 384 --heads 6 --layers 4 --context 128 --batch 8"}
PLANS = {
    1: ["", "--bf16"],
    2: ["", "--bf16", "--zero 1", "--zero 3", "--tp 2", "--tp 2 --sp", "--pp 2"],
}

Step = Callable[[], object]


def zoo_step(name: str) -> Step:
    import zoo
    from training import trainer

    import autodist as ad

    source, model, batch = zoo.made("autodist", name)
    if ad.get_world_size() > 1:
        mesh = ad.init_mesh(dp=-1)
        model = ad.parallel.parallelize(model, mesh)
        batch = [ad.shard_tensor(x, mesh, [ad.Shard(0)]) for x in batch]
    return trainer("autodist", model, lambda: source.loss(model, *batch))


def gpt_step(flags: str) -> Step:
    import options
    import train

    with mock.patch.object(sys, "argv", ["train.py", *flags.split()]):
        return train.Trainer(options.parse()).step


def take(make: Callable[[], Step], count: int) -> None:
    step = make()
    for _ in range(count):
        step()


def compare(args: argparse.Namespace) -> None:
    """Runs on every rank. The first prints a line for each case."""
    from zoo_sizes import SIZES

    import autodist as ad

    size = ad.get_world_size()
    cases = {name: partial(zoo_step, name) for name in SIZES}
    for gpt, sizes in GPTS.items():
        for plan in PLANS[size]:
            cases[f"gpt {gpt} {plan}".strip()] = partial(gpt_step, f"{sizes} {plan}")
    chosen = [name for name in cases if not args.names or name.split()[0] in args.names]
    for index, name in enumerate(chosen):
        make = cases[name]
        if index % CASES_PER_MEASUREMENT == 0:
            machine = ad.parallel.Machine.measure()
        one, two = (
            ad.debug.dry_run(partial(take, make, count), size, machine=machine).seconds
            for count in (1, 2)
        )
        step, samples = make(), []
        for _ in range(2 + args.steps):
            ad.barrier()
            began = time.perf_counter()
            step()
            samples.append(time.perf_counter() - began)
        real = statistics.median(samples[2:])
        if ad.get_rank() == 0:
            print(f"{name}\t{real}\t{two - one}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help='of the zoo\'s models, or "gpt"; by default all')
    parser.add_argument("--steps", type=int, default=7, help="timed for each case")
    parser.add_argument("--cpu-time", action="store_true", help="for a loaded machine")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        with mock.patch(
            "time.perf_counter", time.thread_time if args.cpu_time else time.perf_counter
        ):
            return compare(args)
    bins = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpiexec = shutil.which("mpiexec", path=bins) or sys.exit("no mpiexec: pip install '.[mpich]'")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "AUTODIST_DEVICE": "cpu"}
    errors = []
    print(f"{'':24}{'ranks':>6}{'real':>11}{'foretold':>11}{'error':>7}")
    for ranks in PLANS:
        command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "--rank", *sys.argv[1:]]
        job = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True
        )
        for name, *times in (line.split("\t") for line in job.stdout.splitlines()):
            real, foretold = (1e3 * float(each) for each in times)
            errors.append(error := foretold / real - 1)
            print(f"{name:24}{ranks:6}{real:8.1f} ms{foretold:8.1f} ms{error:+7.0%}", flush=True)
    median, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
    print(
        f"\nMedian error {median:.1%} (target {TARGET:.0%}), worst {worst:.0%}, of {len(errors)}."
    )


if __name__ == "__main__":
    main()
