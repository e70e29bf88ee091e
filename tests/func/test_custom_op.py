"""`custom_op` gets from one call what a declared op has."""

import copy
import pickle

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Shard, func

RNG = np.random.default_rng(0)


def weighted_squares(xp, x, w):
    return (x * x * w).sum(-1)


energy = ad.custom_op(
    "... k, k -> ...",
    weighted_squares,
    vjp={"x": lambda g, x, w: 2 * g[..., None] * x * w, "w": lambda g, x: g[..., None] * x * x},
)


def in_ops(x, w):
    return (x * x * w).sum(axis=-1)


@pytest.mark.parametrize(("dim", "result"), [(0, Shard(0)), (1, Shard(1)), (2, Partial())])
def test_it_is_cut_as_its_signature_says_and_has_every_derivative(dim, result):
    arrays = RNG.normal(size=(4, 2, 5)), RNG.normal(size=5)

    def derivatives(op, x, w):
        def loss(x, w):
            return ad.sin(op(x, w)).sum()

        found = [op(x, w), func.hessian(loss, 1)(x, w), func.jvp(op, (x, w), (x, w))[1]]
        found += [func.vmap(func.grad(loss, 1), (0, None))(x, w), func.vmap(op, (None, 0))(x, x[0])]
        found += [func.grad(lambda x: func.vmap(op)(x, x[:, 0]).sum())(x), ad.to_static(op)(x, w)]
        return [each.numpy() for each in found]

    def main():
        x, w = ad.shard_tensor(arrays[0], ad.init_mesh(x=-1), [Shard(dim)]), ad.to_tensor(arrays[1])
        assert energy(x, w).placements == [result]
        return derivatives(energy, x, w)

    expected = derivatives(in_ops, *map(ad.to_tensor, arrays))
    for pair in zip(ad.testing.simulate(main, 3)[2], expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-10, 1e-10)


def test_whole_dims_integer_operands_scalars_and_the_names_of_our_own_ops():
    pick = ad.custom_op(
        "row k, row, -> row",
        lambda xp, x, ids, shift: x[xp.arange(len(x)), ids] + shift,
        whole="k",
        name="softmax",
    )

    def main():
        x = ad.shard_tensor(np.arange(6.0).reshape(2, 3), ad.init_mesh(x=-1), [Shard(1)])
        return pick(x, [2, 0], 0.5).tolist()

    assert ad.testing.simulate(main, 2) == [[2.5, 3.5]] * 2


def test_it_runs_dry_and_in_a_saved_program(tmp_path):
    x, w = ad.ones((3, 2)), ad.full(2, 2.0)
    assert (
        ad.debug.dry_run(lambda: energy(ad.ones((10**6, 10**6)), ad.ones(10**6)), 1).peak_bytes
        > 1e12
    )
    ad.to_static(energy).program(x, w).save(tmp_path / "program")
    assert ad.load_program(tmp_path / "program")(x, w).tolist() == [4] * 3


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [
        ("a k, k", {}, "cannot read"),
        ("a k, k -> a, k", {}, "cannot read"),
        ("a k, k -> b", {}, "the result names the dim 'b'"),
        ("a k -> a", {}, "has 1 operands"),
        ("a k, k -> a", {"whole": "kk"}, "whole names the dim 'kk'"),
        ("a k, k -> a", {"vjp": {"y": lambda g: g}}, "vjp names 'y'"),
        ("a k, k -> a", {"vjp": {"x": lambda grad: grad}}, "names 'grad'"),
    ],
)
def test_a_name_that_matches_nothing_raises_at_once(signature, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ad.custom_op(signature, weighted_squares, **options)


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"w has shape \(2, 2\), but its dims are 'k'"):
        energy(ad.ones((3, 2)), ad.ones((2, 2)))
    with pytest.raises(ValueError, match=r"its dims are 'ak'\. Name each dim, with spaces"):
        ad.custom_op("ak,k->ak", weighted_squares)(ad.ones((3, 2)), ad.ones(2))
    with pytest.raises(ValueError, match=r"returned shape \(3,\), where .* gives \(2,\)"):
        ad.custom_op("a k, k -> k", weighted_squares)(ad.ones((3, 2)), ad.ones(2))


