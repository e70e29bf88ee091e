"""Convolutions on cuDNN, and what happens when cuDNN is missing or wrong."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import autodist as ad
from autodist.backend import backend_for
from autodist.backend.cuda import vetoes
from autodist.nn import functional as F
from tests.cuda import cudnn_cases, gpu, stand_in
from tests.cuda.cudnn_stand_in import library

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.fixture
def faults(fake, monkeypatch):
    monkeypatch.setenv("AUTODIST_DEVICE", "cuda")
    for name, value in [("ran", []), ("after", None), ("refuses", None)]:
        monkeypatch.setattr(library, name, value)
    return library


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", cudnn_cases.CONVOLUTIONS)
def test_convolutions_and_their_gradients_are_pytorchs_and_repeat(cuda, ran, case, dtype):
    name, _, options = cudnn_cases.CONVOLUTIONS[case]
    inputs, upstream, found = cudnn_cases.convolve(case, dtype)
    leaves = [torch.tensor(x.astype("float64"), requires_grad=True) for x in inputs]
    out = getattr(torch.nn.functional, name)(*leaves, **options)
    wanted = out, *torch.autograd.grad(out, leaves, torch.tensor(upstream.astype("float64")))
    for mine, theirs in zip(found, wanted, strict=True):
        bound = TOLERANCES[dtype] * theirs.abs().max().item()
        np.testing.assert_allclose(mine.astype("float64"), theirs.detach(), 0, bound)
    ran.clear()
    again = cudnn_cases.convolve(case, dtype)[2]
    assert len(ran) == 3
    assert [x.tobytes() for x in again] == [x.tobytes() for x in found]


@pytest.mark.parametrize("case", ["stem", "sparse", "transposed", "sparse transposed"])
def test_convolutions_over_cut_rows_use_cudnn_and_give_the_same(cuda, ran, case):
    def main():
        return cudnn_cases.convolve(case, "float32", ad.init_mesh(rows=-1), [ad.Shard(2)])[2]

    wanted = cudnn_cases.convolve(case, "float32")[2]
    ran.clear()
    for mine, whole in zip(ad.testing.simulate(main, 3)[0], wanted, strict=True):
        np.testing.assert_allclose(mine, whole, 0, 1e-5 * np.abs(whole).max())
    assert len(ran) >= 4


def ones():
    """Each element of the result is 2 * 3 * 3."""
    return F.conv2d(ad.ones((1, 2, 5, 5)), ad.ones((4, 2, 3, 3))).numpy()


def spoil(graph, outputs):
    outputs[0][-1, -1, -1, -1] += 1


def jitter(graph, outputs):
    outputs[0][0, 0, 0, 0] *= 1 + 1e-6 * len(library.ran)


def crash(graph, outputs):
    raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")


@pytest.mark.parametrize(
    ("field", "fault", "reason"),
    [
        ("after", spoil, "is not the reference's"),
        ("after", jitter, "gave different bits"),
        ("after", crash, "CUDNN_STATUS_EXECUTION_FAILED"),
        ("refuses", lambda graph: True, "no engine"),
    ],
)
def test_a_failed_trial_warns_once_and_keeps_our_kernel(faults, field, fault, reason):
    setattr(faults, field, fault)
    with pytest.warns(RuntimeWarning, match=f"2-D convolution in float32: .*{reason}") as seen:
        assert (ones() == 18).all()
        faults.ran.clear()
        assert (ones() == 18).all()
    assert len(seen) == 1 and not faults.ran


def test_only_the_first_use_of_a_kind_waits_for_a_trial(faults, fake):
    ones()
    waits, faults.ran = fake.waits, []
    F.conv2d(ad.ones((3, 1, 4, 9)), ad.ones((2, 1, 2, 2)), stride=2)
    assert (fake.waits, len(faults.ran)) == (waits, 1)


def test_a_shape_with_no_engine_takes_our_kernel_after_one_warning(faults):
    faults.refuses = lambda graph: graph.inputs[0].dim == [1, 2, 5, 5]
    with pytest.warns(RuntimeWarning, match=r"no plan for 2-D .* \(1, 2, 5, 5\) .*engine") as seen:
        assert (ones() == 18).all() and (ones() == 18).all()
    assert len(seen) == 1 and len(faults.ran) == 2  # the trial's
    F.conv2d(ad.ones((1, 2, 6, 6)), ad.ones((4, 2, 3, 3)))
    assert len(faults.ran) == 3


def test_a_plan_that_fails_to_compile_keeps_all_ranks_from_its_kind(faults):
    def fail(graph):
        if graph.inputs[0].dim == [1, 2, 5, 5]:
            raise RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED")

    faults.refuses = fail
    with pytest.warns(RuntimeWarning, match="not used for 2-D .*COMPILATION_FAILED"):
        assert (ones() == 18).all()
    assert vetoes.job.vetoed == {"2-D convolution in float32"}


def test_the_libraries_follow_cupys_current_stream(faults, monkeypatch):
    for ptr in (64, 0):  # the stand-ins refuse any other
        monkeypatch.setattr(stand_in.stream, "ptr", ptr)
        gpu, halves = backend_for("cuda"), [ad.ones(s, "bfloat16") for s in [(3, 8), (8, 8), 8]]
        assert (ones() == 18).all() and (F.linear(*halves).numpy() == 9).all()
        grouped = gpu.grouped_product(gpu.xp.ones((3, 8)), gpu.xp.ones((3, 8, 8)), [1, 1, 1])
        assert (grouped.get() == 8).all() and not vetoes.job.vetoed


def test_running_out_of_memory_in_a_trial_is_no_verdict(faults):
    def exhaust(graph, outputs):
        raise MemoryError

    faults.after = exhaust
    with pytest.raises(MemoryError):
        ones()
    faults.after, faults.ran = None, []
    assert (ones() == 18).all() and len(faults.ran) == 3


@pytest.mark.parametrize("tf32", ["0", "1"])
def test_float32_uses_the_tensor_cores_only_on_request(faults, monkeypatch, tf32):
    monkeypatch.setenv("AUTODIST_TF32", tf32)
    ones()
    assert ("TENSOR_CORE" in faults.ran[-1].barred) == (tf32 == "0")


def test_without_cudnn_one_warning_says_what_to_install(faults, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.warns(RuntimeWarning, match="nvidia-cudnn-frontend is not installed") as seen:
        assert (ones() == 18).all()
        assert F.conv1d(ad.ones((1, 2, 3)), ad.ones((1, 2, 3))).item() == 6
    assert len(seen) == 1
    assert "not installed" in backend_for("cuda").cudnn.describe()


def test_the_setting_switches_cudnn_off_and_is_checked(faults, monkeypatch):
    monkeypatch.setenv(vetoes.SETTING, "off")
    with pytest.raises(ValueError, match="AUTODIST_CUDNN is 'off'; use 0 or 1"):
        ones()
    monkeypatch.setenv(vetoes.SETTING, "0")
    with warnings.catch_warnings(action="error"):
        assert (ones() == 18).all()
    assert not faults.ran


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("fault", "warning"), [("wrong", "is not the reference's"), ("missing", "installed on rank 1")]
)
def test_one_ranks_failure_keeps_all_from_cudnn_and_nobody_waits(fault, warning, monkeypatch):
    monkeypatch.delenv(gpu.REAL, raising=False)
    job = gpu.run(3, Path(__file__).with_name("one_rank_fails.py"), fault).ok()
    assert job.err.count("cuDNN is not used") == job.err.count(warning) == 1
