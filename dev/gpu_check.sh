#!/usr/bin/env bash
# Checks and measures the CUDA backend on a real GPU, in under 8 minutes once built, and ends with a table.
# A part that fails or cannot run does not stop the others. Each part's output is kept under OUT (runs/gpu_check).
#
#   dev/gpu_check.sh                                 builds what it needs
#   dev/gpu_check.sh --bundle build/bundle.tar.gz    uses what `make bundle` packed: no compiler, MPI or network needed
#   dev/gpu_check.sh --device cpu                    a rehearsal, on small models
#   dev/gpu_check.sh --only 'speed|operation'        only the parts whose names match
set -uo pipefail

cd "$(dirname "$0")/.." || exit
device=cuda bundle="" only=.
while (($# > 0)); do
  case $1:${2:-} in
    --device:cpu | --device:cuda) device=$2 ;;
    --bundle:?*) bundle=$2 ;;
    --only:?*) only=$2 ;;
    *) sed -n '2,8s/^# \?//p' "$0" >&2; exit 2 ;;
  esac
  shift 2
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ -n $bundle ]]; then
  tar -xzf "$bundle" -C "$work" || exit 2
  programs=$work/bundle tests=$work/bundle LAUNCH=$work/bundle/mpirun
else
  make gpu-tests || exit
  programs=$PWD tests=$PWD/build/tests/gpu LAUNCH=$(sed -n 's/^LAUNCH := //p' build/config.mk)
fi
export LAUNCH TRAIN_GPT=$programs/train_gpt TEST_DEVICE=$device
# shellcheck source=scripts/launch.sh
source scripts/launch.sh
read -ra launcher <<< "$LAUNCH"
python=${PYTHON:-python3}
out=${OUT:-runs/gpu_check}
mkdir -p "$out"

# A bundle leaves NVIDIA's libraries to this machine: PyTorch's wheels first, which belong together, then the toolkit.
if [[ -n $bundle ]]; then
  wheels=$("$python" -c 'import glob, sys; print(*(d for p in sys.path for d in glob.glob(p + "/nvidia/*/lib")), sep=":")' 2> /dev/null)
  export LD_LIBRARY_PATH=${wheels:+$wheels:}/usr/local/cuda/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
gpus=$(default_ranks)
if [[ $device == cuda ]]; then
  model=(-e d12 -b 8) large=(-e d12 -b 64 -d 65536) cases=()
else
  model=(--layers 3 -t 32) large=(-b 2) cases=(tiny)
fi
small=(--device "$device" --layers 3 --heads 2 --width 128 --context 80 -b 2 -d 320 -x 2 -g 2 --val-batches 1 -n 0 -o "$work/small")

# ---- The parts. Each prints its result last, and returns 0, 1, or this for "cannot run here". ----
unavailable=77
need() { "${@:2}" > /dev/null 2>&1 || { echo "no $1"; exit $unavailable; }; }
field() { sed -n "s/.*\"$2\":\"\?\([^\",}]*\).*/\1/p" "$work/$1/metrics.jsonl" | tail -n 1; }
train() { launch "$2" --device "$device" "${model[@]}" -x 8 -v 0 -g 0 -n 0 -o "$work/$1" "${@:3}"; }

operations() {
  "$tests/ops_test" --gtest_brief=1 --gtest_filter="$device/*" &&
    OWN_ATTENTION=1 "$tests/ops_test" --gtest_brief=1 --gtest_filter="$device/*Attention*" > /dev/null
}
model_and_cudnn() { "${launcher[@]}" -np "$gpus" "$programs/test_gpt" --device "$device" | grep -v '^$' | awk '1; /^skipped/ { skipped = " cuDNN did not run." } END { print $0 skipped }'; }
engine() { "${launcher[@]}" -np $((gpus > 2 ? gpus : 2)) "$tests/engine_test" --gtest_brief=1 --gtest_filter='Engine.*Bit*:Engine.Native*:Engine.Agrees*'; }

sanitize() {
  local sanitizer precision
  sanitizer=$(command -v compute-sanitizer /usr/local/cuda/bin/compute-sanitizer | sed -n 1p)
  need compute-sanitizer test -n "$sanitizer"
  need GPU test "$device" = cuda
  # Our own kernels are the ones in question, and the libraries' would take most of the time.
  for precision in fp32 bf16-lean; do
    "$sanitizer" --tool "$1" --target-processes all --error-exitcode 1 --kernel-name kns=3gpu \
      "$TRAIN_GPT" "${small[@]}" --attention own --precision $precision || return 1
  done
}

