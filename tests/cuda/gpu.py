"""Gives a test the CUDA back end: on the GPU under `--device cuda`, else on the stand-in."""

import os
import sys
from contextlib import contextmanager

import pytest

from autodist.backend import backend_for, current_accelerator
from autodist.backend.cuda import vetoes
from autodist.core.context import current
from tests.cuda import stand_in
from tests.support import jobs

REAL = "AUTODIST_TESTS_ON_GPU"


def is_real():
    return REAL in os.environ


def forget_devices():
    backend_for.cache_clear()
    current_accelerator.cache_clear()
    current().cache.clear()


@contextmanager
def cupy_as(module):
    """`import cupy` gives `module`, or fails if that is None."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (stand_in.modules() | {"cupy": module}).items():
            patch.setitem(sys.modules, name, value)
        patch.setattr(vetoes.job, "vetoed", set())
        forget_devices()
        try:
            yield
        finally:
            forget_devices()


def run(ranks, script, *arguments, env=None, **options):
    """Runs a program under mpiexec, with CUDA as its default device."""
    prefix = [] if is_real() else ["-m", stand_in.__name__]
    env = {"AUTODIST_DEVICE": "cuda", **(env or {})}
    return jobs.mpiexec(ranks, *prefix, script, *arguments, env=env, **options)
