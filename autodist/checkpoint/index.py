"""Finds what is saved at a path: a checkpoint's index, or plain safetensors files."""

import hashlib
import json
import math
import os
import re
import zipfile
from collections.abc import Collection
from contextlib import suppress
from io import BytesIO, FileIO
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from autodist.checkpoint.files import checked_lengths, damaged
from autodist.checkpoint.stored import File, Part, Stored, tile_for
from autodist.checkpoint.tree import Keys, decode
from autodist.layout.dtypes import as_dtype
from autodist.layout.split import box_shape, contains

FORMAT, VERSION = "autodist-checkpoint", 1
INDEX = "index.json"
_OWN_FILE = re.compile(r"autodist-[0-9a-f]{16}-(\d{5,}\.safetensors|index\.tmp|\d{5,}\.receipt)")
SIZE_LIMIT = 2**30
"""The most bytes that an index may have."""


class Saved(NamedTuple):
    """`state` has a `Stored` for each tensor. Plain files have flat names and no `random`.

    `parameters` has the names of each optimizer's parameters, by where it is in `state`.
    """

    state: Any
    random: tuple[int, int] | None
    identity: str
    parameters: dict[Keys, list[str | None]]
    files: Collection[File]

    def close(self) -> None:
        for file in self.files:
            file.close()


def shard_name(generation: str, rank: int) -> str:
    return f"autodist-{generation}-{rank:05d}.safetensors"


def draft_name(generation: str) -> str:
    return f"autodist-{generation}-index.tmp"


def receipt_name(generation: str, rank: int) -> str:
    return f"autodist-{generation}-{rank:05d}.receipt"


def stamp(path: Path) -> bytes | None:
    """What changes when a save replaces the checkpoint at `path`: its index ends in a checksum."""
    index = path if path.name == INDEX else path / INDEX
    with suppress(OSError), FileIO(index) if index.is_file() else BytesIO() as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 80, 0))
        return file.read(80)
    return None


def own_files(folder: Path) -> list[Path]:
    """The files that saves have written, besides the index. No other is ever removed."""
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]


def has_own_index(folder: Path) -> bool:
    """Whether a save wrote the folder's index.json, be it damaged since."""
    path = folder / INDEX
    return path.is_file() and (bool(own_files(folder)) or FORMAT.encode() in _text(path))


def sealed(contents: dict[str, Any]) -> bytes:
    """The text of an index with these contents."""
    index = {"format": FORMAT, "version": VERSION, **contents}
    return json.dumps({**index, "sha256": _sha256(index)}, separators=(",", ":")).encode()


def _sha256(index: dict[str, Any]) -> str:
    contents = {key: value for key, value in index.items() if key != "sha256"}
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _text(path: Path) -> bytes:
    if (size := path.stat().st_size) > SIZE_LIMIT:
        raise damaged(path, f"has {size:,} bytes, and the limit for an index is 1 GiB")
    return path.read_bytes()


def _read_json(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        value = json.loads(text)
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise damaged(path, "is truncated or altered: it is not a JSON object")
    return value


def read_index(path: Path) -> dict[str, Any]:
    """A checkpoint's index, once its version, its file names and its checksum are found good."""
    index = _read_json(path)
    version = index.get("version")
    if index.get("format") != FORMAT or type(version) is not int:
        raise damaged(path, "is altered: it names no format and version")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the {VERSION} that this "
            "autodist reads; upgrade autodist."
        )
    try:
        parts = [part for tensor in index["tensors"].values() for part in tensor["parts"]]
        names = {*index["files"], *(part["file"] for part in parts)}
    except (AttributeError, KeyError, TypeError):
        raise damaged(path, "is altered: it lacks its list of files") from None
    for name in names:
        _beside(path, name)
    if index.get("sha256") != _sha256(index):
        raise damaged(path, "is altered: it fails its checksum")
    return index


