"""Each mistake gets an error that names the cause and the fix."""

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard
from autodist.nn import functional as F

X = np.ones((4, 6), "float32")


def placed(*placements):
    return ad.shard_tensor(X, ad.init_mesh(x=2), list(placements))


MISTAKES = {
    r"Shard\(3\) does not fit a tensor of shape \(4, 6\); dims run from -2 to 1": lambda: placed(
        Shard(3)
    ),
    "got 2 placements.*give one for each axis": lambda: placed(Shard(0), Replicate()),
    "is not a placement; use Shard": lambda: placed(Replicate),
    "give a list with one placement": lambda: ad.shard_tensor(X, ad.init_mesh(x=2), Shard(0)),
    "combines bools": lambda: placed(Partial(ReduceType.kRedAny)),
    "is not a ReduceType": lambda: Partial("sum"),
    "make one with init_mesh": lambda: ad.shard_tensor(X, [0, 1], [Shard(0)]),
    "rank 3 is outside the world, whose size is 2.*mpiexec -n 4": lambda: ad.ProcessMesh(range(4)),
    "needs 4 ranks, but the world has 2": lambda: ad.init_mesh(a=2, b=2),
    "needs a multiple of 3": lambda: ad.init_mesh(a=-1, b=3),
    "rank 1 is repeated": lambda: ad.ProcessMesh([1, 0, 1]),
    "nested lists of equal length": lambda: ad.ProcessMesh([[0], [1, 2]]),
    "one name of its own": lambda: ad.ProcessMesh([[0, 1]], ["a", "a"]),
    r"no axis 'tp'; use one of \['x'\]": lambda: ad.init_mesh(x=2)["tp"],
    "device is 'gpu'": lambda: ad.init_mesh(x=2, device="gpu"),
    "different meshes.*reshard": lambda: placed(Shard(0)) + ad.ones(6, mesh=ad.ProcessMesh([1, 0])),
    "do not broadcast": lambda: placed(Shard(0)) + np.ones(5),
    "has length 6, but.*has length 4": lambda: placed(Shard(0)) @ X,
    "id 4 is out of range for a vocabulary of 4": lambda: F.embedding([0, 4], placed(Shard(0))),
    "id -1 is out of range": lambda: F.embedding([-1], placed(Replicate())),
    "id 6 is out of range": lambda: F.cross_entropy(placed(Shard(1)), [0, 1, 2, 6]),
    "ids must be integers": lambda: F.embedding([0.5], X),
    "pass axis=-1": lambda: F.cross_entropy(np.ones((2, 3, 5)), np.zeros((2, 3), int)),
    "not a supported dtype": lambda: ad.ones(2, "float128x"),
    "expected a tensor, an array or numbers": lambda: ad.to_tensor("text"),
    "clone": lambda: placed(Shard(0)).to_local().__setitem__(0, 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained_on_every_rank(message):
    def main():
        with pytest.raises((IndexError, RuntimeError, TypeError, ValueError), match=message):
            MISTAKES[message]().numpy()

    ad.testing.simulate(main, 2)
