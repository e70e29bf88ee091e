"""Writing whole tensors as one plain safetensors file."""

import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from autodist.backend import backend_for
from autodist.checkpoint.files import sync_folder, write_file
from autodist.checkpoint.lockstep import drained, on_all
from autodist.checkpoint.offers import Offer, Value, compared, offer_of, on_host
from autodist.checkpoint.tree import Stateful, has_state
from autodist.core.context import current
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.core.world import ProcessMesh
from autodist.layout.dtypes import DType, as_dtype, complex128, is_float
from autodist.ops.distributed.placing import laid_as
from autodist.ops.hints import DTypeLike

_EXPORT = "checkpoint.export"


@no_grad()
def export(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Value] | Stateful,
    *,
    dtype: DTypeLike | None = None,
) -> None:
    """Writes whole tensors by name as one plain safetensors file, which any framework reads.

    `tensors` is a flat dict of tensors or arrays, or a module. Every rank must call it. Rank 0
    gathers and writes one tensor at a time, and the file appears only once it is complete. With
    `dtype`, floating-point values are cast as they are written.
    """
    target, leads = Path(path), current().rank == 0
    draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.autodist-tmp")
    unique: dict[str, Value] = {}
    names: dict[str, str] = {}

    def written_as(x: Value) -> DType:
        own = as_dtype(x.dtype)
        return as_dtype(dtype) if dtype is not None and is_float(own) else own

    def prepare() -> Offer:
        if dtype is not None and not is_float(as_dtype(dtype)):
            raise TypeError(f"dtype is {as_dtype(dtype)}; give a floating-point one.")
        flat = cast(Stateful, tensors).state_dict() if has_state(tensors) else tensors
        if not isinstance(flat, Mapping):
            raise TypeError(f"tensors is a {type(flat).__name__}; give a dict, or a module.")
        flat = dict(flat)  # a mapping may make a new array at each look-up, as np.load's does
        for name, x in flat.items():
            if not (isinstance(name, str) and isinstance(x, Value)) or name == "__metadata__":
                raise TypeError(
                    f"{name!r} names a {type(x).__name__}; give tensors under names of their own, "
                    "or use checkpoint.save for nested state."
                )
            if x.dtype == complex128:
                raise TypeError(f"{name} is complex128, which safetensors lacks; cast it.")
        offer = offer_of(flat, unique)
        first = {id(x): name for name, x in unique.items()}
        order = sorted(flat, key=lambda name: (-written_as(flat[name]).itemsize, name))
        names.update({name: first[id(flat[name])] for name in order})
        if leads and target.is_dir():
            raise ValueError(f"{target} is a folder; name a file, such as model.safetensors.")
        return offer

    offers = on_all(_EXPORT, "comparing the tensors", prepare)
    compared(_EXPORT, offers)
    for name, held in offers[0].tensors.items():
        if held.mesh is None and held.box is None:
            raise ValueError(f"{_EXPORT}: rank 0 has no values for {name}; place it on a mesh.")

    def wholes() -> Iterator[np.ndarray]:
        for name in names.values():
            x, mesh = unique[name], offers[0].tensors[name].mesh
            # Where each rank has a sub-mesh of its own, rank 0's speaks for all.
            if mesh is not None and mesh == offers[current().rank].tensors[name].mesh:
                assert isinstance(x, Tensor)
                x = laid_as(x, x._spec.but(mesh=ProcessMesh([0], device=x.device), layout=None))
            if leads:
                yield (
                    backend_for("cpu").cast(on_host(x), written_as(x))
                    if dtype is not None
                    else on_host(x)
                )

    def write() -> None:
        contents = {name: (written_as(unique[n]), unique[n].shape) for name, n in names.items()}
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_file(draft, contents, arrays, {"format": "pt"})  # which transformers asks for
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(target.parent)

    arrays = wholes()
    on_all(_EXPORT, "writing", lambda: drained(arrays, write if leads else lambda: None))
