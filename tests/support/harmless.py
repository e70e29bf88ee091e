"""Random programs with random reshards, in which one rank also does harmless things."""

import contextlib
import gc
import io

import numpy as np

import autodist as ad
from tests.support import layouts

MESHES = [[0, 1], [2, 0, 1], [[0, 1], [2, 3]], [[3, 0], [4, 2]], [[[1, 3]], [[0, 2]]]]
SHAPES = [(1,), (2,), (1, 1), (1, 3), (2, 2), (3, 1), (5, 3)]
STEPS = {
    "add": lambda x, y: x + y,
    "scale": lambda x, y: 0.5 * x,
    "negate": lambda x, y: -x,
    "multiply": lambda x, y: x * ad.cos(y),
    "sine": lambda x, y: ad.sin(x),
    "transpose": lambda x, y: x.T.reshape(x.shape),
    "centre": lambda x, y: x - y.mean(axis=0),
    "product": lambda x, y: x @ (y.T @ y) / 4 if x.ndim == 2 else x * (y @ y) / 4,
    "slices": lambda x, y: ad.concat([x[1:], y[:1]]),
    "softmax": lambda x, y: ad.softmax(x, axis=-1),
    "recompute": lambda x, y: ad.recompute(lambda x: ad.tanh(x * y), x),
    "reshard": None,
    "reshard again": None,
    "reshard once more": None,
}


class Bystander:
    """What the one rank does besides."""

    def __init__(self, seed, active):
        self.rng, self.active, self.kept, self.seen = np.random.default_rng(seed), active, [], []

    def near(self, x):
        draw = self.rng.integers(8) if self.active else None
        if draw == 0:
            print(x, x.placements, file=io.StringIO())
        elif draw == 1:
            self.kept.append(x)
        elif draw == 2:
            cycle = [x]
            cycle.append(cycle)
        elif draw == 3:
            gc.collect(0)
        elif draw in (4, 5) and x.requires_grad:
            x.register_hook(self.look)
        return x

    def look(self, g):
        assert not any(each.is_partial() for each in g.placements or ())
        self.seen.append(g.to_local().detach().sum().item())


def run(seed, mesh):
    """The program's value, and its leaves' gradients of the first and second order."""
    rng, ways = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    bystander = Bystander(seed, mesh is not None and ad.get_rank() == seed % ad.get_world_size())
    shape, kinds = SHAPES[rng.integers(len(SHAPES))], layouts.reduce_types("float64")

    def somewhere(ndim):
        return layouts.random_placements(ways, mesh.ndim, ndim, kinds)

    def leaf(array):
        if mesh is None:
            return ad.to_tensor(array, stop_gradient=False)
        return layouts.place(ways, array, mesh, somewhere(array.ndim), stop_gradient=False)

    leaves = [bystander.near(leaf(rng.normal(size=shape))) for _ in range(3)]
    values = list(leaves)
    for _ in range(rng.integers(2, 8)):
        step = STEPS[rng.choice(list(STEPS))]
        x, y = (values[at] for at in rng.integers(len(values), size=2))
        moved = x if step or mesh is None else ad.reshard(x, mesh, somewhere(x.ndim))
        values.append(bystander.near(step(x, y) if step else moved))
    loss = sum(ad.sin(values[at]).sum() for at in (0, -1, -2, rng.integers(len(values))))
    del values, x, y, moved, leaves[2]  # the bystander may still hold that leaf

    slopes = ad.grad(loss, leaves, create_graph=True, allow_unused=True)
    slopes = [bystander.near(g) for g in slopes if g is not None]
    with ad.no_sync() if rng.integers(2) else contextlib.nullcontext():
        loss.backward(retain_graph=True)
    sum((g * g).sum() for g in slopes).backward()
    results = [loss, *slopes, *(x.grad for x in leaves if x.grad is not None)]
    world = ad.init_mesh(world=-1)
    return [ad.reshard(x, world, [ad.Replicate()]).numpy() for x in results]


def check(seeds):
    """Runs the programs of these seeds, on the mesh that the first one picks, with the guard on."""
    ranks = MESHES[seeds[0] // len(seeds) % len(MESHES)]
    (expected,) = ad.testing.simulate(lambda: [run(seed, None) for seed in seeds], 1)

    def main():
        for seed, wanted in zip(seeds, expected):
            try:
                for pair in zip(run(seed, ad.ProcessMesh(ranks)), wanted, strict=True):
                    np.testing.assert_allclose(*pair, 1e-8, 1e-8)
            except BaseException as error:
                error.add_note(f"program {seed}")
                raise

    ad.testing.simulate(main, layouts.world_size(ranks))
