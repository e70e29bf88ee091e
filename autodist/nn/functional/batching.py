"""Layouts that keep a batch cut while a layer steps through time."""

from collections.abc import Sequence

from autodist.core.tensor import Tensor
from autodist.layout.layout import Layout
from autodist.ops.distributed.placing import laid_as


def cut_by_batch(x: Tensor, batch: int, time: int) -> Tensor:
    """`x` reduced, and with the cuts of its dim `time` moved to dim `batch`."""
    dims = list(x._spec.layout.dims)
    dims[batch], dims[time] = dims[batch] + dims[time], ()
    return laid_as(x, x._spec.but(layout=Layout(tuple(dims))))


def cut_like(x: Tensor, dim: int, like: Tensor, like_dims: Sequence[int]) -> Tensor:
    """`x` on the mesh of `like`, with only `dim` cut, by the axes that cut `like_dims`."""
    mesh, cuts = like._spec.mesh, like._spec.layout.dims
    if mesh is None:
        return x
    axes = tuple(axis for each in like_dims for axis in cuts[each])
    layout = Layout(tuple(axes if each == dim else () for each in range(x.ndim)))
    return laid_as(x, x._spec.but(mesh=mesh, device=like.device, layout=layout))
