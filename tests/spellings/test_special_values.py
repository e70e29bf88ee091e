"""Far from the usual range: SciPy for the special functions, and the array API's special cases."""

import math

import numpy as np
import pytest
import scipy.special

import autodist as ad
import autodist.torch as torch

SIZES = np.array([0, 1e-20, 1e-9, 1e-4, 0.029, 0.031, 0.3, 0.5, 0.999, 1, 2.5, 7.3, 19, 21, 26, 90])
ANY = np.concatenate([SIZES, -SIZES[1:], [np.nan]])
UNIT = np.array([0, 1e-300, 1e-20, 1e-4, 0.3, 0.49, 0.5, 0.7, 1 - 1e-12, 1, 1.5, np.nan])
OFF_POLES = ANY[(ANY > 0) | (ANY % 1 != 0)]
DOMAINS = {
    **dict.fromkeys(["erf", "erfc", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e", "gammaln"], ANY),
    "digamma": OFF_POLES,
    "erfinv": np.concatenate([UNIT, -UNIT]),
    "ndtri": UNIT,
}


@pytest.mark.parametrize("name", DOMAINS)
def test_special_functions_keep_their_relative_precision(name):
    values = DOMAINS[name]
    actual = getattr(torch.special, name)(torch.tensor(values)).numpy()
    np.testing.assert_allclose(actual, getattr(scipy.special, name)(values), 1e-10)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_polygamma_on_both_sides_of_zero(n):
    values = OFF_POLES[np.abs(OFF_POLES) > 1e-10]
    actual = torch.polygamma(n, torch.tensor(values)).numpy()
    np.testing.assert_allclose(actual, scipy.special.polygamma(n, values), 1e-10)


def test_zeta_refuses_a_gradient_in_its_exponent():
    exponent = torch.tensor(2.0, requires_grad=True)
    value = torch.special.zeta(exponent.detach(), 1)
    assert value.item() == pytest.approx(math.pi**2 / 6)
    with pytest.raises(NotImplementedError, match="exponent"):
        torch.special.zeta(exponent, 1)


def test_floor_divide_at_infinities_follows_the_standard_and_torch_follows_python():
    x, y = ad.to_tensor([math.inf, math.inf, -1, 7]), ad.to_tensor([2, -2, math.inf, -2])
    assert str((x // y).tolist()) == "[inf, -inf, -0.0, -4.0]"
    assert str(torch.floor_divide(x, y).tolist()) == "[nan, nan, -1.0, -4.0]"


def test_complex_expm1_at_infinities():
    values = ad.to_tensor([complex(math.inf, 0), complex(-math.inf, math.inf), 1e-10 + 0j])
    np.testing.assert_allclose(ad.expm1(values).numpy(), [math.inf, -1, 1e-10], 1e-6)


@pytest.mark.parametrize("decimals", [2, 0, -1])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int64", "complex128"])
def test_round_to_decimals(decimals, dtype):
    values = np.array([1.234, -2.675, 0.5, 15, 25, -35, 126]).astype(dtype)
    actual = ad.round(values, decimals=decimals).numpy()
    np.testing.assert_array_equal(actual, np.round(values, decimals), strict=True)


def test_round_leaves_alone_what_would_overflow():
    assert ad.round(ad.full(1, 60000, "float16"), decimals=3).item() == 60000
    assert ad.round(np.array(1e306), decimals=5).item() == 1e306


def test_complex_keeps_its_parts_apart():
    parts = np.array([[1, np.inf, -0.0, np.nan], [np.inf, 2, -0.0, 3]], "float32")
    found = torch.complex(*map(ad.to_tensor, parts)).numpy()
    assert found.dtype == "complex64"
    assert np.stack([found.real, found.imag]).tobytes() == parts.tobytes()
