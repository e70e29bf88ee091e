"""Takes in another library's array that is on this rank's GPU already, past the host."""

from typing import Any

import numpy as np

from autodist.backend import backend_for
from autodist.backend.base import Array
from autodist.core.context import current
from autodist.core.host_data import content_fingerprint
from autodist.layout.dtypes import as_dtype

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLDeviceType


def resident(data: Any, dtype: Any, device: str) -> Array | None:
    """`data` as an array of `device`, perhaps not a copy; None if it must go through the host."""
    if device != "cuda" or not hasattr(data, "__dlpack_device__"):
        return None
    gpu, (kind, index) = backend_for(device), data.__dlpack_device__()
    if kind not in (CUDA, CUDA_MANAGED) or index != gpu.index:
        return None
    try:
        array = gpu.xp.from_dlpack(data.detach() if hasattr(data, "detach") else data)
    except (BufferError, RuntimeError, TypeError):  # a dtype or a lazy view that DLPack lacks
        return None
    dtype = as_dtype(array.dtype if dtype is None else dtype)
    return array if dtype == array.dtype else gpu.cast(array, dtype)


def resident_fingerprint(array: Array) -> int:
    """What `content_fingerprint` gives for the same values. Where that reads them, this waits."""
    context = current()
    if not (context.checks_values or context.modes.marks_content):
        return content_fingerprint(np.empty(0))
    return hash((backend_for("cuda").checksum(array), *array.shape))
