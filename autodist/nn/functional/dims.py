"""Reads a dim that may be given as `dim` or as `axis`."""

from typing import TypeVar

D = TypeVar("D")
T = TypeVar("T")


def dim_or_axis(name: str, dim: D | None, axis: D | None, default: T) -> D | T:
    """Whichever of the two spellings was given."""
    if dim is not None and axis is not None:
        raise TypeError(
            f"{name}: got both dim={dim} and axis={axis}; they mean the same, give one."
        )
    given = axis if dim is None else dim
    return default if given is None else given
