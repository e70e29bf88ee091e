"""Checks from other files that also run on real ranks, with one job for each size of world."""

import pytest

import autodist as ad
from tests.capture.test_real_ranks import capture_and_save, load_and_run
from tests.core.test_reshard import on_path
from tests.nn.test_clip_grad_norm import check_all as check_clipping
from tests.ops.test_faults import run_all as check_faults
from tests.parallel.test_plans import on_real_ranks as check_plans
from tests.plan.test_exact_cases import exact_cases
from tests.support import combinations, jobs

pytestmark = pytest.mark.mpi


def test_ops_plans_and_captured_programs_on_8_ranks(tmp_path):
    calls = [exact_cases], [check_faults], [check_plans], [capture_and_save, str(tmp_path)]
    calls += ([combinations.on_real_ranks, [7], str(tmp_path / "run")],)
    jobs.call_on(8, *calls, limit=240).ok()
    ad.testing.simulate(lambda: load_and_run(tmp_path), 8)  # in a process that did not save them


def test_reshards_on_both_paths_and_clipping_on_6_ranks():
    jobs.call_on(6, [on_path, 8], [on_path, 1], [check_clipping]).ok()
