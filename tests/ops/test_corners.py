"""Gradients where a formula would divide by zero, and the errors that bad arguments get."""

import decimal
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import autodist as ad
from tests.support.jobs import ROOT
from tests.support.layouts import parse

la = ad.linalg
ZEROS, IDENTITY = np.zeros((2, 2)), np.eye(2)


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (la.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (la.det, ZEROS, ZEROS),
        (la.pinv, IDENTITY, -np.ones((2, 2))),
        (la.svdvals, IDENTITY, IDENTITY),
        (la.eigvalsh, IDENTITY, IDENTITY),
        (la.vector_norm, ZEROS, ZEROS),
        (lambda x: la.vector_norm(x, ord=3), ZEROS, ZEROS),
        (lambda x: la.vector_norm(x, ord=0.5), [0, 4], [0, 1]),
        (lambda x: la.vector_norm(x, ord=-1), [0, 4], [0, 0]),
        (lambda x: ad.nn.functional.huber_loss(x, np.zeros(2)), [np.inf, 0.5], [0.5, 0.25]),
        (lambda x: ad.nn.functional.binary_cross_entropy(x, [1, 0]), [1e-320, 1], [-5e11, 5e11]),
        (ad.std, [3, 3], [0, 0]),
        (lambda x: ad.hypot(x, x) + ad.atan2(x, x), [0], [0]),
        (lambda x: ad.logaddexp(x, 0), [-np.inf, -1000, 1000, np.inf], [0, 0, 1, 1]),
        (ad.logsumexp, [-np.inf, 1000, 1000], [0, 0.5, 0.5]),
        (lambda x: ad.floor(x) * np.inf, [1.5], [0]),
    ],
)
def test_a_gradient_is_finite_at_a_corner(function, at, slope):
    x = ad.to_tensor(at, "float64", stop_gradient=False)
    np.testing.assert_allclose(ad.grad(function(x).sum(), x)[0].numpy(), slope, atol=1e-12)


def product_of(factors):
    """In decimals, whose exponents reach far beyond a float's."""
    with decimal.localcontext(traps=[]):
        return float(math.prod(decimal.Decimal(float(each)) for each in factors))


def on_layouts(array, check):
    """Calls `check` with a matrix as a plain leaf, and cut in three ways."""

    def main():
        mesh = ad.init_mesh(x=3, y=2)
        for text in ("S0 S1", "S1 S1", "R S0"):
            check(ad.shard_tensor(array, mesh, parse(text), stop_gradient=False))

    check(ad.to_tensor(array, stop_gradient=False))
    ad.testing.simulate(main, 6)


@pytest.mark.parametrize(("dtype", "big"), [("float32", 1e30), ("float64", 1e300)])
def test_the_gradient_of_prod_is_the_product_of_the_others_at_any_size(dtype, big):
    inf, nan, small = np.inf, np.nan, 1 / big
    rows = [
        [inf, 2, -3, 1],
        [inf, -inf, 2, 1],
        [inf, 0, 3, 1],
        [nan, 2, 3, 1],
        [big, -big, 2, 1],
        [small, small, -5, 1],
        [big, big, small, small],
        [0, big, big, -big],
        [-inf, small, -small, small],
        [0, 0, big, big],
    ]
    array = np.array(rows, dtype)
    with np.errstate(over="ignore"):
        slopes = np.array([[product_of(np.delete(r, i)) for i in range(4)] for r in array], dtype)

    def check(x):
        (grad,) = ad.grad(x.prod(1), x, ad.full(len(rows), -2, dtype))
        np.testing.assert_allclose(grad.numpy(), -2 * slopes, max(np.finfo(dtype).eps, 1e-12))

    on_layouts(array, check)


def test_the_gradient_of_cumulative_prod_takes_infinities_and_overflow():
    array = np.array([[2, 3, np.inf], [1e-200, 1e200, 1e200]])

    def check(x):
        (grad,) = ad.grad(ad.cumulative_prod(x, 1).sum(), x)
        # The slopes of a + ab + abc are 1 + b + bc, a + ac and ab.
        np.testing.assert_allclose(grad.numpy(), [[np.inf, np.inf, 6], [np.inf, 1, 1]])

    on_layouts(array, check)


def test_numpys_reductions_read_the_global_value():
    array = np.arange(-3.0, 12).reshape(5, 3)
    calls = [np.sum, np.prod, np.mean, np.max, np.min, np.any, np.all, np.argmax, np.argmin, np.var]
    calls += [lambda a: np.std(a, 0, ddof=1), lambda a: np.sum(a, 1, "float32", keepdims=True)]

    def check(x):
        for call in calls:
            found, expected = call(x.detach()), call(array)
            assert type(found) is type(expected)
            np.testing.assert_array_equal(found, expected, strict=True)

    on_layouts(array, check)


