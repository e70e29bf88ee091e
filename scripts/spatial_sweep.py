"""Compares random calls of convolutions, pools, pads and resizing with PyTorch's.

Each runs plain and on a random layout. Exits with 1 if any value or gradient differs.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support import layouts, spatial_calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=", ".join(spatial_calls.FAMILIES))
    parser.add_argument("--calls", type=int, default=200, help="how many for each family")
    options = parser.parse_args()
    meshes, failed = list(layouts.MESHES), 0
    for family in options.families or spatial_calls.FAMILIES:
        failures = []
        for seed in range(options.calls):
            call, expected = spatial_calls.drawn(family, seed)
            try:
                for mesh_name in (None, meshes[seed % len(meshes)]):
                    spatial_calls.compare(call, expected, mesh_name, seed)
            except Exception as error:
                reason = " ".join(str(error).split())[:90]
                failures.append(f"  {seed}, mesh {mesh_name}: {call}: {reason}")
        print(f"{family}: {len(failures)} of {options.calls} differ", *failures[:10], sep="\n")
        failed += len(failures)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
