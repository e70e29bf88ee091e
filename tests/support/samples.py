"""Turns the samples in op declarations into calls."""

import zlib
from functools import cache

import numpy as np

import autodist as ad
from autodist.core.dispatch import OPS
from autodist.core.op import Draw

SAMPLED = sorted(name for name, op in OPS.items() if op.samples)
UNSAMPLED = OPS.keys() - SAMPLED


def generator(*labels):
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def draw(rng, operand):
    if not isinstance(operand, Draw):
        return operand
    if np.dtype(operand.dtype).kind in "biu":
        return np.asarray(rng.integers(operand.low, operand.high, operand.shape), operand.dtype)
    real, imaginary = (rng.uniform(operand.low, operand.high, operand.shape) for _ in range(2))
    is_complex = np.dtype(operand.dtype).kind == "c"
    return np.asarray(real + 1j * imaginary if is_complex else real, operand.dtype)


def calls(name):
    """For each sample: a function from tensors to a tuple of outputs, and arrays to call it on."""
    op = OPS[name]
    for number, sample in enumerate(op.samples):
        rng = generator(name, number)
        values = [draw(rng, operand) for operand in sample.operands]

        def call(*tensors, values=values, sample=sample):
            given = iter(tensors)
            operands = [next(given) if isinstance(v, np.ndarray) else v for v in values]
            with ad.fork_rng():
                result = (sample.through or op)(*operands, **sample.attrs)
            return tuple(result) if isinstance(result, tuple | list) else (result,)

        yield call, [value for value in values if isinstance(value, np.ndarray)]


def leaves(arrays, dtype=None):
    """Plain tensors. The floats need gradients, and are cast to `dtype` if that is given."""
    return [
        ad.to_tensor(a, dtype, stop_gradient=False) if a.dtype.kind == "f" else ad.to_tensor(a)
        for a in arrays
    ]


def weights(label, position, y):
    """The random gradient that reaches an output."""
    return _normal(label, position, tuple(y.shape)).copy()


@cache
def _normal(label, position, shape):
    return generator(label, position).normal(size=shape)


def gradients(outputs, inputs, label, create_graph=False):
    """For each input that can have one, the gradient that `weights` give; None if it has none."""
    live = {position: y for position, y in enumerate(outputs) if y.requires_grad}
    if not live:
        return []
    upstream = [weights(label, position, y).astype(y.dtype) for position, y in live.items()]
    wanted = [x for x in inputs if x.requires_grad]
    return ad.grad([*live.values()], wanted, upstream, create_graph=create_graph, allow_unused=True)
