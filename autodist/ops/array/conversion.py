"""Turns data into tensors, and tensors into other dtypes or onto other devices."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from autodist.backend import resolve_device
from autodist.core.tensor import Tensor
from autodist.core.world import ProcessMesh
from autodist.ops.array import elementwise
from autodist.ops.array.creation import to_tensor
from autodist.ops.array.shape import stack
from autodist.ops.distributed.placing import move_to
from autodist.ops.hints import DTypeLike, TensorLike


def to_device(x: Tensor, device: str, /, *, stream: None = None) -> Tensor:
    """This tensor on `device`, with the same ranks and placements. Differentiable."""
    if stream is not None:
        raise ValueError(f"to_device: stream is {stream!r}; only the default, None, is supported.")
    device, mesh = resolve_device(device), x.process_mesh
    if mesh is not None:
        ranks = np.reshape(mesh.process_ids, mesh.shape).tolist()
        mesh = ProcessMesh(ranks, mesh.dim_names, device=device)
    return move_to(x, x._spec.but(device=device, mesh=mesh))


def astype(
    x: TensorLike, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None
) -> Tensor:
    """`x` in another dtype. With `copy=False`, `x` itself if nothing needs to change."""
    x = elementwise.astype(x, dtype, copy=copy)
    return x if device in (None, x.device) else to_device(x, device)


def _holds_tensors(data: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(data, list | tuple) and any(
        isinstance(each, Tensor) or _holds_tensors(each) for each in data
    )


def asarray(
    obj: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Tensor:
    """`obj` as a tensor. Unlike `to_tensor`, it leaves a tensor on its mesh and on the tape."""
    if isinstance(obj, Tensor):
        x = astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
    elif _holds_tensors(obj):
        x = stack([asarray(each, dtype, device=device) for each in obj])
    else:
        x = to_tensor(obj, dtype, device=device)
    if copy is False and x is not obj:
        raise ValueError("asarray: this conversion needs a copy; drop copy=False.")
    return x
