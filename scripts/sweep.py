"""Runs many more of the seeded random tests than the test suite does, and counts the failures.

python scripts/sweep.py combinations 2000
python scripts/sweep.py programs 20000
"""

import argparse
import gc
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support import combinations, harmless

_PROGRAMS_IN_A_WORLD = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["combinations", "programs"])
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    gc.set_threshold(20_000)  # as in the tests: few of the objects that imports make are garbage
    stride, failures = _PROGRAMS_IN_A_WORLD if args.kind == "programs" else 1, 0
    for seed in range(args.first, args.first + args.count, stride):
        try:
            if args.kind == "programs":
                harmless.check(range(seed, seed + stride))
            else:
                with tempfile.TemporaryDirectory() as folder:
                    combinations.check(seed, folder)
        except Exception as error:
            failures += 1
            print(f"seed {seed}:", *traceback.format_exception(error, limit=-3), flush=True)
    print(f"{args.count} {args.kind} from seed {args.first}: {failures} failures")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
