"""What scripts ask of `torch.cuda`. Each rank has one GPU."""

import sys

from autodist.backend import backend_for, current_accelerator
from autodist.core import rng
from autodist.torch.amp import cuda as amp

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "synchronize",
]

sys.modules[f"{__name__}.amp"] = amp  # so that it can be imported from


def is_available() -> bool:
    """Whether this rank can use a GPU."""
    return current_accelerator() == "cuda"


def device_count() -> int:
    """How many GPUs this rank uses: 1 or 0."""
    return int(is_available())


def current_device() -> int:
    """0, which as a `device` means this rank's GPU."""
    return 0


def set_device(device: str | int) -> None:
    """Does nothing: each rank has been given its GPU."""


def manual_seed(seed: int) -> None:
    """Restarts the one random stream that all devices share. Without a GPU it does nothing."""
    if is_available():
        rng.seed(seed)


manual_seed_all = manual_seed


def synchronize(device: str | int | None = None) -> None:
    """Waits for this rank's GPU."""
    backend_for("cuda").synchronize()


def empty_cache() -> None:
    """Hands the GPU memory that no tensor uses back to the driver, if there is a GPU."""
    if is_available():
        backend_for("cuda").xp.get_default_memory_pool().free_all_blocks()
