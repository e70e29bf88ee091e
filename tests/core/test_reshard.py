"""Any layout to any layout, on the same mesh or another."""

import ml_dtypes
import numpy as np
import pytest

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard
from autodist.comm import channel, collectives
from tests.support import layouts
from tests.support.layouts import parse

DTYPES = ["float64", "float32", "int16", "bool", ml_dtypes.bfloat16]


def random_mesh(rng):
    while np.prod(shape := rng.integers(1, 4, rng.integers(1, 4))) > ad.get_world_size():
        pass
    return ad.ProcessMesh(rng.permutation(ad.get_world_size())[: np.prod(shape)].reshape(shape))


def random_pairs(seed, count, longest=7):
    """Each rank checks its own part against a slice of the dense array."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.integers(0 if rng.random() < 0.1 else 1, longest, rng.integers(4)))
        dtype = np.dtype(DTYPES[rng.integers(len(DTYPES))])
        value = rng.integers(0 if dtype == "bool" else -8, 2 if dtype == "bool" else 8, shape)
        value, kinds = value.astype(dtype), layouts.reduce_types(dtype)
        old = random_mesh(rng)
        new = random_mesh(rng) if rng.random() < 0.35 else old
        source, target = (
            layouts.random_placements(rng, m.ndim, len(shape), kinds) for m in (old, new)
        )
        x = layouts.place(rng, value, old, source, stop_gradient=dtype != "float64")
        y = ad.reshard(x, new, target)
        context = f"{x._spec} on {old} to {y._spec} on {new}"
        assert y.placements == target and y.process_mesh == new, context
        if layouts.coordinate(new) is not None:
            np.testing.assert_array_equal(y.numpy(), value, context, strict=True)
            assert y.local_slices == layouts.expected_slices(shape, new, target), context
            if not any(p.is_partial() for p in target):
                np.testing.assert_array_equal(y._local_value(), value[y.local_slices], context)
        if x.requires_grad:
            upstream = rng.integers(-8, 8, shape).astype(dtype)
            y.backward(
                layouts.place(
                    rng, upstream, new, layouts.random_placements(rng, new.ndim, len(shape))
                )
            )
            assert x.grad.placements == [Replicate() if p.is_partial() else p for p in source]
            if layouts.coordinate(old) is not None:
                np.testing.assert_array_equal(
                    x.grad._local_value(), upstream[x.local_slices], context
                )


@pytest.mark.parametrize("seed", range(6))
def test_random_pairs_keep_values_and_gradients(seed):
    ad.testing.simulate(lambda: random_pairs(seed, 120), 6 + seed % 3)


def test_random_pairs_in_long_chunked_messages(monkeypatch):
    monkeypatch.setattr(channel, "CHUNK_BYTES", 5000)
    ad.testing.simulate(lambda: random_pairs(7, 60, longest=50), 6)


def on_path(small_group):
    """Groups of up to this size send point to point, and larger ones call MPI's collectives."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "SMALL_GROUP", small_group)
        random_pairs(8, 100)
        random_pairs(9, 40, longest=60)


@pytest.mark.parametrize(
    ("source", "target", "counts"),
    [
        ("S0 R", "R R", {"all_gather": 1}),
        ("S0 S1", "R R", {"all_gather": 1}),
        ("P R", "R R", {"all_reduce": 1}),
        ("P P", "R R", {"all_reduce": 1}),
        ("P R", "S0 R", {"reduce_scatter": 1}),
        ("P R", "S0.1 S0.0", {"reduce_scatter": 1}),
        ("S0 R", "S1 R", {"all_to_all": 1}),
        ("R R", "S0 S1", {}),
        ("R R", "P P", {}),
        ("S0 P", "S0 P", {}),
        ("S0 R", "S0 S0", {}),
    ],
)
def test_named_patterns_take_one_collective(source, target, counts):
    def main():
        mesh = ad.init_mesh(a=2, b=3)
        x = ad.shard_tensor(np.ones((7, 5)), mesh, parse(source))
        with ad.debug.CommDebugMode() as comm:
            ad.reshard(x, mesh, parse(target))
        assert comm.get_comm_counts() == counts

    ad.testing.simulate(main, 6)


def test_an_axis_of_size_one_sends_nothing():
    def main():
        mesh = ad.init_mesh(a=1, b=2)
        with ad.debug.CommDebugMode() as comm:
            ad.reshard(ad.shard_tensor(np.ones((4, 4)), mesh, parse("P S0")), mesh, parse("S0 S0"))
        return comm.get_total_counts()

    assert ad.testing.simulate(main, 2) == [0, 0]


def test_the_second_axis_can_cut_first():
    def main():
        x = ad.shard_tensor(np.arange(8), ad.init_mesh(a=2, b=2), parse("S0.1 S0.0"))
        assert x.tolist() == list(range(8))
        return x.to_local().tolist()

    assert ad.testing.simulate(main, 4) == [[0, 1], [4, 5], [2, 3], [6, 7]]


@pytest.mark.parametrize("kind", ReduceType)
def test_shard_tensor_has_the_given_value_under_every_partial(kind):
    logical = kind in (ReduceType.kRedAny, ReduceType.kRedAll)
    value = [True, False] if logical else [-8.0, 4.0]

    def main():
        mesh = ad.init_mesh(a=3, b=2)
        with ad.debug.CommDebugMode() as comm:
            x = ad.shard_tensor(value, mesh, [Partial(kind), Partial(kind)])
        assert comm.get_total_counts() == 0
        return x.tolist()

    assert ad.testing.simulate(main, 6) == [value] * 6


def test_fortran_ordered_and_strided_data_is_unchanged():
    value = np.asfortranarray(np.arange(60 * 90.0).reshape(60, 90))

    def main():
        mesh = ad.init_mesh(x=3)
        for data in (value, value[::2, ::-1], value.astype(">f8")):
            x = ad.shard_tensor(data, mesh, [Shard(0)])
            np.testing.assert_array_equal(ad.reshard(x.T, mesh, [Shard(0)]), data.T)

    ad.testing.simulate(main, 3)


def test_replicas_of_a_sum_are_bitwise_equal():
    def main():
        parts = np.random.default_rng(ad.get_rank()).normal(size=20000).astype("float32")
        mesh = ad.init_mesh(x=5)
        return [ad.from_local(parts[:n], mesh, [Partial()]).numpy().tobytes() for n in (9, 20000)]

    first, *others = ad.testing.simulate(main, 5)
    assert all(other == first for other in others)


def test_a_slice_does_not_keep_the_whole_buffer():
    def main():
        mesh = ad.init_mesh(x=2)
        part = ad.reshard(ad.ones((8, 8), mesh=mesh), mesh, [Shard(0)])._data
        assert part.base is None

    ad.testing.simulate(main, 2)
