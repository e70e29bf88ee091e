"""What train.py learns from: texts of any size, and files of token ids."""

import io
import json
import math
import os
import pickle
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.support import jobs
from tests.support.models import gpt

import corpus  # isort: skip  the line above puts scripts/ on the path
import gpt2  # isort: skip
import options  # isort: skip
from token_file import TokenFile  # isort: skip

TRAIN = jobs.ROOT / "scripts" / "train.py"
TINY = ("--steps", 3, "--batch", 5, "--context", 8, "--width", 8, "--heads", 2, "--layers", 1)
MIB, GIB = 2**20, 2**30
PROSE = "\n".join(topics.values())
RNG = np.random.default_rng(0)


def train(folder, *flags):
    """The job, in 2 GiB of address space, and its losses."""
    log = folder / "log"
    command = ["prlimit", f"--as={2 * GIB}", sys.executable, TRAIN, *TINY, *flags, "--log", log]
    command = list(map(str, command))
    env = {**os.environ, "OMP_NUM_THREADS": "1", "AUTODIST_DEVICE": "cpu"}
    job = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert "Traceback" not in job.stderr, job.stderr
    return job, losses_in(log) if log.exists() else []


def losses_in(log):
    return [json.loads(line)["loss"] for line in log.read_text().splitlines()]


def written(folder, data, size=None, name="input"):
    """A file that begins with `data`. A hole makes up the rest of `size`."""
    (folder / name).write_bytes(data)
    os.truncate(folder / name, size or len(data))
    return folder / name


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def text_tokens(path, tokenizer=None):
    return corpus.Windows(path, tokenizer or corpus.Bytes(), 2, 1).tokens


@pytest.mark.parametrize(("flag", "vocabulary"), [("--text", 256), ("--tokens", 65536)])
def test_a_file_larger_than_memory_trains(flag, vocabulary, tmp_path):
    head = PROSE.encode() if flag == "--text" else np.arange(999, dtype="<u2").tobytes()
    job, losses = train(tmp_path, flag, written(tmp_path, head, 64 * GIB))
    assert job.returncode == 0 and "Sample:" in job.stdout, job.stderr
    assert len(losses) == 3 and losses[0] == pytest.approx(math.log(vocabulary), abs=0.5)


def test_a_mapped_text_loses_its_mark_and_keeps_its_line_ends(tmp_path):
    path = written(tmp_path, "a\r\nñ".encode("utf-8-sig"), 5 * GIB)
    with path.open("ab") as file:
        file.write(b"the end")
    windows = corpus.Windows(path, corpus.Bytes(), 4, 1)
    assert len(windows) == 5 * GIB + 7 - 3 - 4
    assert [bytes(each.tolist()) for each in windows[0]] == [b"a\r\n\xc3", b"\r\n\xc3\xb1"]
    assert bytes(windows[len(windows) - 1][1].tolist()) == b" end"


@pytest.mark.parametrize(
    ("encoding", "size", "tokenizer", "message"),
    [
        ("utf-16", 256 * MIB + 2, None, "over 256 MiB.*utf-16; save it as UTF-8"),
        ("utf-32", 64 * GIB, None, "over 256 MiB.*utf-32; save it as UTF-8"),
        ("utf-8", 32 * MIB + 1, object(), "over 32 MiB.*--init.*--tokens"),
    ],
)
def test_a_large_text_that_cannot_be_mapped_is_refused(
    encoding, size, tokenizer, message, tmp_path
):
    with pytest.raises(SystemExit, match=message):
        text_tokens(written(tmp_path, "some words".encode(encoding), size), tokenizer)


def test_an_endless_text_is_refused(tmp_path):
    job, _ = train(tmp_path, "--text", "/dev/zero")
    assert job.returncode != 0 and "over 256 MiB" in job.stderr


TEXTS = {
    "latin-1": "Ça coûte très cher, señor Müller.\r\n",
    "koi8-r": "Съешь ещё этих мягких булок.\r",
    "shift-jis": "日本語の文章です。\n",
    "iso-2022-jp": "日本 a 語 b\n",
    "gbk": "这是一段中文。\n",
    "utf-8": "हिन्दी العربية 한국어 🙂 \x1b[1mbold\x1b[0m\ta record\0\f\r\r\n",
    "utf-8-sig": "\ufeffΕλληνικά\r\n",
}


@pytest.mark.parametrize("copies", [1, 9999])
@pytest.mark.parametrize("encoding", TEXTS)
def test_text_in_any_script_is_read_as_python_reads_it(encoding, copies, tmp_path):
    path = written(tmp_path, (TEXTS[encoding] * copies).encode(encoding))
    expected = path.read_text("utf-8-sig", "surrogateescape").encode(errors="surrogateescape")
    assert bytes(text_tokens(path)) == expected


