"""`save` and `load`, in PyTorch's file format: a zip of one pickle and each tensor's bytes."""

import io
import math
import os
import pickle
import secrets
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from autodist.core.tensor import Tensor
from autodist.layout.dtypes import DType, as_dtype
from autodist.nn import Module, Parameter
from autodist.ops import to_tensor
from autodist.optim.snapshots import Snapshot
from autodist.spellings.facts import Device, Size
from autodist.spellings.options import device_name

__all__ = ["load", "save"]

_STORAGES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_DTYPES = {*_STORAGES, "uint16", "uint32", "uint64"}
_NO_HOOKS: Mapping[int, Any] = OrderedDict()
_HARMLESS = {
    *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
    *(f"{m}.{name}" for m in ("builtins", "__builtin__") for name in ("set", "complex", "bytes")),
}
"""What a pickle may name under `weights_only`, besides tensors, dtypes, devices and sizes."""


def save(obj: Any, f: str | os.PathLike[str] | IO[bytes], *, pickle_protocol: int = 2) -> None:
    """Writes `obj` as a file that PyTorch reads too, with the whole value of each tensor.

    A tensor that is cut is gathered, so all of its mesh must call it. Every rank that does writes
    the whole file, which appears only once it is complete. `checkpoint.save` does neither.
    """
    if not isinstance(f, str | os.PathLike):
        return _write(obj, f, pickle_protocol)
    draft = Path(f"{os.fspath(f)}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("wb") as file:
            _write(obj, file, pickle_protocol)
        os.replace(draft, f)
    finally:
        draft.unlink(missing_ok=True)


def load(
    f: str | os.PathLike[str] | IO[bytes],
    map_location: str | Mapping[str, str] | Callable[..., Any] | None = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
) -> Any:
    """What `save`, or PyTorch's, has written. Its tensors are plain, and share no memory.

    `map_location` is their device, or a dict from saved devices to new ones; a function means the
    CPU. With `weights_only=False` it loads any object, and the file can then run any code.
    """
    try:
        archive = zipfile.ZipFile(f)
    except zipfile.BadZipFile:
        raise ValueError(
            f"load: {f} is truncated, or not in the format that PyTorch has written since 1.6; "
            "for a safetensors file or a checkpoint's folder, use checkpoint.load."
        ) from None
    with archive:
        return _Reader(archive, map_location, weights_only is not False).load()


class _Named(NamedTuple):
    """One of PyTorch's functions or classes, which a pickle names and nothing here imports."""

    module: str
    name: str

    def __call__(self) -> None:
        """Pickle takes only callables."""


class _Storage(NamedTuple):
    """How a pickle refers to a tensor's bytes."""

    tag: str
    kind: _Named
    key: str
    device: str
    length: int


def _write(obj: Any, file: IO[bytes], protocol: int) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        pickled = io.BytesIO()
        _Writer(pickled, archive, protocol).dump(obj)
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/byteorder", sys.byteorder)
        archive.writestr("archive/version", "3\n")


class _Writer(pickle._Pickler):
    """Pickle's Python class, since the compiled one imports whatever it names."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, protocol: int) -> None:
        super().__init__(file, protocol)
        self._archive, self._in_array = archive, False

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, np.dtype) and obj.name in _DTYPES and not self._in_array:
            obj = _Named("torch", obj.name)
        elif isinstance(obj, Snapshot):
            obj = dict(obj)
        if isinstance(obj, _Named):
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())  # type: ignore[attr-defined]
            return
        outer = self._in_array
        self._in_array = outer or isinstance(obj, np.ndarray | np.generic)
        super().save(obj, save_persistent_id)  # type: ignore[misc]
        self._in_array = outer

    def persistent_id(self, obj: Any) -> Any:
        return tuple(obj) if isinstance(obj, _Storage) else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Parameter):
            arguments = obj.detach(), obj.requires_grad, _NO_HOOKS
            return _Named("torch._utils", "_rebuild_parameter"), arguments
        if isinstance(obj, Tensor):
            return self._stored(obj)
        if isinstance(obj, Device):
            return _Named("torch", "device"), (str(obj),)
        if type(obj) is Size:
            return _Named("torch", "Size"), (tuple(obj),)
        if isinstance(obj, Module) and any(p.process_mesh is not None for p in obj.parameters()):
            raise NotImplementedError(
                f"save: this {type(obj).__name__} lies on a mesh, which the file cannot hold; save "
                "its state_dict(), or use checkpoint.save."
            )
        return NotImplemented

    def _stored(self, x: Tensor) -> Any:
        array, key = x.numpy(), str(len(self._archive.filelist))
        self._archive.writestr(f"archive/data/{key}", array.reshape(-1).view(np.uint8).tobytes())
        strides = tuple(math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim))
        view = 0, array.shape, strides, x.requires_grad, _NO_HOOKS
        device = "cuda:0" if x.device == "cuda" else "cpu"
        if kind := _STORAGES.get(x.dtype.name):
            storage = _Storage("storage", _Named("torch", kind), key, device, array.size)
            return _Named("torch._utils", "_rebuild_tensor_v2"), (storage, *view)
        untyped = _Named("torch.storage", "UntypedStorage")
        storage = _Storage("storage", untyped, key, device, array.nbytes)
        return _Named("torch._utils", "_rebuild_tensor_v3"), (storage, *view, x.dtype)


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, map_location: Any, weights_only: bool) -> None:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(names) != 1:
            raise ValueError("load: this zip file holds no data.pkl, so save did not write it.")
        super().__init__(io.BytesIO(archive.read(names[0])), encoding="utf-8")
        self._archive, self._folder = archive, names[0].removesuffix("data.pkl")
        self._map_location, self._weights_only = map_location, weights_only
        order = f"{self._folder}byteorder"
        if order in archive.namelist() and archive.read(order).decode() != sys.byteorder:
            raise NotImplementedError("load: the file has the other byte order; convert it first.")

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(*pid)

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch":
            return self._counterpart(module, name)
        if self._weights_only and f"{module}.{name}" not in _HARMLESS:
            raise pickle.UnpicklingError(
                f"load: the file needs {module}.{name}, and so could run any code; if you trust "
                "it, pass weights_only=False."
            )
        return super().find_class(module, name)

    def _counterpart(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {kind: as_dtype(dtype) for dtype, kind in _STORAGES.items()}
        known |= {dtype: as_dtype(dtype) for dtype in _DTYPES}
        # Functions made for this file alone, so that it can set attributes on nothing that lasts.
        known |= {
            "UntypedStorage": None,
            "Size": lambda lengths: Size(lengths),
            "device": lambda kind, index=None: Device(kind),
            "_rebuild_tensor_v2": lambda storage, *rest: self._tensor(storage.kind, storage, *rest),
            "_rebuild_tensor_v3": lambda *rest: self._tensor(rest[6], *rest[:6], *rest[7:]),
            "_rebuild_parameter": lambda data, requires_grad, hooks: Parameter(data, requires_grad),
        }
        if name not in known:
            raise NotImplementedError(
                f"load: the file holds PyTorch's {module}.{name}; save a state_dict() instead."
            )
        return known[name]

    def _tensor(
        self,
        dtype: DType,
        storage: _Storage,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        requires_grad: bool,
        hooks: Any,
        flags: Mapping[str, bool] | None = None,
    ) -> Tensor:
        dtype, content = as_dtype(dtype), self._archive.read(f"{self._folder}data/{storage.key}")
        if math.prod(shape):
            steps = [stride * dtype.itemsize for stride in strides]
            # NumPy refuses a view that reaches outside the bytes.
            array = np.ndarray(shape, dtype, content, offset * dtype.itemsize, steps)
        else:
            array = np.empty(shape, dtype)
        if flags and flags.get("conj"):
            array = array.conj()
        if flags and flags.get("neg"):
            array = -array
        return to_tensor(
            array, device=self._device(storage.device), stop_gradient=not requires_grad
        )

    def _device(self, saved: str) -> str | None:
        wanted = self._map_location
        if isinstance(wanted, Mapping):
            return device_name(wanted.get(saved, saved))
        return "cpu" if callable(wanted) else device_name(saved if wanted is None else wanted)
