#!/usr/bin/env bash
# Builds offline, then runs the tests, the sanitizer and the benchmarks on a real card.
#
#   bench/validate_gpu.sh [FOLDER [STEP...]]
#
# The report and results go to FOLDER (default: out/gpu). Name steps to run only those: build,
# check, tests, processes, sanitizer, kernels, model, convergence. docs/testing.md lists what must
# be installed. FASHION_MNIST names the data's folder, and KERNELS_FLAGS goes to kernels.py.
set -uo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../out/gpu}")
steps=("${@:2}")
((${#steps[@]})) || steps=(build check tests processes sanitizer kernels model convergence)
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
pytest=("$python" -m pytest -q -p no:cacheprovider)
torchrun=("$python" -m torch.distributed.run --nproc-per-node 2)
readonly SKIPPED=77

cards=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit
((cards)) || { echo "validate_gpu.sh: torch sees no GPU" >&2; exit 2; }

step_build() { "$python" -m pip install --no-build-isolation --no-deps --no-index -e .; }

# The self-check passes when PyTorch serves the card, which here is a failure.
step_check() {
  "$python" -m bnkernels && "$python" -c 'import bnkernels; print(bnkernels.explain((8, 8), device="cuda"))'
}

step_tests() { BNKERNELS_TEST_HUGE=1 "${pytest[@]}" -k 'cuda or real_gpu'; }

step_processes() {
  ((cards >= 2)) || { echo "NCCL and RCCL need two cards"; return $SKIPPED; }
  "${pytest[@]}" tests/test_sync.py -k nccl && "${torchrun[@]}" bench/sync.py --device cuda --out "$out"
}

step_sanitizer() {
  command -v compute-sanitizer || { echo "there is no compute-sanitizer"; return $SKIPPED; }
  for tool in memcheck racecheck synccheck; do
    # Without torch's cache each tensor is an allocation of its own, whose end the tool can see.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=batch_norm "${pytest[@]}" -k 'cuda and (any_valid_plan or past_the_end or misaligned)' || return
  done
}

# shellcheck disable=SC2086
step_kernels() { "$python" bench/kernels.py --device cuda --milliseconds 50 --out "$out" ${KERNELS_FLAGS:-}; }

step_model() { "$python" bench/model.py --device cuda --autocast --seconds 3 --out "$out"; }

step_convergence() {
  local data=${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
  [[ -d $data ]] || { echo "there is no $data"; return $SKIPPED; }
  "$python" bench/convergence.py --device cuda --data "$data" --out "$out"
}

validate() {
  local failed=0 verdicts=()
  "$python" -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)'
  for step in "${steps[@]}"; do
    echo "== $step"
    "step_$step"
    case $? in
      0) verdicts+=("$step: passed") ;;
      "$SKIPPED") verdicts+=("$step: SKIPPED") ;;
      *) verdicts+=("$step: FAILED") failed=1; [[ $step != build ]] || break ;;
    esac
  done
  printf '%s\n' "== summary" "${verdicts[@]}"
  return $failed
}

mkdir -p "$out"
validate 2>&1 | tee "$out/report.txt"