def test_logsumexp_takes_infinities():
    rows = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    np.testing.assert_array_equal(ad.logsumexp(rows, 1).numpy(), [-np.inf, np.inf, np.nan])


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_may_be_wider_than_the_tensor(mode):
    array = np.arange(6).reshape(2, 3)
    np.testing.assert_array_equal(ad.pad(array, (7, 2), mode).numpy(), np.pad(array, (7, 2), mode))


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort_among_ties_and_nans(largest):
    array = np.random.default_rng(0).choice([-np.inf, -1, 0, 2, 2, np.inf, np.nan], (40, 30))
    array[:, 0], array[1:, 1] = np.nan, np.nan
    ranks = np.nan_to_num(array, nan=9, posinf=8, neginf=-8)
    order = np.argsort(-ranks if largest else ranks, 0, kind="stable")

    def main():
        x = ad.shard_tensor(array, ad.init_mesh(x=-1), [ad.Shard(0)])
        for k in (1, 3, 9, 40):
            values, indices = ad.topk(x, k, 0, largest=largest)
            np.testing.assert_array_equal(indices.numpy(), order[:k])
            np.testing.assert_array_equal(values.numpy(), np.take_along_axis(array, order[:k], 0))

    for size in (1, 3):
        ad.testing.simulate(main, size)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("levels", [1, 40, 10**6])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_topk_of_long_rows_takes_the_first_of_equals(largest, levels, dtype):
    rng = np.random.default_rng(0)
    ranks = rng.integers(levels, size=(6, 2003))
    ranks[0, -1], ranks[1, -1] = -1, levels
    ranks[rng.random(ranks.shape) < np.c_[[0, 0, 0.002, 0.5, 0.998, 1]]] = 10**7
    array = np.where(ranks == 10**7, np.nan if dtype == "float32" else ranks, ranks).astype(dtype)
    order = np.argsort(-ranks if largest else ranks, 1, kind="stable")
    for k, rows in itertools.product((1, 23), (slice(2), slice(None))):
        found = ad.topk(array[rows], k, largest=largest).indices
        np.testing.assert_array_equal(found.numpy(), order[rows, :k])


def test_scalars_and_lists_lose_nothing_to_the_tensors_dtype():
    assert ad.scatter_add(np.zeros(2), 0, [1], [0.1]).tolist() == [0, 0.1]
    assert ad.scatter_add([0, 0], 0, [1, 1], 0.25).tolist() == [0, 0.5]
    assert ad.searchsorted(np.array([0.1, 0.2]), 0.1).item() == 0
    assert ad.clip(np.array([5], "uint8"), -1, 300).tolist() == [5]


def test_einsum_runs_in_the_dtype_of_autocast():
    with ad.autocast("bfloat16"):
        assert ad.einsum("ij,jk", ad.ones((2, 2)), ad.ones((2, 2))).dtype == "bfloat16"