def test_a_result_takes_the_dtype_that_is_given_and_is_never_truncated():
    def position(xp, x):
        return x.argmax(-1)

    found = ad.custom_op("... k -> ...", position, whole="k", dtype="int64")(ad.eye(2))
    assert (found.dtype, found.tolist()) == ("int64", [0, 1])
    with pytest.raises(TypeError, match="returned float64, which a result of int64 cannot hold"):
        ad.custom_op("a -> a", lambda xp, x: x / 2)(ad.arange(3))


def test_a_kernel_cannot_change_its_operand_but_may_return_it():
    x = ad.ones(2)
    if x.device == "cpu":  # CuPy has no read-only arrays
        with pytest.raises(ValueError, match="read-only"):
            ad.custom_op("a -> a", lambda xp, x: xp.negative(x, out=x))(x)
    y = ad.custom_op("a -> a", lambda xp, x: x)(x)
    y[0] = 5
    assert (x.tolist(), y.tolist()) == ([1, 1], [5, 1])


def test_a_missing_gradient_is_zero_and_a_misshapen_one_raises():
    def slope(vjp):
        op = ad.custom_op("a k -> a", lambda xp, x: x.sum(1), vjp=vjp)
        return func.grad(lambda x: op(x).sum() + x.sum())(ad.ones((2, 3)))

    assert slope(None).tolist() == [[1] * 3] * 2
    with pytest.raises(ValueError, match=r"vjp of x returned shape \(3, 2\)"):
        slope({"x": lambda g: ad.stack([g, g, g])})
    with pytest.raises(TypeError, match="vjp of x returned a ndarray"):
        slope({"x": lambda g: np.ones((2, 3))})


def test_jvp_refuses_a_backward_kernel_that_it_cannot_transpose():
    backward = ad.custom_op("a -> a", lambda xp, grad: 2 * grad, name="backward_kernel")
    double = ad.custom_op("a -> a", lambda xp, x: 2 * x, vjp={"x": lambda g: backward(g)})
    x = ad.ones(2)
    assert func.jacrev(double)(x).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(RuntimeError, match="backward_kernel, which has no vjp"):
        func.jvp(double, (x,), (x,))


def test_a_saved_op_is_never_taken_for_another(tmp_path):
    def scaling(factor):
        return ad.custom_op("a -> a", lambda xp, x: factor * x, name="scaling")

    double = ad.custom_op("a -> a", lambda xp, x: 2 * x)
    triple = ad.custom_op("a -> a", lambda xp, x: 3 * x)
    x = ad.ones(1)
    ad.to_static(lambda x: double(x) + 10 * triple(x)).program(x).save(tmp_path / "program")
    assert ad.load_program(tmp_path / "program")(x).item() == 32
    old, alike = scaling(2), scaling(2)
    assert pickle.loads(pickle.dumps(old)) is alike
    scaling(3)
    assert copy.deepcopy(old)(x).item() == 2
    with pytest.raises(ValueError, match="has taken its name"):
        pickle.dumps(old)
    with pytest.raises(ValueError, match="has taken its name"):
        ad.to_static(old).program(x).save(tmp_path / "other")


def test_kernels_that_differ_in_a_keyword_default_are_told_apart():
    double, triple = (ad.custom_op("a -> a", lambda xp, x, *, k=k: k * x) for k in (2, 3))
    assert pickle.loads(pickle.dumps(triple))(ad.ones(1)).item() == 3
    with pytest.raises(ValueError, match="has taken its name"):
        pickle.dumps(double)


def test_a_kernel_may_call_what_is_defined_after_its_op():
    op = ad.custom_op("a -> a", lambda xp, x: cubed(x))

    def cubed(x):
        return x**3

    assert op(ad.arange(3.0)).tolist() == [0, 1, 8]
