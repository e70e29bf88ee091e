"""Functions whose result's shape depends on data. They read that data back to the host, so they
are collective, raise on ranks outside the mesh, and cannot be captured."""

from typing import NamedTuple

import numpy as np

from autodist.core.tensor import Tensor, as_tensor, from_host
from autodist.layout import dtypes
from autodist.layout.placement import Replicate
from autodist.ops.array.creation import ones_like
from autodist.ops.array.elementwise import astype
from autodist.ops.array.lookup import scatter_into
from autodist.ops.distributed.placing import laid_as, shard_tensor
from autodist.ops.hints import TensorLike
from autodist.ops.rules import WHOLE, checked_int


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def beside(x: Tensor, array: np.ndarray) -> Tensor:
    """Host data, replicated on the mesh or device of `x`."""
    if (mesh := x.process_mesh) is None:
        return from_host(array, None, x.device)
    return shard_tensor(array, mesh, [Replicate()] * mesh.ndim)


def cut_like(x: Tensor, ids: Tensor) -> Tensor:
    """Indices of the shape of `x`, cut as that is."""
    return laid_as(ids, x._spec.reduced.but(dtype=dtypes.int64))


def true_positions(mask: Tensor) -> tuple[Tensor, ...]:
    return tuple(beside(mask, ids.astype(dtypes.int64)) for ids in np.nonzero(mask.numpy()))


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """For each dim, the indices of the elements that are not zero, in row-major order."""
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError("nonzero: a 0-d tensor has no indices; reshape it to (1,).")
    return true_positions(astype(x, bool, copy=False))


def _unique(x: Tensor, **wanted: bool) -> list[Tensor]:
    host = x.numpy().astype(dtypes.accumulator(x.dtype), copy=False)
    found = np.unique(host, equal_nan=False, **wanted)  # type: ignore[call-overload]
    values, *integers = found if wanted else [found]
    arrays = [values.astype(x.dtype), *(each.astype(dtypes.int64) for each in integers)]
    return [beside(x, array) for array in arrays]


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements of `x`, sorted. Each NaN is distinct. There is no gradient."""
    return _unique(as_tensor(x))[0]


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return UniqueCounts(*_unique(as_tensor(x), return_counts=True))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """`unique_values`, and each element's index among them, laid out as `x`."""
    values, inverse = _unique(x := as_tensor(x), return_inverse=True)
    return UniqueInverse(values, cut_like(x, inverse))


def unique_all(x: TensorLike, /) -> UniqueAll:
    """`unique_values`, where each first occurs in `x` flattened, the inverse and the counts."""
    x = as_tensor(x)
    values, first, inverse, counts = _unique(
        x, return_index=True, return_inverse=True, return_counts=True
    )
    return UniqueAll(values, first, cut_like(x, inverse), counts)


def bincount(x: TensorLike, /, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in the vector `x`, or the sum of its `weights`.

    Only the range of `x` is read back: each rank counts its own part.

    >>> import autodist as ad
    >>> ad.bincount([2, 0, 2], minlength=4).tolist()
    [1, 0, 2, 0]
    """
    x, length = as_tensor(x), checked_int("bincount", "minlength", minlength, 0)
    WHOLE.require("bincount", x.dtype)
    weights = ones_like(x, dtypes.int64) if weights is None else as_tensor(weights)
    if x.ndim != 1 or weights.shape != x.shape:
        raise ValueError(
            f"bincount: got shapes {x.shape} and {weights.shape}; expected (n,) for both."
        )
    if x.size:
        if (least := x.min().item()) < 0:
            raise ValueError(f"bincount: x holds {least}; bins start at 0.")
        length = max(length, x.max().item() + 1)
    dtype = weights.dtype if dtypes.is_inexact(weights.dtype) else dtypes.int64
    return scatter_into(length, astype(weights, dtype, copy=False), x)
