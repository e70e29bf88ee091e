"""The GPU's one elementwise kernel: its values against NumPy, and how many launches an op takes."""

from itertools import permutations, product

import numpy as np
import pytest
import torch

import autodist as ad
from autodist.backend.cuda import launch, pointwise
from autodist.core.dispatch import OPS
from autodist.spellings import special
from tests.cuda import emulator
from tests.support import samples

SPECIAL = [0.0, -0.0, 0.1, -0.1, 1, -1, 0.5, 2, -3, 7.25, 1e30, -1e-30, np.inf, -np.inf, np.nan]
# The first six give the slope of a value from other ops, which only the CPU and saved programs use.
# The others have results that no formula stores.
COMPOSITE = "erf erfc erfcx erfinv log_ndtr ndtri binary_exponent from_parts require"


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_and_quotients_are_numpys(cuda, dtype):
    values = np.array([*SPECIAL, *np.random.default_rng(0).normal(size=40) * 9], dtype)
    x, y = ad.to_tensor(values[:, None]), ad.to_tensor(values)
    with np.errstate(all="ignore"):
        assert_same((x % y).numpy(), values[:, None] % values)
        assert_same((y % 0.1).numpy(), values % 0.1)
        assert_same(OPS["floor_divide"](x, y).numpy(), values[:, None] // values)
        assert_same(OPS["fmod"](x, y).numpy(), np.fmod(values[:, None], values))
    assert (ad.to_tensor(1, "float64") // 0.1).item() == 9


@pytest.mark.parametrize("name", sorted(pointwise.formulas().keys() & OPS.keys()))
def test_zeros_infinities_and_nans_come_out_as_on_the_cpu(name, cuda):
    op = OPS[name]
    count = len(op.operands.split())
    values = [x for x in SPECIAL if x != 1e30] if count < 3 else [0.0, -1, 0.5, 2, np.inf, np.nan]
    columns = list(np.array(list(product(values, repeat=count))).T)
    if name == "where":
        columns[0] = columns[0] > 0
    if name == "bessel_i_grad":
        columns[3:] = []
    settings, attrs = [1, True][: count - len(columns)], dict.fromkeys(op.keywords, True)
    expected, actual = (
        op(*(ad.to_tensor(each, device=device) for each in columns), *settings, **attrs).numpy()
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(actual, expected, 1e-12, 1e-14)


def test_operands_of_any_strides_and_dtypes_meet_in_one_launch(cuda):
    rng = np.random.default_rng(0)
    whole = rng.integers(-9, 9, (3, 8, 261))
    views = [
        lambda a: a[:, :, 1:],
        lambda a: a[::-1, :, :260],
        lambda a: a[:1, :, 259::-1],
        lambda a: a[0, 0, :260],
        lambda a: a[:, :, :1],
        lambda a: a[1, 2, 3, ...],
    ]
    kinds = ["float32", "bfloat16", "float16", "int64", "int32", "uint8", "bool"]
    for view, kind, width in product(views, kinds, [260, 259]):
        cut = (..., slice(width))
        x, y = whole.astype("float32"), whole.astype(kind)
        left, right = (cuda.from_host(a) for a in (x, y))
        pairs = [
            (views[0](a)[cut], v if (v := view(b)).ndim == 0 else v[cut])
            for a, b in [(x, y), (left, right)]
        ]
        found = cuda.pointwise.run("subtract", x.dtype, x.dtype, pairs[0][0].shape, *pairs[1])
        np.testing.assert_array_equal(found.get(), pairs[0][0] - pairs[0][1].astype("float32"))


def test_a_result_lies_as_its_operands_do(cuda):
    values = np.arange(120.0).reshape(2, 3, 4, 5)
    for axes in permutations(range(4)):
        x = ad.permute_dims(ad.to_tensor(values), axes)
        y = 2 * x + x[0]
        assert y._data.strides == x._data.strides
        np.testing.assert_array_equal(
            y.numpy(), 2 * values.transpose(axes) + values.transpose(axes)[0]
        )


def test_strides_that_differ_in_more_dims_than_the_kernel_walks(cuda):
    values = np.arange(256.0).reshape((2,) * 8)
    x = ad.to_tensor(values)
    np.testing.assert_array_equal(
        (x - ad.permute_dims(x, range(7, -1, -1))).numpy(), values - values.T
    )


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_once_as_numpys_do(cuda, target):
    halfway = 1 + 2.0 ** -np.array([8, 11, 24]) + 2.0**-40
    with np.errstate(all="ignore"):
        arrays = [np.array([*SPECIAL, *halfway]).astype(d) for d in ("e", "bfloat16", "f", "d")]
        arrays += [np.array([0, -3, 2**24 + 1, 2**62 + 2**38 + 1]), np.array([True, False])]
        for array in arrays:
            found = ad.astype(ad.to_tensor(array), target).numpy()
            assert_same(found.astype(float), array.astype(target).astype(float))


def test_a_kernel_compiled_for_one_form_ignores_the_form_that_it_is_given():
    x, y = np.arange(15, dtype="float16").reshape(3, 5), np.arange(5, dtype="float32")
    described = [(a.dtype, a.shape, a.strides) for a in (x, y)]
    fixed, other = (
        pointwise.plan(name, y.dtype, x.shape, *described) for name in ("subtract", "add")
    )
    code = f"#define AD_FORM {fixed.form}ULL\n{launch.source('pointwise.cu', y.dtype)}"
    out = np.zeros(x.shape, y.dtype)
    arguments = [*map(emulator.Pointer, (out, x, y)), *[None] * 3, *[y[0]] * 5, other.walk]
    emulator.kernels(code)["elementwise"](*fixed.grid, *fixed.block, arguments)
    np.testing.assert_array_equal(out, x - y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_elementwise_op_and_each_of_its_vjps_take_one_launch(dtype, launches):
    def counts(call, inputs):
        call(*inputs)  # which uploads what is kept for later calls
        with ad.no_grad(), launches() as found:
            call(*inputs)
        yield len(found)
        for x in inputs if OPS[name].vjp else ():
            if x.requires_grad and (y := call(*inputs)[0]).requires_grad:
                upstream = ad.ones_like(y)
                with launches() as found:
                    ad.grad(y, x, upstream, allow_unused=True)
                yield len(found)

    names = {name for name in samples.SAMPLED if OPS[name].is_elementwise}
    costly = {}
    for name in sorted(names - set(COMPOSITE.split())):
        call, arrays = next(iter(samples.calls(name)))
        if all(a.dtype in ("float64", bool) for a in arrays):
            inputs = samples.leaves([a.copy() for a in np.broadcast_arrays(*arrays)], dtype)
            if max(found := list(counts(call, inputs))) > 1:
                costly[name] = found
    assert not costly


SPECIALS = [
    "digamma",
    "erfc",
    "erfcx",
    "erfinv",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "log_ndtr",
    "ndtri",
]


@pytest.mark.parametrize("name", SPECIALS)
def test_special_functions_are_pytorchs_far_and_wide(cuda, name):
    points = np.array([1e-9, 0.02, 0.31, 0.49, 0.77, 0.9999, 3.3, 19.5, 20.5, 25.1, 170.2])
    points = np.concatenate([points, -points])
    leaf, x = torch.tensor(points, requires_grad=True), ad.to_tensor(points, stop_gradient=False)
    expected = getattr(torch.special, name)(leaf)
    found = getattr(special, name.replace("gammaln", "lgamma"))(x)
    np.testing.assert_allclose(found.numpy(), expected.detach(), 1e-12)
    # PyTorch's own slopes cancel, or sum shorter series.
    slopes = ad.grad(found.sum(), x)[0].numpy(), torch.autograd.grad(expected.sum(), leaf)[0]
    np.testing.assert_allclose(*slopes, 1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "bool", "int64"])
def test_triangles_of_a_cut_matrix(cuda, dtype):
    values = np.arange(70).reshape(2, 5, 7).astype(dtype)

    def main():
        x = ad.shard_tensor(values, ad.init_mesh(a=2, b=2), [ad.Shard(1), ad.Shard(2)])
        for k in (-2, 0, 3):
            np.testing.assert_array_equal(ad.tril(x, k).numpy(), np.tril(values, k))
            np.testing.assert_array_equal(ad.triu(x, k).numpy(), np.triu(values, k))

    ad.testing.simulate(main, 4)
