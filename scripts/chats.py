"""Rows of text or of chat messages, from JSON lines to padded batches."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import options

with options.needing("finetune"):
    from jinja2 import TemplateError

IGNORED = -100
LONGEST_LINE = 2**26


class Row(NamedTuple):
    """A row's tokens, and which of them the loss counts."""

    ids: np.ndarray
    counted: np.ndarray

    @property
    def prompt(self) -> list[int]:
        """What comes before its first reply, or the opening of a text."""
        return self.ids[: max(self.counted.argmax(), min(len(self.ids) // 2, 4))].tolist()


def read(
    path: Path, tokenizer: Any, positions: int, context: int | None, vocabulary: int = sys.maxsize
) -> list[Row]:
    """Rows are cut to `context` tokens. A bad one raises a ValueError that gives its line."""
    rows, cut = [], 0
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
            try:
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"it is longer than {LONGEST_LINE // 2**20} MiB")
                if text := line.decode("utf-8-sig").strip():
                    ids, counted = _tokenized(json.loads(text), tokenizer)
                    row = Row(ids[:context], counted[:context])
                    rows.append(_checked(row, positions, vocabulary))
                    cut += len(rows[-1].ids) < len(ids)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"line {number} is not JSON: {error.msg}, column {error.colno}."
                ) from None
            except (ValueError, TypeError, TemplateError, RecursionError) as error:
                raise ValueError(f"line {number}: {str(error).rstrip('.')}.") from None
    if not rows:
        raise ValueError('it has no rows; write lines such as {"text": "..."}.')
    if cut:
        options.remark(f"--context {context} cuts {cut} of {len(rows)} rows short.")
    return rows


def _checked(row: Row, positions: int, vocabulary: int) -> Row:
    if row.ids.max(initial=0) >= vocabulary:
        raise ValueError(
            f"it has token {row.ids.max()}, and the model knows only {vocabulary}; use the model's "
            "own tokenizer, or resize its embeddings"
        )
    if len(row.ids) > positions:
        raise ValueError(
            f"it has {len(row.ids)} tokens, and the model takes {positions}; shorten it, or pass "
            f"--context {positions}"
        )
    row.counted[:1] = False
    if not row.counted.any():
        raise ValueError("it has no token to learn; give it text, or a reply within --context")
    return row


def _tokenized(row: Any, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    text, messages = (row.get(k) if isinstance(row, dict) else None for k in ("text", "messages"))
    if (text is None) == (messages is None):
        raise ValueError('give an object that has either "text" or "messages"')
    if messages is not None:
        return _chat(messages, tokenizer)
    if not isinstance(text, str) or not text:
        raise ValueError('"text" must be a string, and not empty')
    text.encode()  # refuses half of a surrogate pair, in clearer words than the tokenizer
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids = np.array([*tokenizer(text)["input_ids"], *end], np.int32)
    return ids, np.ones(len(ids), bool)


def _chat(messages: Any, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    if not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise ValueError(
            '"messages" must be a list of objects with a "role" and a "content" string'
        )
    if not any(each["role"] == "assistant" for each in messages):
        raise ValueError('no message has the role "assistant", so there is nothing to learn')
    if not tokenizer.chat_template:
        raise ValueError('the model has no chat template; give "text", or use an instruct model')
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    whole.encode()
    ids = tokenizer.encode(whole, add_special_tokens=False)
    counted = np.zeros(len(ids), bool)
    if "endgeneration" in str(tokenizer.chat_template):  # it marks the assistant's tokens itself
        marked = tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True
        )
        counted[:] = marked["assistant_masks"]
    else:
        for span in _replies(messages, whole, tokenizer):
            before = (tokenizer.encode(whole[:at], add_special_tokens=False) for at in span)
            counted[slice(*(_shared(ids, each) for each in before))] = True
    return np.array(ids, np.int32), counted


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def _replies(messages: list[dict], whole: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Where each reply lies in `whole`, from the end of its prompt to the end of its turn."""

    def rendered(count: int, **options: bool) -> str:
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)

    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        content, alone = (message.get("content") or "").strip(), rendered(index + 1)
        prompt = (
            rendered(index, add_generation_prompt=True) if index else alone.rpartition(content)[0]
        )
        start, end = (_shared(whole, text) for text in (prompt, alone))
        # Some templates write a reply in another way when it is the last message.
        if end < len(alone) and content and (found := whole.find(content, start)) >= 0:
            end = found + len(content)
            end += _shared(whole[end:], alone.rpartition(content)[2])
        yield start, end


def _shared(first: Sequence, second: Sequence) -> int:
    """How long the two are alike."""
    unlike = (index for index, (x, y) in enumerate(zip(first, second)) if x != y)
    return next(unlike, min(len(first), len(second)))


def padded(rows: list[Row], parts: int) -> dict[str, Any]:
    """A batch in at most `parts` parts of (ids, mask, targets), and its counts."""
    groups = [rows[first::parts] for first in range(min(parts, len(rows)))]
    return {
        "parts": list(map(_arrays, groups)),
        "targets": sum(int(row.counted.sum()) for row in rows),
        "tokens": sum(len(row.ids) for row in rows),
    }


def _arrays(rows: list[Row]) -> tuple[np.ndarray, ...]:
    ids, mask = np.zeros((2, len(rows), max(len(row.ids) for row in rows)), np.int64)
    targets = np.full_like(ids, IGNORED)
    for index, (tokens, counted) in enumerate(rows):
        ids[index, : len(tokens)], mask[index, : len(tokens)] = tokens, 1
        targets[index, : len(tokens) - 1] = np.where(counted, tokens, IGNORED)[1:]
    return ids, mask, targets
