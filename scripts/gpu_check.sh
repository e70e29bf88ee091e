#!/usr/bin/env bash
# Checks the CUDA back end on one GPU, within 8 minutes and with no network. See docs/gpu.md.
#   scripts/gpu_check.sh [--logs FOLDER] [--carried FOLDER] [--mpi ARCHIVE] [--stand-in]
# Beforehand, with micromamba and a network:
#   scripts/gpu_check.sh [--for-python 3.12] --pack FOLDER    # wheels and Open MPI, for --carried
#   scripts/gpu_check.sh --pack-mpi ARCHIVE                   # Open MPI alone, for --mpi
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
logs=$root/build/gpu_check archive="" carried="" device=cuda for_python=3.12
usual=460
deadline=${GPU_CHECK_SECONDS:-$usual} # each step's limit grows with it

die() {
  echo "gpu_check: $*" >&2
  exit 2
}

pack_mpi() {
  micromamba create -q -y -p "$work/mpi" -c conda-forge 'openmpi>=5,<6' || die "micromamba failed."
  tar -C "$work/mpi" --exclude='*.a' --exclude='libgfortran*' --exclude=lib/ucc -cf - bin etc lib share/{openmpi,pmix,prte} |
    xz -3 -T0 >"$1" || die "could not write $1."
  echo "Packed Open MPI into $1 ($(du -m "$1" | cut -f1) MB)."
}

# What a machine with CuPy and a PyTorch for CUDA may still lack. That PyTorch has brought cuDNN.
pack() {
  mkdir -p "$1" && rm -f "$1"/{nvidia_cudnn_frontend,filelock}-*.whl || die "cannot write to $1."
  mapfile -t wanted < <(grep -ohE '(nvidia-cudnn-frontend|filelock)[=>].*' "$root/setup.cfg" | sort -u)
  "$python" -m pip download -q --no-deps --only-binary=:all: --python-version "$for_python" \
    --platform manylinux_2_28_x86_64 -d "$1" "${wanted[@]}" || die "pip could not fetch ${wanted[*]}."
  pack_mpi "$1/openmpi.tar.xz"
  echo "$1 has $(du -sm "$1" | cut -f1) MB in all; pass it to --carried."
}

use_carried() {
  "$python" -m pip install -q --no-index --no-deps --no-cache-dir --root-user-action ignore \
    --target "$work/site" "$carried"/*.whl || die "could not install the wheels in $carried."
  export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
  archive=${archive:-$carried/openmpi.tar.xz}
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
  local name=$1 limit=$(($2 * deadline / usual)) began=$SECONDS verdict=ok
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
    --pack) pack "$2" && exit ;;
    --for-python) for_python=$2 && shift ;;
    --carried) carried=$2 && shift ;;
    --mpi) archive=$2 && shift ;;
    --logs) logs=$(realpath -m "$2") && shift ;;
    --stand-in) device=stand-in ;;
    *) die "$1 is not an option; see the top of $0." ;;
  esac
  shift
done
[[ -z $carried ]] || use_carried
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
runner=("$python") report=(-m autodist) sizes=()
if [[ $device == stand-in ]]; then
  runner+=(-m tests.cuda.stand_in) report=(autodist/__main__.py)
  sizes=(--tiny --batch 2 --steps 2 --torch-device cpu)
else
  timeout 60 "$python" -c 'import autodist; autodist.ones(1, device="cuda").item()' || die "no usable GPU."
fi
# Most of the tests' time goes to compiling kernels, which takes cores.
many=("${pytest[@]}" -m 'not mpi')
if (($(nproc) >= 8)) && "$python" -c 'import xdist' 2>/dev/null; then
  many+=(-n $(($(nproc) > 16 ? 4 : $(nproc) / 4)))
fi

# torch.compile fills its cache meanwhile, so that its rows are quick when their turn comes.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$work/inductor}
for model in gpt2 resnet; do
  timeout -k 5 $((150 * deadline / usual)) "$python" scripts/benchmarks/${model}_gpu.py "${sizes[@]}" \
    --rows torch.compile --steps 1 >"$logs/$model-compiling.log" 2>&1 </dev/null &
done
# The benchmarks need the compiled dispatch, and later tests compare with the CPU's kernels.
mkdir "$work/built"
"$python" -c 'import autodist.backend.cpu._native, autodist.core._twins' 2>/dev/null ||
  step build 150 "$python" setup.py -q build_ext --build-lib "$work/built" --build-temp "$work/objects" &
step attention 150 "${many[@]}" tests/cuda/test_cudnn_attention.py -k 'gradients_are_pytorchs' &
step convolution 150 "${many[@]}" tests/cuda/test_cudnn.py -k 'gradients_are_pytorchs'
wait
cp -r "$work/built/." "$root" # as much as was built in time
# shellcheck disable=SC2086
step report 30 "$launcher" ${MPIEXEC_FLAGS:-} -n 2 "${runner[@]}" "${report[@]}"
cat "$logs/report.log"

# These have the card to themselves.
benchmark=(env AUTODIST_DEVICE=cuda "${runner[@]}")
step gpt2 90 "${benchmark[@]}" scripts/benchmarks/gpt2_gpu.py "${sizes[@]}" --profile
step resnet 60 "${benchmark[@]}" scripts/benchmarks/resnet_gpu.py "${sizes[@]}" --profile

step budget 400 "$python" scripts/benchmarks/gpu_budget.py &
transport=tests/cuda/test_transport.py
step staged 400 "${pytest[@]}" $transport -k 'not direct' &
if [[ $device == stand-in ]] || grep -q '^CUDA-aware: *yes' "$logs/report.log"; then
  step direct 400 "${pytest[@]}" $transport -k direct &
else
  not_run direct "this MPI library is not CUDA-aware; see --pack"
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
      "$python" -c "$unpooled" "${pytest[@]:3}" tests/cuda/test_{kernels,spatial_kernels}.py \
      "tests/cuda/test_cudnn_attention.py::test_attention_and_its_gradients_are_pytorchs_and_repeat[unevenly swamped-bfloat16]" &
  fi
done

step backend 400 "${many[@]}" tests/cuda -k 'not gradients_are_pytorchs' &
step vocabulary 400 "${many[@]}" tests/nn/test_{experts,long_context}.py tests/ops/test_fft.py &
step layouts 400 "${many[@]}" tests/ops/test_generated.py tests/core/test_reshard.py tests/parallel/test_plans.py \
  -k 'not (test_layout_changes_no_value or test_meta_device) or 2x2'
wait

echo
grep -hE '/s,|runs at|^(the losses|cuDNN was)' "$logs"/{gpt2,resnet,budget}.log
cat "$logs/summary.txt"
tar -C "$logs" -czf "$work/logs.tar.gz" --exclude logs.tar.gz . && mv "$work/logs.tar.gz" "$logs"
echo "$SECONDS seconds in all; the logs are in $logs."
! grep -v ' ok \|it needs a GPU' "$logs/summary.txt" >/dev/null
