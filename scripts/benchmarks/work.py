"""What every side of the benchmark shares: sizes, data, the clock and the way results go out."""

import json
import resource
import socket
import sys
import time
import zlib
from collections.abc import Callable, Mapping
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

_losses: list[float] = []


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


class Job(NamedTuple):
    """A sample is the mean time of `calls` calls, times `scale`."""

    run: Callable[[], Any]
    calls: int = 1
    scale: float = 1.0


def clock(job: Job) -> float:
    began = time.perf_counter()
    for _ in range(job.calls):
        job.run()
    return (time.perf_counter() - began) / job.calls * job.scale


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # Linux counts in KiB


def noting_losses(step: Callable[[], float]) -> Job:
    return Job(lambda: _losses.append(step()))


def serve(makers: Mapping[str, Callable[..., Job]], barrier: Callable[[], Any]) -> None:
    """Takes a turn for each line from bench.py's socket, and sleeps between turns.

    A line such as "step:dp:small 1 4" names the job, and its untimed and timed samples.
    """
    idle, jobs = peak_mib(), {}
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(sys.argv[1])
        answers = line.makefile("w")
        for job, untimed, timed in map(str.split, line.makefile()):
            if job not in jobs:
                name, *arguments = job.split(":")
                jobs[job] = makers[name](*arguments)
            barrier()
            seconds = [clock(jobs[job]) for _ in range(int(untimed) + int(timed))][int(untimed) :]
            barrier()
            facts = {"losses": _losses, "idle_mib": idle, "peak_mib": peak_mib()}
            answers.write(json.dumps({"seconds": seconds, **facts}) + "\n")
            answers.flush()
