#!/usr/bin/env bash
# Checks the CUDA back end on one GPU, within 8 minutes and with no network. See docs/gpu.md.
#   scripts/gpu_check.sh [--logs FOLDER] [--mpi ARCHIVE] [--stand-in]
#   scripts/gpu_check.sh --pack-mpi ARCHIVE     # beforehand, with micromamba and a network
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
logs=$root/build/gpu_check archive="" device=cuda
deadline=${GPU_CHECK_SECONDS:-460}

die() {
  echo "gpu_check: $*" >&2
  exit 2
}

pack_mpi() {
  micromamba create -q -y -p "$work/mpi" -c conda-forge 'openmpi>=5,<6' || die "micromamba failed."
  tar -C "$work/mpi" --exclude='*.a' --exclude='libgfortran*' --exclude=lib/ucc -cf - bin etc lib share/{openmpi,pmix,prte} |
    xz -3 -T0 >"$1" || die "could not write $1."
  echo "Packed Open MPI into $1 ($(du -m "$1" | cut -f1) MB); pass it to --mpi."
}

use_packed_mpi() {
  local prefix=$work/mpi
  mkdir "$prefix" && tar -C "$prefix" -xf "$archive" || die "could not unpack $archive."
  export OPAL_PREFIX=$prefix PRTE_PREFIX=$prefix PMIX_PREFIX=$prefix PATH=$PATH:$prefix/bin
  export MPI4PY_LIBMPI=$prefix/lib/libmpi.so.40 OMPI_MCA_pml=ob1 OMPI_MCA_btl=^tcp
  export MPIEXEC=$prefix/bin/mpiexec
}

# Runs a command with its output in the logs, for at most LIMIT seconds and never past the deadline.
step() { # NAME LIMIT COMMAND...
  local name=$1 limit=$2 began=$SECONDS verdict=ok
  shift 2
  ((limit = limit < deadline - SECONDS ? limit : deadline - SECONDS, limit = limit < 1 ? 1 : limit))
  # Interrupted, pytest still reports the failures so far.
  timeout -s INT -k 10 "$limit" "$@" >"$logs/$name.log" 2>&1 </dev/null
  case $? in
    0) ;;
    124 | 137) verdict="OUT OF TIME" ;;
    *) verdict=FAILED ;;
  esac
  printf '%-12s %-12s %4d s\n' "$name" "$verdict" $((SECONDS - began)) | tee -a "$logs/summary.txt"
  [[ $verdict == ok ]] || tail -n 12 "$logs/$name.log" | cut -c 1-200
}

not_run() { # NAME REASON
  printf '%-12s NOT RUN: %s\n' "$1" "$2" | tee -a "$logs/summary.txt"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
while (($#)); do
  [[ $1 == --stand-in || $# -ge 2 ]] || die "$1 needs a value, or is not an option; see the top of $0."
  case $1 in
    --pack-mpi) pack_mpi "$2" && exit ;;
    --mpi) archive=$2 && shift ;;
    --logs) logs=$(realpath -m "$2") && shift ;;
    --stand-in) device=stand-in ;;
    *) die "$1 is not an option; see the top of $0." ;;
  esac
  shift
done
[[ -z $archive ]] || use_packed_mpi
cd "$root" && mkdir -p "$logs" && : >"$logs/summary.txt" || die "cannot write to $logs."
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
PATH=$("$python" -c 'import os, sys; print(os.path.dirname(sys.executable))'):$PATH
launcher=${MPIEXEC:-mpiexec}
if "$launcher" --version 2>&1 | grep -q 'Open MPI\|OpenRTE'; then
  export OMPI_MCA_opal_cuda_support=1 MPIEXEC_FLAGS=${MPIEXEC_FLAGS:---oversubscribe --bind-to none}
  ((EUID)) || export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi

pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short -W default --device "$device")
benchmark=(scripts/benchmarks/gpt2_gpu.py)
report=(-m autodist)
if [[ $device == stand-in ]]; then
  benchmark=(-m tests.cuda.stand_in "${benchmark[@]}" --tiny --batch 2 --steps 2 --torch-device cpu)
  report=(-m tests.cuda.stand_in autodist/__main__.py)
else
  "$python" -c 'import autodist; autodist.ones(1, device="cuda").item()' || die "no usable GPU."
fi

# The CPU's results are what the GPU's are compared with, so its kernels are built too.
"$python" -c 'import autodist.backend.cpu._native, autodist.core._twins' 2>/dev/null ||
  step build 90 "$python" setup.py -q build_ext --inplace
# shellcheck disable=SC2086
step report 40 "$launcher" ${MPIEXEC_FLAGS:-} -n 2 "$python" "${report[@]}"
cat "$logs/report.log"
step benchmark 120 env AUTODIST_DEVICE=cuda "$python" "${benchmark[@]}" # alone on the card

transport=tests/cuda/test_transport.py
step staged 400 "${pytest[@]}" $transport -k 'not direct' &
if [[ $device == stand-in ]] || grep -q '^CUDA-aware: *yes' "$logs/report.log"; then
  step direct 400 "${pytest[@]}" $transport -k direct &
else
  not_run direct "this MPI library is not CUDA-aware; see --pack-mpi"
fi

# Without CuPy's pool each array is an allocation of its own, so an overrun leaves it.
unpooled='import cupy, pytest, sys; cupy.cuda.set_allocator(None); sys.exit(pytest.main())'
mapfile -t ours < <(sed -n 's/^KERNEL \(\w*\).*/--kernel-name\nkne=\1/p' kernels/cuda/*.cu)
for tool in memcheck racecheck synccheck; do
  if [[ $device == stand-in ]]; then
    not_run $tool "it needs a GPU"
  elif ! command -v compute-sanitizer >/dev/null; then
    not_run $tool "compute-sanitizer is not on PATH"
  else
    step $tool 400 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no "${ours[@]}" \
      "$python" -c "$unpooled" "${pytest[@]:3}" tests/cuda/test_kernels.py &
  fi
done

# Most of the tests' time goes to CuPy compiling its elementwise kernels, which takes cores.
workers=()
if (($(nproc) > 4)) && "$python" -c 'import xdist' 2>/dev/null; then
  workers=(-n $(($(nproc) > 16 ? 10 : $(nproc) * 5 / 8)))
fi
step tests "$deadline" "${pytest[@]}" "${workers[@]}" -m 'not mpi' \
  tests/cuda tests/ops/test_generated.py tests/core/test_reshard.py tests/parallel/test_plans.py
wait

echo
cat "$logs/benchmark.log" "$logs/summary.txt"
echo "$SECONDS seconds in all; the logs are in $logs."
! grep -v ' ok \|it needs a GPU' "$logs/summary.txt" >/dev/null
