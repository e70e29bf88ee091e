"""The emulator and the stand-in catch the faults that they exist to catch."""

import numpy as np
import pytest

from autodist.backend.cuda import launch as cuda_launch
from tests.cuda import emulator, stand_in
from tests.cuda.emulator import KernelError, Pointer
from tests.cuda.stand_in import Violation, cupy

SOURCE = cuda_launch.source("norm.cu", np.dtype("float32"))
ROWS = np.random.default_rng(0).normal(size=(3, 701)).astype("float32")


def normalise(old="", new="", width=np.int64(701)):  # noqa: B008
    """The real kernel, with one edit."""
    assert old in SOURCE
    out, kernel = np.zeros_like(ROWS), emulator.kernels(SOURCE.replace(old, new, 1))["normalise"]
    kernel(3, 96, [Pointer(out), Pointer(ROWS.copy()), None, None, width, np.float32(0), np.True_])
    return out


def is_right(out):
    return np.allclose(out, ((ROWS.T - ROWS.mean(1)) / ROWS.std(1)).T, 0, 1e-5)


@pytest.mark.parametrize("barrier", ["  __syncthreads();\n", "__syncthreads();  // the next"])
def test_either_missing_barrier_changes_the_result(barrier):
    assert is_right(normalise())
    assert not is_right(normalise(barrier, barrier.replace("__syncthreads();", "")))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("if (i + lane < size) array", "if (i + lane <= size) array", "outside its arrays"),
        ("i + lane < size ? A(", "i + lane <= size ? A(", "outside its arrays"),
        ("store(out + row,", "store(out + row - 1,", "outside"),
        ("% alignof(Packed<S>) == 0", "", "misaligned"),
        ("of_warp[8]", "of_warp[2]", "shared array"),
        ("  __syncthreads();\n", "if (threadIdx.x < 64) __syncthreads();\n", "barriers"),
    ],
)
def test_a_bad_access_or_a_divergent_barrier_is_reported(old, new, complaint):
    with pytest.raises(KernelError, match=complaint):
        normalise(old, new)
    assert is_right(normalise())


@pytest.mark.parametrize("width", [np.int32(701), 701.0])
def test_a_scalar_of_the_wrong_width_or_kind_is_reported(width):
    with pytest.raises(KernelError, match="argument 4 of normalise"):
        normalise(width=width)


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) * x,
        lambda x: cupy.add(x, [1, 2, 3]),
        lambda x: cupy.where(True, x, 0),
        lambda x: x.sum(initial=0),
        lambda x: cupy.add(x, x, where=x > 0),
        lambda x: x[cupy.asarray([3])],
        lambda x: cupy.add.at(x, cupy.asarray([0, 0, 1]), x),
        lambda x: (x + 1).__dlpack__(stream=-1),
    ],
)
def test_the_stand_in_refuses_what_cupy_refuses_or_gets_wrong(misuse):
    with pytest.raises(Violation):
        misuse(cupy.arange(3.0))


def test_the_stand_in_lacks_the_names_that_cupy_lacks_and_counts_waits():
    assert not hasattr(cupy, "vecdot")
    x, before = cupy.arange(3.0), stand_in.device.waits
    total = x.sum()
    assert (type(total), stand_in.device.waits) == (cupy.ndarray, before)
    assert (float(total), x[x > 0].shape, stand_in.device.waits) == (3, (2,), before + 2)
