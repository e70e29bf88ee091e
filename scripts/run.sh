#!/usr/bin/env bash
# Runs a command in this checkout's own environment, .venv, which it makes and updates as needed.
#   scripts/run.sh mpiexec -n 8 python scripts/train.py
#   scripts/run.sh --with dev pytest
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extras=()
if [[ ${1:-} == --with ]]; then
  IFS=, read -ra extras <<<"${2:?--with needs the name of an extra, such as dev}"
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

stamp="$root/.venv/installed"
sources=$(cd "$root" && cat setup.cfg setup.py kernels/formulas.h kernels/{cpu,core}/* | cksum)
if [[ $(cat "$stamp" 2>/dev/null) != "$sources" ]]; then
  echo "Installing autodist into $root/.venv and compiling its kernels..." >&2
  pip install --quiet --editable "$root[mpich]" >&2
  python -m compileall -q "$root/autodist" # or every rank would compile it at once
  echo "$sources" >"$stamp"
fi

# An extra's packages are installed by name, since asking pip for autodist[extra] compiles again.
requirements='import configparser, sys
config = configparser.ConfigParser()
config.read(sys.argv[1], "utf-8")
extras = config["options.extras_require"]
if sys.argv[2] not in extras:
    sys.exit(f"run.sh: there is no extra {sys.argv[2]!r}; use one of {list(extras)}.")
print(extras[sys.argv[2]].strip())'
for extra in ${extras[@]+"${extras[@]}"}; do
  wanted=$(python -c "$requirements" "$root/setup.cfg" "$extra")
  if [[ $(cat "$stamp-$extra" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing the packages of the extra $extra..." >&2
    echo "$wanted" >"$stamp-$extra.txt"
    pip install --quiet --requirement "$stamp-$extra.txt" >&2
    mv "$stamp-$extra.txt" "$stamp-$extra"
  fi
done
exec "$@"
