#!/usr/bin/env bash
# Builds offline, then runs the tests, the sanitizer and the benchmarks on a real card.
#
#   bench/validate_gpu.sh [--rehearse] [FOLDER [STEP...]]
#
# The results go to FOLDER (default: out/gpu) as they come, and each run adds to the report there.
# Name steps to run only those.
# With --rehearse the CPU stands in for the card, which tries this script and nothing else.
# docs/testing.md describes the steps and the variables.
set -uo pipefail
rehearse=
[[ ${1:-} != --rehearse ]] || { rehearse=1; shift; }
out=$(realpath -m "${1:-$(dirname "$0")/../out/gpu}")
steps=("${@:2}")
all=(build check tests short sanitizer huge processes float16 bfloat16 float32 kinds
  model diffusion memory convergence)
((${#steps[@]})) || steps=("${all[@]}")
cd "$(dirname "$0")/.." || exit

# Seconds. The build and any one step fit in ten minutes, and so do the first three.
declare -A limits=([build]=170 [check]=50 [tests]=360 [short]=120 [sanitizer]=400 [huge]=120
  [processes]=300 [float16]=400 [bfloat16]=400 [float32]=400 [kinds]=400 [model]=400
  [diffusion]=400 [memory]=400 [convergence]=400)
readonly SKIPPED=77 TIMED_OUT=124 KILLED=137
for step in "${steps[@]}"; do
  [[ ${limits[$step]:-} ]] || { echo "validate_gpu.sh: '$step' is none of: ${all[*]}" >&2; exit 2; }
done

export PYTHONUNBUFFERED=1
python=${PYTHON:-python}
pytest=("$python" -m pytest -p no:cacheprovider -m '' --tb-at-once)
if [[ $rehearse ]]; then
  device=cpu cards=2 vendor=cuda architecture=9.0 name="a rehearsal on the CPU"
else
  device=cuda
  facts=$("$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("validate_gpu.sh: torch sees no GPU; --rehearse runs without one")
card = torch.cuda.get_device_properties(0)
built = ("hip", card.gcnArchName.split(":")[0]) if torch.version.hip else ("cuda", f"{card.major}.{card.minor}")
print(torch.cuda.device_count(), *built, card.name, "with torch", torch.__version__)') || exit 2
  read -r cards vendor architecture name <<< "$facts"
fi

# Runs a command for what is left of the step's time.
limited() { timeout --kill-after 5 "$((deadline > SECONDS ? deadline - SECONDS : 1))" "$@"; }

# The name of the tests' back end for the card.
backend() {
  [[ $rehearse ]] || { echo cuda; return; }
  "$python" -c 'from bnkernels._runtime import native; print(native.AVAILABLE_INSTRUCTION_SETS[-1])'
}

step_build() {
  BNKERNELS_GPU=$vendor TORCH_CUDA_ARCH_LIST=$architecture PYTORCH_ROCM_ARCH=$architecture \
    limited "$python" -m pip install --no-build-isolation --no-deps --no-index -e .
}

# The self-check passes when PyTorch serves the card. `explain` fails then.
step_check() {
  local required=--require-gpu
  [[ $device == cpu ]] && required=
  limited "$python" -m bnkernels $required
}

# The most telling first: every pattern, then streams and graphs, odd plans, and the rest.
step_tests() {
  local first=(kernels/test_kernels runtime/test_{cuda_runtime,plans} kernels/test_{epilogue,segments,groups,masks,activations,numerics}) files
  files=$({ printf 'tests/%s.py\n' "${first[@]}"; ls tests/*/test_*.py; } | awk '!seen[$0]++')
  # shellcheck disable=SC2086
  limited "${pytest[@]}" -v --tb=short -k "$(backend)" $files
}

# A few shapes: each pattern, each variant, a tiny one and a large one.
step_short() {
  limited "$python" bench/kernels.py 32,64,56,56 32,256,14,14 32,2048,7,7 1024,2,1,1 1024,256,3,3 \
    32,96,35,35 256,64,56,56 --dtypes float16 --jobs backward forward relu \
    --device "$device" --milliseconds 30 --out "$out/short"
}

step_sanitizer() {
  [[ ! $rehearse ]] || { echo "compute-sanitizer needs a card"; return $SKIPPED; }
  command -v compute-sanitizer || { echo "there is no compute-sanitizer"; return $SKIPPED; }
  for tool in memcheck racecheck synccheck; do
    # Without torch's cache each tensor is an allocation of its own, whose end the tool can see.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=batch_norm "${pytest[@]}" -q \
      -k 'cuda and (any_valid_plan or past_the_end or misaligned)' || return
  done
}

step_huge() { BNKERNELS_TEST_HUGE=1 limited "${pytest[@]}" -v -k "$(backend) and billion"; }

step_processes() {
  ((cards >= 2)) || { echo "NCCL and RCCL need two cards"; return $SKIPPED; }
  limited "${pytest[@]}" -v -k nccl &&
    limited "$python" -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 \
      bench/sync.py --device "$device" --out "$out"
}

# The suite of batch norms, in the type that the step is named for.
layers() {
  # shellcheck disable=SC2086
  limited "$python" bench/kernels.py --device "$device" --dtypes "$step" --milliseconds 20 \
    --out "$out/$step" "$@" ${KERNELS_FLAGS:-}
}
step_float16() { layers; }
step_bfloat16() { layers; }
step_float32() { layers --map; }

step_kinds() {
  for kind in group instance masked; do
    limited "$python" bench/kernels.py --device "$device" --kind $kind --milliseconds 20 \
      --out "$out/$kind" || return
  done
}

models() {
  limited "$python" bench/model.py --device "$device" --autocast --seconds 1 --out "$out/$step" \
    --networks mobilenet_v2 efficientnet_b0 densenet121 resnet50 "$@" ${rehearse:+--batch 2 --size 64}
}
step_model() { models --jobs training inference host; }
step_diffusion() { models --jobs training --networks vae ddpm unet3d --batch 2; }
step_memory() { models --jobs memory --layouts nhwc --batch 256; }

step_convergence() {
  local data=${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
  [[ -d $data ]] || { echo "there is no $data"; return $SKIPPED; }
  limited "$python" bench/convergence.py --device "$device" --data "$data" --out "$out" \
    ${rehearse:+--quick}
}

validate() {
  local failed=0 verdicts=() began verdict
  echo "==== $name, $(date -u +'%F %T') UTC"
  for step in "${steps[@]}"; do
    echo "== $step"
    began=$SECONDS deadline=$((SECONDS + limits[$step] * ${TIME_FACTOR:-1}))
    "step_$step"
    case $? in
      0) verdict=passed ;;
      "$SKIPPED") verdict=SKIPPED ;;
      "$TIMED_OUT" | "$KILLED") verdict="CUT SHORT" failed=1 ;;
      *) verdict=FAILED failed=1 ;;
    esac
    verdicts+=("$step: $verdict after $((SECONDS - began)) s")
    echo "== ${verdicts[-1]}"
    [[ $step != build || $verdict == passed ]] || break
  done
  printf '%s\n' "== summary" "${verdicts[@]}"
  return $failed
}

mkdir -p "$out"
validate 2>&1 | tee -a "$out/report.txt"
