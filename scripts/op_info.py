"""Runs PyTorch's OpInfo samples against `autodist.torch`: values, dtypes and gradients, on plain
tensors and on random layouts.

    python scripts/op_info.py gather 'nn.functional.conv*'    some entries, with their variants
    python scripts/op_info.py                                 all, and rewrites docs/coverage.md

PyTorch's answers are kept in build/op_info, so that only a first run imports it.
"""

import argparse
import hashlib
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
records = import_module("tests.support.op_info.records")
verdicts = import_module("tests.support.op_info.verdicts")

PAGE = ROOT / "docs" / "coverage.md"
MARK = "<!-- The rest of this section is written by scripts/op_info.py. -->\n"
END = "<!-- End of what scripts/op_info.py writes. -->\n"
STATUSES = (verdicts.PASS, verdicts.MISSING, verdicts.REFUSED, verdicts.RAISES, verdicts.WRONG)


def cache_folder() -> Path:
    """Another version of PyTorch, or of the code that records, gets another folder."""
    sources = [Path(module.__file__).read_bytes() for module in (records, records.calls)]
    key = hashlib.sha256(b"".join(sources)).hexdigest()[:12]
    folder = ROOT / "build" / "op_info" / f"{metadata.version('torch')}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_bytes(pickle.dumps(make()))
        draft.replace(path)
    return pickle.loads(path.read_bytes())


def chosen(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise SystemExit(f"no OpInfo entry is called {pattern!r}")
    return [name for name in names if not patterns or any(matches(name, p) for p in patterns)]


def report(name: str, kind: str, verdict: Any, verbosity: int) -> None:
    remarks = [*([kind] if kind != "counted" else []), *verdict.notes]
    count = f", {len(verdict.failures)} runs" if len(verdict.failures) > 1 else ""
    print(f"{name}: {verdict.status}{count}" + (f" ({'; '.join(remarks)})" if remarks else ""))
    worst = [failure for failure in verdict.failures if failure[0] == verdict.status]
    for _, description, trace in verdict.failures[:20] if verbosity else worst[:1]:
        print(f"    {description[:600]}")
        if verbosity > 1:
            print(trace)
    sys.stdout.flush()


def listed(names: Sequence[str]) -> str:
    return " ".join(f"`{name}`" for name in sorted(names))


def table(kinds: Mapping[str, str], found: Mapping[str, Any]) -> str:
    rows = []
    for status in STATUSES:
        names = [n for n in found if found[n].status == status and kinds[n] == "counted"]
        rows.append((status.capitalize(), names))
    random = [name for name in found if kinds[name] == "random"]
    rows.append(("Random, pass", [n for n in random if found[n].status == verdicts.PASS]))
    rows.append(("Random, other", [n for n in random if found[n].status != verdicts.PASS]))
    rows.append(("Sparse or private", [name for name in kinds if name not in found]))
    text = "\n| Result | Entries | Names |\n|---|---|---|\n"
    text += "".join(f"| {label} | {len(names)} | {listed(names)} |\n" for label, names in rows)
    text += "\n| An entry that passes, but | Names |\n|---|---|\n"
    passing = {name: each.notes for name, each in found.items() if each.status == verdicts.PASS}
    for dtype in ("int64", "bool"):
        names = [name for name, notes in passing.items() if f"refuses {dtype}" in notes]
        text += f"| refuses {dtype} | {listed(names)} |\n"
    absent = {note[3:] for notes in passing.values() for note in notes if note.startswith("no ")}
    return text + f"| lacks another of its spellings | {listed(list(absent))} |\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("entries", nargs="*", help="names, perhaps with wildcards")
    parser.add_argument(
        "--layouts", type=int, default=12, help="samples of an entry to run on a mesh; -1 is all"
    )
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="more failures; twice, tracebacks"
    )
    options, folder = parser.parse_args(), cache_folder()
    names = cached(folder / "names.pickle", lambda: list(records.op_infos()))
    kinds, found = {}, {}
    for name in chosen(names, options.entries):
        entry = cached(folder / f"entry-{name}.pickle", lambda name=name: records.record(name))
        kinds[name] = entry.kind
        if entry.kind in ("counted", "random"):
            found[name] = verdicts.check(entry, None if options.layouts < 0 else options.layouts)
            report(name, entry.kind, found[name], options.verbose)
    counts = Counter(found[name].status for name in found if kinds[name] == "counted")
    print("Of the entries that count:", ", ".join(f"{counts[s]} {s}" for s in STATUSES))
    if not options.entries:
        head, _, rest = PAGE.read_text(encoding="utf-8").partition(MARK)
        text = head + MARK + table(kinds, found) + END + rest.partition(END)[2]
        PAGE.write_text(text, encoding="utf-8")
    if any(verdict.status == verdicts.WRONG for verdict in found.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
