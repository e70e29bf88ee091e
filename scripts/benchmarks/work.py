"""What every side of the benchmark shares: sizes, data, the clock and the way results go out."""

import gc
import json
import os
import socket
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BATCH = 8
RATE = 1e-3
SIZES = {
    "small": {"vocabulary": 256, "context": 64, "width": 128, "heads": 4, "layers": 4},
    "medium": {"vocabulary": 8192, "context": 256, "width": 512, "heads": 8, "layers": 4},
}
RESHARDS = {"S-R": ("S0", "R"), "P-R": ("P", "R"), "P-S": ("P", "S0"), "S0-S1": ("S0", "S1")}
PRODUCT = (1024, 512, 2048)
"""The matrix product whose rate each side reports: one of the medium model's."""
STREAMS = {"copy": np.copyto, "dot": np.dot}
STREAMED = {"in": 2**16, "out": 2**24}
"""Passes over two float32 vectors give the rate of bytes: their lengths in cache and out of it."""
RATE_JOBS = ["numpy_product", *(f"stream:{how}:{at}" for how in STREAMS for at in STREAMED)]
"""With each side's "product", these measure the hardware."""

_now = time.process_time if os.environ.get("BENCH_CPU_TIME") else time.perf_counter


def weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The initial value of a parameter of scripts/gpt.py."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32) / 50


def batch(size: str) -> tuple[np.ndarray, np.ndarray]:
    config = SIZES[size]
    ids = np.random.default_rng(0).integers(
        config["vocabulary"], size=(BATCH, config["context"] + 1)
    )
    return ids[:, :-1].copy(), ids[:, 1:].copy()


def matrix(rows: int, columns: int | None = None) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, columns or rows), np.float32) / 3


def products(size: str) -> list[tuple[int, int]]:
    """The input and output widths of the GPT's linear layers."""
    config = SIZES[size]
    width = config["width"]
    block = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return block * config["layers"] + [(width, config["vocabulary"])]


def step_flops(size: str, rows: int) -> int:
    """Those of a GPT step's matrix products, on `rows` of the batch."""
    config = SIZES[size]
    # Attention has two products forward and four backward, of which a causal mask needs half.
    attention = config["layers"] * config["context"] * config["width"]
    return 6 * rows * config["context"] * (attention + sum(a * b for a, b in products(size)))


class Job(NamedTuple):
    """A sample is the mean time of `calls` calls, times `scale`.

    `facts` go out with each turn's samples.
    """

    run: Callable[[], Any]
    calls: int = 1
    scale: float = 1.0
    facts: Mapping[str, Any] = {}


def clock(job: Job) -> float:
    began = _now()
    for _ in range(job.calls):
        job.run()
    return (_now() - began) / job.calls * job.scale


def repeated(run: Callable[[], Any], **facts: Any) -> Job:
    """A job whose samples last 2 ms or more, well above the clock's own cost."""
    once = clock(Job(run))
    if once < 0.02:
        once = clock(Job(run))  # the first call also made plans and touched fresh pages
    return Job(run, int(2e-3 / max(once, 1e-6)) + 1, facts=facts)


def numpy_product() -> Job:
    m, k, n = PRODUCT
    x, w = matrix(m, k), matrix(n, k)
    return Job(lambda: x @ w.T, 2)


def stream(how: str, cache: str) -> Job:
    x, y = np.ones((2, STREAMED[cache]), np.float32)
    return repeated(lambda: STREAMS[how](x, y))


def resident_mib(field: str) -> float:
    """VmRSS is the memory now, and VmHWM its peak. getrusage would give the parent's if higher."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def magnitude(x: Any) -> float:
    """What the sides compare in each run. The tests compare every element."""
    return float(np.abs(x.detach().float().numpy()).mean(dtype=np.float64))


def noting_losses(step: Callable[[], float], **facts: Any) -> Job:
    losses: list[float] = []
    return Job(lambda: losses.append(step()), facts={"losses": losses, **facts})


def serve(makers: Mapping[str, Callable[..., Job]], barrier: Callable[[], Any]) -> None:
    """Takes a turn for each line from bench.py's socket, and sleeps between turns.

    A line such as "step:dp:small 1 4" names the job, and its untimed and timed samples.
    The line "forget 0 0" frees the jobs made so far.
    """
    idle, jobs = resident_mib("VmRSS"), {}

    def forget() -> Job:
        jobs.clear()
        gc.collect()
        return Job(lambda: None)

    makers = {**makers, "forget": forget}
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(sys.argv[1])
        answers = line.makefile("w")
        for job, untimed, timed in map(str.split, line.makefile()):
            if job not in jobs or job == "forget":
                name, *arguments = job.split(":")
                jobs[job] = makers[name](*arguments)
            barrier()
            seconds = [clock(jobs[job]) for _ in range(int(untimed) + int(timed))][int(untimed) :]
            barrier()
            facts = {"losses": [], "idle_mib": idle, "peak_mib": resident_mib("VmHWM")}
            answers.write(json.dumps({"seconds": seconds, **facts, **jobs[job].facts}) + "\n")
            answers.flush()
