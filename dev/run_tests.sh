#!/usr/bin/env bash
# Starts the test programs that make has built, shows the output of those that fail, and adds up the results.
# Usage, through make: dev/run_tests.sh quick|cpu|emulated|cudnn|frontend|ptx|no-emulator...
set -uo pipefail

tests=$(cd "$BUILD/tests" && pwd)
read -ra launch <<< "$LAUNCH"
BUILT_TRAIN_GPT=$(cd "$BIN" && pwd)/train_gpt
export LAUNCH BUILT_TRAIN_GPT FAULTS=$tests/faults.so
export GTEST_COLOR=no  # Open MPI gives its ranks a terminal, and colours would hide the counts.
log=$tests/last.log
passed=0 failed=0
ordering_tests='Engine.*Bit*:Engine.NativeTraining*'

# check NAME COMMAND...
check() {
  local name=$1 start=$SECONDS count
  shift
  # GoogleTest is content with a filter that matches no test.
  if "$@" > "$log" 2>&1 < /dev/null && ! grep -qE '^(\[  PASSED  \] 0 tests|0 passed)' "$log"; then
    count=$(sed -nE 's/^(\[  PASSED  \] ([0-9]+) test.*|([0-9]+) passed, 0 failed)$/\2\3/p' "$log" | sed -n 1p)
    passed=$((passed + ${count:-1}))
    printf 'ok      %-66s %3s in %3s s\n' "$name" "${count:-1}" $((SECONDS - start))
    grep -E '^(skipped |\[  SKIPPED \] [0-9]+ test)' "$log" | sort -u
  else
    failed=$((failed + 1))
    cat "$log"
    echo "FAILED  $name"
  fi
}

on() { "${launch[@]}" -np "$@"; }
refused() {
  local said
  ! said=$("${@:2}" 2>&1) && grep -q "$1" <<< "$said"
}

quick() {
  check "operations, data, plans and readers" "$tests/unit_test" --gtest_filter='-cuda/*'
  check "engine on 3 ranks" on 3 "$tests/engine_test" --gtest_filter='Engine.*'
  TRAIN_GPT=$tests/train_gpt check "processes" "$tests/process_test" \
    --gtest_filter='Training.Matches*:Training.Ranks*:Training.Export*:Training.ThePlan*:Resume.OnAny*:Resume.Format*:BadInput.Flags*'
}

cpu() {
  check "test_gpt on 8 ranks" on 8 "$BIN/test_gpt"
  check "operations, data, plans and readers" "$tests/unit_test" --gtest_filter='-cuda/*'
  for ranks in 3 8; do check "engine on $ranks ranks" on $ranks "$tests/engine_test" --gtest_filter='Engine.*'; done
  check "packed conversations on 2 ranks" on 2 "$tests/engine_test" --gtest_filter='*/Packing.*'
  check "the same bits on 1 to 9 ranks" on 9 "$tests/engine_test" --gtest_filter='SameBits.*'
  # UCX's memory hooks crash under ThreadSanitizer, which also needs addresses that are not randomised.
  UCX_MEM_EVENTS=no TSAN_OPTIONS="ignore_noninstrumented_modules=1 detect_deadlocks=0" check "engine under ThreadSanitizer" \
    on 2 setarch "$(uname -m)" -R "$tests/engine_test_tsan" --gtest_filter="$ordering_tests"
  local others='-Hosts.*:Emulated.*'
  for suite in 'Training.*:Memory.*:Llama.*' 'BadInput.*:Outputs.*' 'Resume.*:Damage.*' 'Fault.*' 'Divergence.*' 'Actions.*'; do
    TRAIN_GPT=$tests/train_gpt check "processes: ${suite//.\*/}" "$tests/process_test" --gtest_filter="$suite"
    others+=:$suite
  done
  FAULT_SLOW=20 TRAIN_GPT=$tests/train_gpt check "processes: kills, signals and full disks, with slowed saves" "$tests/process_test" \
    --gtest_filter='Fault.ASignalAtOne*:Fault.SIGUSR1*:Fault.ADead*:Fault.*Failed*:Fault.AToken*:Fault.*NotFinite*:Resume.*Kill*'
  TRAIN_GPT=$tests/train_gpt check "processes: all the others" "$tests/process_test" --gtest_filter="$others"
  if reason=$(dev/hosts.sh available 2>&1); then
    TRAIN_GPT=$tests/train_gpt check "processes: across two hosts" "$tests/process_test" --gtest_filter='Hosts.*'
  else
    echo "skipped jobs across two hosts: $reason"
  fi
  check "the build's scripts" dev/tests/build_test.sh
}

