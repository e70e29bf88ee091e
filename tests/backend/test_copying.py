"""Strided blocks, as reshards pack and unpack them, against NumPy's own copy."""

import numpy as np
import pytest

import autodist as ad
from autodist.backend import backend_for

BLOCKS = [
    ((90, 2100), np.s_[3:, 5:1106]),
    ((90, 2100), np.s_[::-1, :1050]),
    ((3, 40, 2100), np.s_[1:, 2:39, 1000:]),
    ((2, 3, 20, 1200), np.s_[:, 1:, ::2, 1:]),
    ((2, 2, 2, 12, 1200), np.s_[..., 1:]),
    ((90, 2100), np.s_[:, ::2]),
    ((9000, 20), np.s_[:, 3:]),
]


@pytest.mark.parametrize("dtype", [np.uint8, ad.bfloat16, np.float32, np.complex128])
@pytest.mark.parametrize(("shape", "index"), BLOCKS)
def test_a_block_is_copied_out_and_back_and_nothing_else_is_touched(dtype, shape, index):
    whole = np.random.default_rng(0).integers(1, 200, shape).astype(dtype)
    packed, filled, expected = np.zeros(whole[index].shape, dtype), *np.zeros((2, *shape), dtype)
    backend_for("cpu").copy_into(packed, whole[index])
    backend_for("cpu").copy_into(filled[index], packed)
    expected[index] = whole[index]
    assert packed.tobytes() == whole[index].tobytes() and filled.tobytes() == expected.tobytes()
