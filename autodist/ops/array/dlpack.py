"""Arrays of other libraries come and go through DLPack.

Device memory is shared unless a copy is asked for, and host memory is copied unless `copy=False`.
Nothing here ever writes to shared memory, and the other library must not while the tensor lives.
"""

from typing import Any

import numpy as np

from autodist.backend import backend_for, resolve_device
from autodist.backend.base import Array
from autodist.core.host_data import content_fingerprint
from autodist.core.tensor import Tensor, about_to_read
from autodist.layout.dtypes import as_dtype
from autodist.layout.spec import Spec
from autodist.ops.array.resident import CPU, CUDA, CUDA_MANAGED, resident_fingerprint
from autodist.ops.array.views import detach
from autodist.ops.distributed.placing import move_to


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A plain tensor with the values of any array that speaks DLPack, by default on its device.

    A CuPy or PyTorch array on this rank's GPU is not copied unless `copy=True`, and a host array
    is copied unless `copy=False`. Do not write to an array while a tensor shares its memory.

    >>> import numpy as np, autodist as ad
    >>> np.from_dlpack(ad.from_dlpack(np.arange(3)) * 2)
    array([0, 2, 4])
    """
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: {type(x).__name__} does not speak DLPack; use to_tensor.")
    kind, index = x.__dlpack_device__()
    home = "cuda" if kind in (CUDA, CUDA_MANAGED) else "cpu"
    device, backend = resolve_device(device or home), backend_for(home)
    elsewhere = home == "cuda" and index != backend.index
    if copy is False and (device != home or elsewhere):
        raise ValueError(
            f"from_dlpack: the array is on {home}:{index}, so bringing it to this rank's {device} "
            "device takes a copy; drop copy=False."
        )
    array = backend.xp.from_dlpack(x)
    shares = not elsewhere and (home == "cuda" if copy is None else not copy)
    # A view has a base, which tells the optimizers not to update it in place.
    array = array.view() if shares else array.copy(order="C")
    fingerprint = (content_fingerprint if home == "cpu" else resident_fingerprint)(array)
    spec = Spec(array.shape, as_dtype(array.dtype), home)
    tensor = Tensor(array, spec, fingerprint)
    return tensor if device == home else move_to(tensor, spec.but(device=device))


def _device(x: Tensor) -> tuple[int, int]:
    """DLPack's name for the device that the tensor is on."""
    if x.device == "meta":
        raise BufferError('a tensor on the "meta" device has no values; use "cpu" or "cuda".')
    return (CUDA, backend_for("cuda").index) if x.device == "cuda" else (CPU, 0)


def _export(
    x: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """The global value as a DLPack capsule. Collective over the mesh, as `numpy()` is."""
    own = _device(x)
    wanted = own if dl_device is None else tuple(dl_device)
    if wanted not in (own, (CPU, 0)) or (wanted != own and copy is False):
        raise BufferError(
            f"a tensor on DLPack device {own} can go to {wanted} only if that is the CPU and a "
            "copy is allowed; export it where it is."
        )
    about_to_read(x)
    backend = backend_for(x.device)
    array: Array = move_to(detach(x), Spec(x.shape, x.dtype, x.device))._data
    if wanted[0] == CPU:
        array = backend.to_host(array)
        array = array if copy is False else np.array(array, order="C")
        return array.__dlpack__(max_version=max_version)
    backend.raise_fault()
    # PyTorch cannot take the negative strides of a reversed slice.
    if copy or (copy is None and min(array.strides, default=0) < 0):
        array = array.copy(order="C")
    return array.__dlpack__(stream=stream, max_version=max_version)


TENSOR_METHODS: dict[str, Any] = {"__dlpack__": _export, "__dlpack_device__": _device}
"""Attached to `Tensor` by `autodist.methods`."""