IDS = {
    "characters": RNG.integers(65, size=500),
    "bytes": np.frombuffer(PROSE.encode(), np.uint8),
    "words": RNG.zipf(1.2, 99_999) % 50257,
    "uniform": RNG.integers(65536, size=200),
    "high": RNG.integers(30_000, 50_000, size=2000),
    "padded": np.pad(RNG.integers(50257, size=(99, 9)), [(0, 0), (0, 200)]).ravel(),
}


@pytest.mark.parametrize("kind", IDS)
def test_ids_are_refused_as_text_and_read_as_tokens(kind, tmp_path):
    ids = IDS[kind]
    for data in (ids.astype("<u2").tobytes(), npy(ids), npy(ids.astype(">u4"))):
        with pytest.raises(SystemExit, match="--tokens"):
            text_tokens(written(tmp_path, data))
        file = TokenFile(tmp_path / "input", None)
        assert file[:].tolist() == ids.tolist() and file.vocabulary == int(ids.max()) + 1
    with pytest.raises(SystemExit, match="--tokens"):
        text_tokens(written(tmp_path, ids.astype("<u2").tobytes(), GIB))


BAD = {
    "odd size, 199 bytes": np.arange(100, dtype="<u2").tobytes()[:-1],
    "holds float32": npy(np.ones(99, np.float32)),
    "holds bool": npy(np.ones(99, bool)),
    "id -100, which is negative": npy(np.array([5] * 99_999 + [-100] + [5] * 99_999)),
    "id 1099511627776.*--vocabulary": npy(np.array([1, 2**40])),
    r"shape \(9, 11\)": npy(np.ones((9, 11), int)),
    "pickled objects": npy(np.array([1, None])),
    "is a pickle": pickle.dumps(list(range(99))),
    "zip archive": b"PK\3\4" + bytes(96),
    "784 bytes for its 99 ids": npy(np.arange(99, dtype=np.int64))[:-8],
    "damaged .npy header": npy(np.arange(99)).replace(b"}", b"("),
    "wider than uint16": np.arange(99, dtype="<u4").tobytes(),
    "give it as --text": PROSE.encode(),
    "has 0 tokens.*longer --tokens": b"",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_of_tokens_gets_a_message(message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        corpus.Windows(TokenFile(written(tmp_path, BAD[message]), None), None, 2, 1)


def test_an_id_that_the_sample_missed_is_found_when_it_is_read(tmp_path):
    ids = np.ones(99_999, "<u2")
    ids[-1] = 300
    file = TokenFile(written(tmp_path, ids.tobytes(), GIB), 300)
    with pytest.raises(SystemExit, match="id 300, and the vocabulary ends at 299"):
        file[99_990:100_000]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--text", __file__, "--tokens", __file__), "give one of them"),
        (("--vocabulary", 9), "is for --tokens"),
        (("--tokens", "no/such/file"), "cannot read --tokens no/such/file"),
    ],
)
def test_bad_flags_get_a_message(flags, message, tmp_path):
    job, _ = train(tmp_path, *flags)
    assert job.returncode != 0 and message in job.stderr


@pytest.mark.parametrize("flag", ["--text", "--tokens"])
def test_the_log_never_overwrites_the_input_under_any_name(flag, tmp_path, monkeypatch):
    path, log = written(tmp_path, b"input"), tmp_path / "log"
    log.hardlink_to(path)
    monkeypatch.setattr(sys, "argv", ["train.py", flag, str(path), "--log", str(log)])
    with pytest.raises(SystemExit, match=f"would overwrite {flag}"):
        options.parse()


@pytest.mark.mpi
def test_a_text_and_its_bytes_as_ids_give_one_curve_on_any_ranks(tmp_path):
    _, expected = train(tmp_path, "--text", written(tmp_path, PROSE.encode()))
    path = written(tmp_path, npy(IDS["bytes"].astype(np.int32)), name="ids.npy")
    flags = ("--tokens", path, "--vocabulary", 256, "--log", tmp_path / "ids.log")
    job = jobs.mpiexec(2, TRAIN, *TINY, *flags).ok()
    assert len(expected) == 3
    assert losses_in(tmp_path / "ids.log") == pytest.approx(expected, abs=1e-5)
    assert re.fullmatch(r"Sample:\n\d+( \d+){15}\n", job.out)


def test_with_init_the_ids_are_those_of_its_vocabulary(tmp_path):
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE[:999]], 270, show_progress=False)
    gpt2.export(gpt.GPT(gpt.Config(301, 8, 8, 2, 1)), tmp_path / "model")
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    init, ids = ("--init", tmp_path / "model"), tokenizer.encode(PROSE[:999]).ids
    _, expected = train(tmp_path, *init, "--text", written(tmp_path, PROSE[:999].encode()))
    job, losses = train(tmp_path, *init, "--tokens", written(tmp_path, npy(ids)))
    assert job.returncode == 0 and len(losses) == 3 and losses == expected
    job, _ = train(tmp_path, *init, "--tokens", written(tmp_path, npy([*ids, 301])))
    assert job.returncode != 0 and "id 301, and the vocabulary ends at 300" in job.stderr
