"""Tensors, meshes and modes behave as Python's protocols lead a user to expect."""

import enum
import pickle

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard
from autodist.testing import simulate


@pytest.mark.parametrize("placement", [Shard(0), Partial()])
def test_a_pickle_loads_only_on_ranks_that_hold_its_part(placement):
    def placed():
        return ad.shard_tensor([1, 2, 3, 4], ad.init_mesh(a=2, b=2), [placement, Replicate()])

    pickles = simulate(lambda: pickle.dumps(placed()), 4)
    replicas = simulate(lambda: pickle.loads(pickles[ad.get_rank() ^ 1]).tolist(), 4)
    assert replicas == [[1, 2, 3, 4]] * 4
    with pytest.raises(ValueError, match=r"rank 2 needs another.*checkpoint\.save"):
        simulate(lambda: pickle.loads(pickles[0]), 4)


def test_a_mesh_is_indexed_as_its_grid_and_knows_its_members():
    def main():
        mesh = ad.ProcessMesh([[2, 4, 5], [0, 1, 3]], ["dp", "tp"])
        assert mesh[1] == ad.ProcessMesh([0, 1, 3], ["tp"])
        assert mesh[:, 1] == ad.ProcessMesh([4, 1], ["dp"])
        assert mesh[0, 1] == ad.ProcessMesh([4], ["tp"])
        assert mesh[:1, 1:] == ad.ProcessMesh([[4, 5]], ["dp", "tp"])
        with pytest.raises(TypeError, match="either axis names, or integers"):
            mesh["dp", 0]
        return ad.get_rank() in mesh[0]

    assert simulate(main, 6) == [False, False, True, False, True, True]


def test_a_decorated_generator_runs_without_the_tape_and_its_caller_with_it():
    w, closed = ad.ones(2, stop_gradient=False), []

    @ad.no_grad()
    def scaled(factor):
        try:
            while True:
                factor = yield w * factor
        finally:
            closed.append((w * 2).requires_grad)

    steps = scaled(2)
    assert not next(steps).requires_grad and (w * 2).requires_grad
    assert steps.send(3).tolist() == [3, 3]
    steps.close()
    assert closed == [False] and (w * 2).requires_grad


def test_a_list_of_arrays_keeps_their_precision():
    assert ad.to_tensor([[np.full(2, 0.1)]]).tolist() == [[[0.1, 0.1]]]
    assert ad.to_tensor([[0.1], [np.float64(0.1)]]).dtype == ad.float32


def test_round_gives_a_python_number():
    assert (round(ad.to_tensor(2.718), 2), round(ad.to_tensor(2.718))) == (2.72, 3)


def test_nested_placements_are_refused_by_name():
    with pytest.raises(TypeError, match=r"\[Shard\(0\)\] is not a placement"):
        ad.shard_tensor([1.0], ad.init_mesh(x=1), [[Shard(0)]])


class Level(enum.IntEnum):
    THREE = 3


class Rate(float):
    pass


class Phase(complex):
    pass


@pytest.mark.parametrize(
    ("scalar", "dtypes"),
    [
        (Level.THREE, ["float32", "int32"]),
        (Rate(2.5), ["float32", "float32"]),
        (np.longdouble(2.5), ["float32", "float32"]),
        (Phase(2j), ["complex64", "complex64"]),
    ],
)
def test_a_number_of_any_class_is_as_weak_as_pythons_own(scalar, dtypes):
    def scaled(x):
        return (x + x) * scalar + x

    for given, dtype in zip(["float32", "int32"], dtypes):
        expected = np.array([2 * scalar + 1, 4 * scalar + 2], dtype)
        for call in (scaled, ad.to_static(scaled)):
            y = call(ad.to_tensor([1, 2], given))
            assert y.dtype == dtype
            np.testing.assert_array_equal(y.numpy(), expected, strict=True)


@pytest.mark.parametrize("scalar", [np.str_("a"), np.datetime64("2020-01-01")])
def test_a_numpy_scalar_that_is_no_number_is_refused(scalar):
    with pytest.raises(TypeError, match="expected a tensor, an array or numbers"):
        ad.add(ad.ones(2), scalar)


def test_a_layer_norms_shape_must_be_integers_even_where_it_equals_the_weights():
    with pytest.raises(TypeError, match="give a tuple of integers"):
        ad.nn.functional.layer_norm(ad.ones((3, 4)), (4.0,), ad.ones(4))
