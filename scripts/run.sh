#!/usr/bin/env bash
# Runs a command in this checkout's own environment, .venv, which it makes and updates as needed.
#   scripts/run.sh mpiexec -n 8 python scripts/train.py
#   scripts/run.sh --with dev pytest
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extras=mpich
if [[ ${1:-} == --with ]]; then
  extras+=",$2"
  shift 2
fi
python=${PYTHON:-python3}
if [[ ! -x $root/.venv/bin/pip ]]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "autodist needs Python 3.11 or later; set PYTHON to one." >&2
    exit 1
  }
  "$python" -m venv "$root/.venv"
fi
export PATH="$root/.venv/bin:$PATH"
stamp="$root/.venv/installed-$extras"
sources=$(cd "$root" && cat setup.cfg setup.py kernels/formulas.h kernels/{cpu,core}/* | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$sources" ]]; then
  echo "Installing autodist[$extras] into $root/.venv and compiling its kernels..." >&2
  pip install --quiet --editable "$root[$extras]" >&2
  python -m compileall -q "$root/autodist" # or every rank would compile it at once
  echo "$sources" | tee "$stamp" >"$root/.venv/installed-mpich"
fi
exec "$@"
