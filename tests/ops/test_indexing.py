"""Reading and writing through any index does what NumPy does, on any layout."""

import numpy as np
import pytest

import autodist as ad
from tests.support import layouts, peers, samples


def random_index(rng, shape):
    """An index of every kind of entry, whose arrays broadcast. Repeated positions are common."""
    entries, dim, count = [], 0, int(rng.integers(4))
    while dim < len(shape) and rng.random() < 0.9:
        length, kind, width = shape[dim], rng.integers(10), 1
        if kind == 0:
            entries.append(None)
            width = 0
        elif kind == 1 and not any(entry is ... for entry in entries):
            entries.append(...)
            width = int(rng.integers(len(shape) - dim + 1))
            return (*entries, *[slice(None, None, -1)] * (len(shape) - dim - width))
        elif kind == 2:
            entries.append(int(rng.integers(-length, length)))
        elif kind in (3, 4):
            entries.append(rng.integers(-length, length, [(count,), (2, 1), ()][rng.integers(3)]))
        elif kind == 5:
            width = int(rng.integers(min(3, len(shape) - dim + 1)))
            size = np.prod(shape[dim : dim + width], dtype=int)
            entries.append(
                (rng.permutation(size) < (count if count <= size else 1)).reshape(
                    shape[dim : dim + width]
                )
            )
        elif kind == 6:
            entries.append(rng.integers(length, size=count).tolist())
        else:
            ends = [None if rng.random() < 0.4 else int(rng.integers(-6, 7)) for _ in range(2)]
            entries.append(slice(*ends, int(rng.choice([1, 1, 2, -1, -3]))))
        dim += width
    return tuple(entries)


def check_random_indices(mesh_ranks, rounds):
    mesh, rng = mesh_ranks and ad.ProcessMesh(mesh_ranks), samples.generator("index", mesh_ranks)
    inside = not mesh or layouts.coordinate(mesh) is not None

    def tensors(*arrays):
        return peers.scattered(rng, arrays, mesh) if mesh else samples.leaves(arrays)

    def check(actual, expected):
        assert actual.shape == expected.shape, index
        if inside:
            np.testing.assert_allclose(actual.numpy(), expected, atol=1e-12, err_msg=str(index))

    for _ in range(rounds):
        array = rng.normal(size=(5, 2, 4, 3)[: rng.integers(1, 5)])
        index = random_index(rng, array.shape)
        # A mask's values give the result's shape, so a rank outside the mesh needs it on the host.
        everyone = not mesh or len(mesh.process_ids) == ad.get_world_size()
        key = tuple(
            tensors(e)[0]
            if isinstance(e, np.ndarray) and (everyone or e.dtype != bool) and rng.random() < 0.6
            else e
            for e in index
        )
        positions = np.arange(array.size).reshape(array.shape)[index]
        (x,), upstream = tensors(array), rng.normal(size=positions.shape)
        check(x[key], array[index])
        slope = np.bincount(positions.ravel(), upstream.ravel(), array.size).reshape(array.shape)
        check(ad.grad(x[key], x, upstream)[0], slope)

        shape = [n if rng.random() < 0.8 else 1 for n in positions.shape[rng.integers(3) :]]
        new = rng.normal(size=shape)
        (value,), y, expected = tensors(new), x.clone(), array.copy()
        y[key] = value
        expected[index] = new
        check(y, expected)
        assert y.placements == x.placements
        sources, upstream = np.full(array.shape, new.size), rng.normal(size=array.shape)
        sources[index] = np.arange(new.size).reshape(new.shape)
        of_x, of_value = ad.grad(y, [x, value], upstream, allow_unused=True)
        check(of_x, upstream * (sources == new.size))
        slope = np.bincount(sources.ravel(), upstream.ravel(), new.size + 1)[:-1].reshape(shape)
        check(ad.zeros_like(value) if of_value is None else of_value, slope)

        y[key] = expected[index] = 7
        check(y, expected)


@pytest.mark.parametrize(
    ("mesh", "rounds"),
    [(None, 400), ([2, 0, 1], 60), ([[3, 0], [1, 2]], 50), ([[3, 0], [4, 2]], 30)],
)
def test_random_indices_read_write_and_differentiate_as_in_numpy(mesh, rounds):
    ad.testing.simulate(lambda: check_random_indices(mesh, rounds), layouts.world_size(mesh or [0]))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[0, :, [1, 2]],
        np.s_[:, [0], ..., [1]],
        np.s_[:, [0], None, [1]],
        True,
        False,
        np.s_[[]],
        range(2),
        np.int8(1),
    ],
)
def test_numpys_corner_cases_hold(index):
    array = np.arange(24).reshape(2, 3, 4)
    np.testing.assert_array_equal(ad.to_tensor(array)[index].numpy(), array[index], strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float64", "complex64"])
def test_lookup_along_a_cut_dim_returns_the_very_same_bits(dtype):
    array = np.array([-0.0, 1, 0, 3, np.inf if "float" in dtype else 2]).astype(dtype)

    def main():
        x = ad.shard_tensor(array, ad.init_mesh(x=3), [ad.Shard(0)])
        assert x[[4, 0, 2]].numpy().tobytes() == array[[4, 0, 2]].tobytes()

    ad.testing.simulate(main, 3)


def test_augmented_assignment_writes_through_and_values_keep_their_precision():
    x = ad.zeros((2, 3), "float64")
    x[0] += 1
    x[[1, 1], [0, 0]] += 5
    x[x == 0] = [0.1, 0.2]
    x[:1, 0] = [[[0.3]]]
    assert x.tolist() == [[0.3, 1, 1], [5, 0.1, 0.2]]
    x[0][1] = 3
    assert x[0].tolist() == [0.3, 3, 1]


def test_a_bad_index_on_the_host_raises_on_every_rank():
    def main():
        x = ad.zeros((2, 3), mesh=ad.init_mesh(x=3), placements=[ad.Shard(0)])
        bad = [
            2,
            -3,
            [0, 2],
            (0, 0, 0),
            (..., ...),
            1.0,
            "a",
            [True],
            ([0, 1], [0, 1, 2]),
            ad.ones(1),
        ]
        for index in bad:
            with pytest.raises(IndexError):
                x[index]
            with pytest.raises(IndexError):
                x[index] = 1
        with pytest.raises(ValueError, match=r"\(2,\) to a selection of shape \(3,\)"):
            x[0] = [1, 2]
        assert x.sum().item() == 0

    ad.testing.simulate(main, 3)


def test_an_index_tensor_out_of_range_is_refused_and_never_wraps():
    def main():
        mesh = ad.init_mesh(x=2)
        return ad.zeros(4, mesh=mesh, placements=[ad.Shard(0)])[ad.to_tensor([1, 4])]

    with pytest.raises(IndexError, match="index 4 is out of range for a dim of length 4"):
        ad.testing.simulate(main, 2)


@pytest.mark.parametrize(
    "function", [ad.nonzero, ad.unique_values, ad.bincount, lambda x: x[x > 0]]
)
def test_a_shape_that_depends_on_data_raises_outside_the_mesh(function):
    def main():
        function(ad.arange(3, mesh=ad.ProcessMesh([0]), placements=[ad.Shard(0)]))

    with pytest.raises(RuntimeError, match="rank 1 is outside"):
        ad.testing.simulate(main, 2)
