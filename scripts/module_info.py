"""Runs PyTorch's ModuleInfo samples on `autodist.nn`. A full run rewrites its part of the docs."""

import argparse
import sys
import textwrap
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

from tests.support.module_info import PASS, WRONG, Verdict, check, entries  # noqa: E402

PAGE = ROOT / "docs" / "coverage.md"
HEADING = "## Layers: ModuleInfo\n"
"""It opens the page's last section."""


def section(verdicts: dict[str, Verdict], layouts: int) -> str:
    outcomes = Counter(verdict.outcome for verdict in verdicts.values())
    paragraphs = [
        f"{outcomes[PASS]} of the {len(verdicts)} entries in the ModuleInfo table of PyTorch "
        f"{torch.__version__.partition('+')[0]} pass, and {outcomes[WRONG]} give a wrong value. "
        "`python scripts/module_info.py` writes this section; with names such as `'Conv*'` it only "
        "prints.",
        "Each sample builds both modules and loads PyTorch's state dict into ours. Outputs, "
        "buffers and gradients must agree to 1e-7 in float64, on plain tensors and on random "
        f"layouts of the inputs and parameters ({layouts} for each sample). "
        "Gradients go to second order where PyTorch's "
        "do, and eval mode is run where it differs. An entry passes when all its samples do; there "
        f"are {sum(verdict.total for verdict in verdicts.values()):,} samples.",
    ]
    rows = ["| Outcome | Entries | Modules |", "|---|---|---|"]
    for outcome, count in outcomes.most_common():
        names = sorted(name for name, verdict in verdicts.items() if verdict.outcome == outcome)
        rows.append(f"| {outcome} | {count} | {', '.join(f'`{name}`' for name in names)} |")
    filled = [textwrap.fill(paragraph, 100) for paragraph in paragraphs]
    return HEADING + "\n" + "\n\n".join([*filled, "\n".join(rows)]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="class names or patterns; by default all")
    parser.add_argument("--most", type=int, help="samples to draw for each entry; by default all")
    parser.add_argument("--layouts", type=int, default=1, help="random layouts for each sample")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    patterns = options.names or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in entries()):
            parser.error(f"{pattern!r} matches no entry; they are {', '.join(entries())}")
    torch.set_num_threads(1)
    verdicts = {}
    for name in entries():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            verdict = verdicts[name] = check(
                name, most=options.most, layout_count=options.layouts, seed=options.seed
            )
            counts = f"{verdict.passed}/{verdict.total}"
            print(f"{name:28} {verdict.outcome:12} {counts:8} {verdict.detail}", flush=True)
    outcomes = Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    if not options.names and options.most is None:
        head = PAGE.read_text(encoding="utf-8").partition(HEADING)[0].rstrip()
        PAGE.write_text(f"{head}\n\n{section(verdicts, options.layouts)}", encoding="utf-8")
    sys.exit(WRONG in outcomes)


if __name__ == "__main__":
    main()
