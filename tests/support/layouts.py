"""Meshes, random placements, and tensors whose Partial parts really differ."""

import numpy as np

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard
from autodist.backend import backend_for

# Odd sizes, permuted ranks, an axis of size 1, and a mesh that leaves rank 1 outside.
MESHES = {"3": [2, 0, 1], "2x2": [[3, 0], [4, 2]], "2x1x3": [[[5, 1, 3]], [[0, 2, 4]]]}


def world_size(ranks):
    return int(np.max(ranks)) + 1


def parse(text):
    """Placements from text such as "S0.1 S0.0 P R"."""

    def one(word):
        if word[0] != "S":
            return Replicate() if word == "R" else Partial()
        dim, _, order = word[1:].partition(".")
        return Shard(int(dim), shard_order=int(order or 0))

    return [one(word) for word in text.split()]


def reduce_types(dtype):
    """The reduce types whose parts `place` can draw for a dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return [ReduceType.kRedAny, ReduceType.kRedAll]
    kinds = [ReduceType.kRedSum] * 3 + [ReduceType.kRedMax, ReduceType.kRedMin]
    return kinds + [ReduceType.kRedAvg, ReduceType.kRedProd] * (dtype.kind == "f")


def random_placements(rng, mesh_ndim, ndim, kinds=(ReduceType.kRedSum,)):
    def one():
        draw = rng.random()
        if draw < 0.55 and ndim:
            return Shard(int(rng.integers(ndim)), shard_order=int(rng.integers(3)))
        if draw < 0.8 and len(kinds):
            return Partial(kinds[rng.integers(len(kinds))])
        return Replicate()

    return [one() for _ in range(mesh_ndim)]


def split(rng, value, kind, count):
    """`count` different parts that reduce to `value`. Sums get parts of mixed sign."""
    shape = (count, *value.shape)
    noise = rng.integers(-3, 4, shape).astype(value.dtype)
    owner = np.arange(count).reshape(-1, *[1] * value.ndim) == rng.integers(count, size=value.shape)
    if kind in (ReduceType.kRedSum, ReduceType.kRedAvg):
        noise = noise - np.roll(noise, 1, axis=0)
        return noise + (value if kind is ReduceType.kRedAvg else value * owner)
    if kind is ReduceType.kRedProd:
        factors = rng.choice([-2, 0.5, 1], shape).astype(value.dtype)
        return factors / np.roll(factors, 1, axis=0) * np.where(owner, value, 1)
    if kind is ReduceType.kRedMax:
        return np.where(owner, value, value - abs(noise) - 1)
    if kind is ReduceType.kRedMin:
        return np.where(owner, value, value + abs(noise) + 1)
    return np.where(owner, value, (value & noise) if kind is ReduceType.kRedAny else value | noise)


def coordinate(mesh):
    """This rank's position on the mesh, or None."""
    if ad.get_rank() not in mesh.process_ids:
        return None
    return np.unravel_index(mesh.process_ids.index(ad.get_rank()), mesh.shape)


def expected_slices(shape, mesh, placements):
    """This rank's box, worked out one mesh axis at a time and apart from the code under test."""
    place, slices = coordinate(mesh), []
    for dim, length in enumerate(shape):
        cuts = [(p.shard_order, a) for a, p in enumerate(placements) if p.is_shard(dim)]
        parts, index = 1, 0
        for _, axis in sorted(cuts):
            parts, index = parts * mesh.shape[axis], index * mesh.shape[axis] + place[axis]
        start, stop = (int(np.ceil(i * length / parts)) for i in (index, index + 1))
        slices.append(slice(start, stop))
    return tuple(slices)


def assert_holds(x, value, tolerance, context):
    """Each rank checks its own part against `value`, so that only a Partial need be sent."""
    if x.placements and any(p.is_partial() for p in x.placements):
        mine = x.numpy()
    else:
        box = expected_slices(x.shape, x.process_mesh, x.placements) if x.placements else ()
        mine, value = backend_for(x.device).to_host(x._data), value[box]
    mine, value = np.asarray(mine, complex), np.asarray(value, complex)
    # NumPy's assertion takes longer than most of the ops that it judges.
    if (
        mine.shape != value.shape
        or not np.isfinite(value).all()
        or not _near(mine, value, tolerance)
    ):
        np.testing.assert_allclose(mine, value, tolerance, tolerance, err_msg=context, strict=True)


def _near(actual, expected, tolerance):
    return (abs(actual - expected) <= tolerance * (1 + abs(expected))).all()


def place(rng, value, mesh, placements, *, stop_gradient=True):
    """A leaf with this global value. Every rank must pass an `rng` in the same state."""
    part, where = np.asarray(value), coordinate(mesh)
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            parts = split(rng, part, placement.reduce_type, mesh.shape[axis])
            part = np.asarray(parts[where[axis] if where else 0], part.dtype)
    if where is not None:
        part = part[(*expected_slices(part.shape, mesh, placements), ...)]
    x = ad.from_local(part, mesh, placements, shape=np.shape(value))
    x.stop_gradient = stop_gradient
    return x