twin() {
  need PyTorch "$python" -c 'import torch'
  "$python" dev/twin/check.py --device "$device" && echo "losses, norms and weights agree"
}

stages() {
  local ranks reduce name verdict=0 summary=""
  train base 1 -z 0 || return 1
  for ranks in $(printf '%s\n' 1 2 4 "$gpus" | sort -nu); do
    for reduce in ordered native; do
      name=$reduce$ranks
      train "$name" "$ranks" -z 3 --reduce $reduce || return 1
      if [[ $reduce == ordered ]]; then
        [[ $(field "$name" weights_hash) == "$(field base weights_hash)" ]]
      else
        awk -v a="$(field "$name" loss)" -v b="$(field base loss)" 'BEGIN { exit !(a - b < 0.01 * b && b - a < 0.01 * b) }'
      fi || { verdict=1 summary+=" DIFFERS:"; }
      summary+=$(awk -v name="$ranks $reduce" -v a="$(field "$name" tokens_per_second)" -v b="$(field base tokens_per_second)" 'BEGIN { printf " %s %.2fx,", name, a / b }')
    done
  done
  echo "speed of stage 3 over one-rank stage 0:${summary%,}"
  return $verdict
}

# NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
nccl() {
  need GPU test "$device" = cuda
  local pose=()
  # shellcheck disable=SC2016  # Each rank's shell expands these.
  ((gpus > 1)) || pose=(env NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 sh -c 'NCCL_HOSTID=host$$ exec "$0" "$@"')
  "${launcher[@]}" -np $((gpus > 1 ? gpus : 2)) "${pose[@]}" "$programs/test_gpt" --device cuda | tee "$work/nccl" && grep -q ', NCCL' "$work/nccl"
}

resume() {
  model=(--layers 3)
  train straight 1 && train resumed 2 -n 100 --stop-after 3 && train resumed 1 -n 100 --resume &&
    [[ $(field resumed weights_hash) == "$(field straight weights_hash)" ]] && echo "2 ranks, then 1: identical"
}

time_per_operation() { "$tests/bench_ops" --device "$device" "${large[@]}" | tee "$work/figures.operations" && echo "see above"; }
speed() {
  if ! "$python" -c 'import torch' 2> /dev/null; then
    model=("${large[@]}")
    train alone 1 | grep tokens/s | tail -n 1 | sed 's/^/no PyTorch to compare with; ours: /'
    return
  fi
  "$python" -u dev/twin/bench.py "${cases[@]}" --device "$device" --repeats 1 | tee "$work/figures.speed" && echo "see above"
}

# ---- Running them ----

table="" failures=0 deadline=$((SECONDS + 465))

# part NAME SECONDS FUNCTION [ARGUMENT]
part() {
  [[ $1 =~ $only ]] || return 0
  local log=$out/${1//[^a-zA-Z0-9]/_}.log start=$SECONDS end=$((SECONDS + $2 < deadline ? SECONDS + $2 : deadline)) job verdict
  echo "== $1"
  set -m  # Gives the part a process group of its own, so that all of it can be stopped.
  "${@:3}" > "$log" 2>&1 < /dev/null &
  job=$!
  set +m
  while kill -0 $job 2> /dev/null && ((SECONDS < end)); do sleep 0.2; done
  if kill -KILL -- -$job 2> /dev/null && ((SECONDS >= end)); then echo "out of time" >> "$log"; fi
  wait $job 2> /dev/null
  case $? in
    0) verdict=ok ;;
    "$unavailable") verdict=skipped ;;
    *) verdict=FAILED failures=$((failures + 1)); tail -n 15 "$log" ;;
  esac
  table+=$(printf '%-24s %-8s %4s s  %s' "$1" $verdict $((SECONDS - start)) "$(tail -n 1 "$log")")$'\n'
}

part "operations" 60 operations
part "model, cuDNN, sharding" 60 model_and_cudnn
part "engine" 40 engine
part "stage 3 against stage 0" 120 stages
part "NCCL" 45 nccl
part "resume" 30 resume
part "PyTorch twin" 90 twin
part "memcheck" 40 sanitize memcheck
part "racecheck" 40 sanitize racecheck
part "time per operation" 40 time_per_operation
part "speed" 465 speed

{
  cat "$work"/figures.* 2> /dev/null
  echo
  if [[ $device == cuda ]]; then nvidia-smi --query-gpu=name,driver_version --format=csv,noheader; else echo "A rehearsal on the CPU"; fi
  printf '%s' "$table"
} | tee "$out/summary.txt"
((failures == 0))