# A call on x, a float tensor of shape (2, 3), and i, an integer one; then the error and its text.
ERRORS = """
x & x | TypeError | bitwise_and: float32 is not supported
x << 1 | TypeError | it takes integers
-(x > 0) | TypeError | logical operators
ad.max(x * 1j) | TypeError | max: complex64 is not supported
ad.sort(x * 1j) | TypeError | real numbers
ad.astype(x * 1j, float) | TypeError | would drop the imaginary part
ad.argmax(x[:0], axis=0) | ValueError | argmax: shape (0, 3) has no elements
ad.cumulative_sum(x) | ValueError | say which axis
ad.diff(x, n=-1) | ValueError | diff: n is -1
ad.topk(x, 4) | ValueError | topk: k is 4
ad.topk(x, 1.5) | TypeError | give an integer
ad.searchsorted(x, x) | ValueError | expected a sorted vector
ad.searchsorted(x[0], x, side="top") | ValueError | side is 'top'
ad.take(x, x) | TypeError | take (indices): float32
ad.take(x, [3], axis=1) | IndexError | indices run from -3 to 2
ad.take_along_axis(x, i[0]) | ValueError | as many dims
ad.scatter_add(x, 0, i, x[:1]) | ValueError | no longer than the values
ad.one_hot([-1], 3) | IndexError | indices run from 0 to 2
ad.bincount(i) | ValueError | expected (n,)
ad.bincount([1, -2]) | ValueError | x holds -2
ad.pad(x, -1) | ValueError | not negative
ad.pad(x, [1, 2, 3]) | ValueError | a pair for each dim
ad.pad(x, 1, "mean") | ValueError | mode is 'mean'
ad.pad(i, 1, constant_values=ad.inf) | ValueError | inf does not fit int64
ad.full(2, 300, "uint8") | ValueError | 300 does not fit uint8
ad.split(x, 2, axis=1) | ValueError | 2 equal pieces
ad.repeat(x, [1, 2], axis=1) | ValueError | 3 of them
ad.roll(x, (1, 2), 0) | ValueError | one shift for each axis
ad.moveaxis(x, (0, 1), 0) | ValueError | as many axes
ad.meshgrid(x) | ValueError | expected vectors
ad.tril(x[0]) | ValueError | expected (..., m, n)
ad.einsum("ij,jk", x) | ValueError | 2 terms for 1 operands
ad.einsum("i", x) | ValueError | does not fit an operand of 2 dims
ad.einsum("ij->k", x) | ValueError | be in an input
ad.einsum("i1", x) | ValueError | is not a term
ad.einsum("ij,jk", x, x) | ValueError | lengths 3 and 2
ad.einsum("ii", x) | ValueError | lengths 2 and 3
ad.tensordot(x, x, 1) | ValueError | equal lengths
ad.vecdot(x, x[:, :1]) | ValueError | lengths 3 and 1
la.inv(x) | ValueError | expected (..., n, n)
la.solve(x[:, :2], x.T) | ValueError | they must be equal
la.cross(x, x, axis=-2) | ValueError | length 3
la.qr(x, mode="r") | ValueError | mode is 'r'
la.matrix_norm(x, ord=3) | ValueError | ord is 3
ad.finfo(i) | TypeError | use iinfo
ad.isdtype(x.dtype, "float") | ValueError | kind is 'float'
x.to_device("tpu") | ValueError | device is 'tpu'
"""


def test_bad_arguments_get_a_clear_error_on_every_rank_even_outside_the_mesh():
    def main():
        x = ad.zeros((2, 3), mesh=ad.ProcessMesh([0, 2]), placements=[ad.Shard(1)])
        for row in ERRORS.strip().splitlines():
            call, kind, text = row.split(" | ")
            with pytest.raises(eval(kind)) as caught:
                eval(call, {"ad": ad, "la": la, "x": x, "i": x.astype(int)})
            assert text in str(caught.value), call

    ad.testing.simulate(main, 3)


def test_the_table_of_ops_in_the_docs_is_current():
    # A process of its own, since other tests declare ops.
    command = [sys.executable, "-m", "scripts.op_table", "--check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [(ad.atan, 300, 1 / 90001), (ad.acosh, 300, 1 / 300), (ad.log10, 30000, 1.4476e-5)],
)
def test_a_float16_gradient_does_not_overflow_on_the_way(function, at, slope):
    x = ad.to_tensor(at, "float16", stop_gradient=False)
    assert ad.grad(function(x) * 1024, x)[0].item() == pytest.approx(1024 * slope, rel=2e-3)


@pytest.mark.parametrize("length", [0, 2, 601])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8"])
def test_a_running_sum_keeps_its_cut_and_sends_only_totals(length, dtype):
    array = np.random.default_rng(0).integers(-3, 9, (length, 2)).astype(dtype)

    def main():
        mesh = ad.ProcessMesh([2, 0, 1])
        x = ad.shard_tensor(array, mesh, [ad.Shard(0)], stop_gradient=dtype == "int8")
        with ad.debug.CommDebugMode() as comm:
            y = ad.cumulative_sum(x, 0)
            slopes = ad.grad(y, x, x.detach()) if x.requires_grad else ()
        assert y.placements == x.placements and comm.get_comm_bytes() <= 64
        exact = array.astype(float)
        for mine, theirs in zip((y, *slopes), (exact.cumsum(0), exact[::-1].cumsum(0)[::-1])):
            np.testing.assert_array_equal(mine.numpy(), theirs.astype(mine.dtype))

    ad.testing.simulate(main, 3)


def test_a_flat_argmax_takes_the_first_of_ties_and_moves_no_part():
    array = np.zeros((40, 30))
    array[[7, 7, 9], [29, 20, 0]] = 1

    def main():
        x = ad.shard_tensor(array, ad.init_mesh(x=3), [ad.Shard(1)])
        with ad.debug.CommDebugMode() as comm:
            assert ad.argmax(x, keepdims=True).tolist() == [[array.argmax()]]
        assert comm.get_comm_bytes() <= 64 and ad.argmin(x[0, 0]).item() == 0

    ad.testing.simulate(main, 3)