def _beside(index: Path, name: Any) -> Path:
    """The file that an index names. Links are followed, since Hugging Face's cache is all links."""
    parsed = PureWindowsPath(str(name))  # which knows both kinds of separator
    if not isinstance(name, str) or parsed.anchor or ".." in parsed.parts:
        raise ValueError(
            f"{index} points to {name!r}, outside its folder; an index may name only files in "
            "its own folder."
        )
    return index.parent / name


def find(path: Path) -> Saved:
    """What a file or a folder holds. Of the tensors' files, only headers are read, if that."""
    if path.is_dir():
        path = _chosen(path)
    elif not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}; check the path.")
    if path.name == INDEX and has_own_index(path.parent):
        return _checkpoint(path)
    if path.suffix in (".pt", ".pth", ".bin") and zipfile.is_zipfile(path):
        raise ValueError(f"{path} is from torch.save; open it with autodist.torch.load.")
    if path.suffix != ".json":
        file = File(path)
        return _plain(dict.fromkeys(file.header.entries, file))
    places = _read_json(path).get("weight_map")
    if not isinstance(places, dict):
        raise damaged(path, 'has no "weight_map"')
    paths = {name: _beside(path, place) for name, place in places.items()}
    files = {each: File(each) for each in paths.values()}
    return _plain({name: files[each] for name, each in paths.items()})


def _chosen(folder: Path) -> Path:
    if has_own_index(folder):
        return folder / INDEX
    usual = "model.safetensors"
    for pattern in (usual, f"{usual}.index.json", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(set(folder.glob(pattern)) - set(own_files(folder)))
        if len(found) > 1:
            raise ValueError(f"{folder} holds {[each.name for each in found]}; name one of them.")
        if found:
            return found[0]
    is_series = any(folder.glob(f"step-*/{INDEX}"))
    advice = "checkpoint.Series(folder).load opens its steps" if is_series else "check the path"
    raise FileNotFoundError(
        f"there is no checkpoint in {folder}: no {INDEX} from a finished save, and no plain "
        f"safetensors file; {advice}."
    )


def _plain(files: dict[str, File]) -> Saved:
    state = {}
    for name, file in files.items():
        if name not in file.header.entries:
            raise damaged(file.path, f"lacks {name}, which the index lists")
        dtype, shape, _ = file.header.entries[name]
        part = Part(file, tuple(map(range, shape)), tile_for(shape, dtype), None)
        state[name] = Stored(name, dtype, shape, [part])
    identity = str(sorted({file.header.crc32 for file in files.values()}))
    return Saved(state, None, identity, {}, list(files.values()))


def _checkpoint(path: Path) -> Saved:
    index = read_index(path)
    try:
        files = {n: File(path.parent / n, f["header_crc32"]) for n, f in index["files"].items()}
        tensors = {name: _stored(name, each, files) for name, each in index["tensors"].items()}
        random = int(index["random"]["seed"]), int(index["random"]["draws"])
        names = {tuple(each["keys"]): list(each["params"]) for each in index.get("optimizers", ())}
        state = decode(index["state"], tensors.__getitem__)
        return Saved(state, random, index["sha256"], names, files.values())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"does not follow the format ({error!r})") from None


def _stored(name: str, tensor: dict[str, Any], files: dict[str, File]) -> Stored:
    shape, parts = checked_lengths(tensor["shape"]), []
    for part in tensor["parts"]:
        starts, lengths, tile = (checked_lengths(part[key]) for key in ("start", "shape", "tile"))
        box = tuple(range(a, a + n) for a, n, _ in zip(starts, lengths, shape, strict=True))
        fits = not shape or contains(tuple(map(range, shape)), box)
        if not (fits and all(tile) and len(tile) == max(len(shape), 1)):
            raise ValueError(f"a part of {name} does not fit it")
        parts.append(Part(files[part["file"]], box, tile, str(part["crc32"])))
    if sum(math.prod(box_shape(part.box)) for part in parts) != math.prod(shape):
        raise ValueError(f"the parts of {name} do not cover it")
    return Stored(name, as_dtype(tensor["dtype"]), shape, parts)