emulated() {
  local emulated=$tests/emulated
  local -x TEST_DEVICE=cuda EMULATOR_GPUS=3
  EMULATOR_GPUS=1 check "emulator: itself" "$emulated/emulator_test"
  check "emulator: its NCCL" on 2 "$emulated/nccl_test"
  for difference in operation count type direction; do
    check "emulator: ranks that disagree on $difference" refused "emulator: ranks disagree" on 2 "$emulated/nccl_test" --disagree $difference
  done
  # The seed picks the stream that runs first: compute, communication, or either at random.
  for seed in 0 1 2; do EMULATOR_SEED=$seed check "emulated: operations, seed $seed" "$emulated/ops_test"; done
  for machine in "90 92900" "100 91900"; do
    EMULATOR_CAPABILITY=${machine% *} EMULATOR_CUDNN=${machine#* } check "emulated: attention, capability and cuDNN $machine" \
      "$emulated/ops_test" --gtest_filter='cuda/*Attention*'
  done
  OWN_ATTENTION=1 check "emulated: our own attention" "$emulated/ops_test" --gtest_filter='cuda/*Attention*'
  EMULATOR_SEED=2 check "emulated: engine on 3 GPUs, seed 2" on 3 "$emulated/engine_test" --gtest_filter='Engine.*'
  for job in "2 2 0" "2 2 1" "1 1 1" "2 1 5"; do
    read -r ranks gpus seed <<< "$job"
    EMULATOR_GPUS=$gpus EMULATOR_SEED=$seed check "emulated: engine with ranks $ranks, GPUs $gpus, seed $seed" \
      on "$ranks" "$emulated/engine_test" --gtest_filter="$ordering_tests"
  done
  EMULATOR_SEED=2 check "emulated: packed conversations" on 2 "$emulated/engine_test" --gtest_filter='*/Packing.*'
  check "emulated: launches at real sizes" on 2 "$emulated/engine_test" --gtest_filter='RealSizes.*'
  check "emulated: test_gpt" on 2 "$emulated/test_gpt" --device cuda --seq-len 16
  TRAIN_GPT=$emulated/train_gpt check "emulated: processes" "$tests/process_test" --gtest_filter='Emulated.*'
}

with_driver() { LD_LIBRARY_PATH=$tests/driver:${LD_LIBRARY_PATH:-} "$@"; }

# Atomics on floats add in any order. Those on integers must be found, or the search itself is broken.
has_no_float_atomics() {
  local atomic='\b(atom|red|multimem\.red)(\.[a-z0-9:_]+)*\.'
  grep -qE "${atomic}u64" "$BUILD"/kernels/cuda/*.ptx && ! grep -E "${atomic}b?f(16|32|64)" "$BUILD"/kernels/cuda/*.ptx
}

for suite in "$@"; do
  case $suite in
    quick) quick ;;
    cpu) cpu ;;
    emulated) emulated ;;
    cudnn) check "cuDNN builds our graphs for described cards" with_driver "$tests/cudnn_test" ;;
    frontend) check "our cuDNN kernels are the frontend's" with_driver "$tests/cudnn_frontend_test" ;;
    ptx) check "our PTX has no floating-point atomics" has_no_float_atomics ;;
    no-emulator) echo "skipped the CUDA backend: its emulator needs a build with the headers of CUDA, NCCL and cuDNN" ;;
    *) echo "FAILED  there is no suite $suite" && failed=$((failed + 1)) ;;
  esac
done
echo "$passed passed, $failed failed"
((failed == 0))
