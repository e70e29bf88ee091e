"""The text that train.py learns from, as windows of tokens."""

import codecs
import io
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from options import refuse

import autodist as ad

_MARKS = {  # UTF-32 comes first, since one of its marks begins with one of UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class Bytes:
    """The byte-level tokenizer."""

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


def _read(path: Path, any_bytes: bool) -> str:
    """UTF-8, or what a byte order mark says. With `any_bytes`, invalid UTF-8 passes as it is."""
    if ad.get_world_size() > 1 and (path.is_fifo() or path.is_char_device()):
        refuse(f"--text {path} is a pipe, which only one rank could read; save it to a file.")
    try:
        data = path.read_bytes()
    except OSError as error:
        refuse(f"cannot read --text {path}: {error.strerror}; give the path of a text file.")
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    errors = "surrogateescape" if any_bytes and encoding not in _MARKS else "strict"
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
    except UnicodeDecodeError as error:
        refuse(f"--text {path} is not valid {error.encoding}: {error.reason}; save it as UTF-8.")


class Windows:
    """Every run of `context` tokens, with the run one further on as its targets."""

    def __init__(self, path: Path | None, tokenizer: Any, context: int, batch: int) -> None:
        text = _read(path, isinstance(tokenizer, Bytes)) if path else "\n".join(topics.values())
        self.tokens = np.asarray(tokenizer.encode(text))
        self.context, self.batch = context, batch
        if len(self.tokens) <= context:
            refuse(
                f"the text is too short: it has {len(self.tokens)} tokens, and --context {context} "
                f"needs {context + 1}; give a longer --text or a shorter --context."
            )

    def __len__(self) -> int:
        return max(len(self.tokens) - self.context, self.batch)  # a short text repeats

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start = index % (len(self.tokens) - self.context)
        window = self.tokens[start : start + self.context + 1].astype(np.int64)
        return window[:-1], window[1:]
