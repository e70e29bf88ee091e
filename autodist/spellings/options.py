"""Reads the keywords that say where a new tensor lies."""

from collections.abc import Sequence
from typing import Any, TypedDict

from autodist.core.world import ProcessMesh
from autodist.layout.placement import Placement
from autodist.ops.hints import Where
from autodist.spellings.arguments import not_built


class Options(TypedDict, total=False):
    """The keywords that every factory takes."""

    device: str | int | None
    requires_grad: bool
    mesh: ProcessMesh | None
    placements: Sequence[Placement] | None
    layout: str | None
    memory_format: str | None
    pin_memory: bool


def device_name(device: Any) -> str | None:
    """The device's type. An index is dropped, since each rank has one GPU."""
    if device is None:
        return None
    return "cuda" if isinstance(device, int) else str(device).partition(":")[0]


def where_of(name: str, options: Options) -> Where:
    """A factory's keywords as the creation ops take them."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
    if options.get("layout") not in (None, "strided"):
        raise not_built(name, f"layout={options['layout']!r}", "tensors are always dense")
    where = Where(stop_gradient=not options.get("requires_grad", False))
    if options.get("device") is not None:
        where["device"] = device_name(options["device"])
    if options.get("mesh") is not None:
        where["mesh"] = options["mesh"]
    if options.get("placements") is not None:
        where["placements"] = options["placements"]
    return where
