#!/usr/bin/env bash
# Starts the test programs that make has built, several at a time, shows the output of those that fail, and adds up the
# results. Each check has a log of its own under build/tests/logs. JOBS says how many run at once.
# Usage, through make: dev/tests/run.sh quick|cpu|emulated|cudnn|frontend|ptx|no-emulator...
set -uo pipefail

tests=$(cd "$BUILD/tests" && pwd)
read -ra launch <<< "$LAUNCH"
BUILT_TRAIN_GPT=$(cd "$BIN" && pwd)/train_gpt
export LAUNCH BUILT_TRAIN_GPT FAULTS=$tests/faults.so AMX_STAND_IN=$tests/amx_stand_in.so
export GTEST_COLOR=no  # Open MPI gives its ranks a terminal, and colours would hide the counts.
logs=$tests/logs/$1
rm -rf "$logs" && mkdir -p "$logs" || exit
# Many checks wait for a signal or a time-out, so one more than there are cores keeps those busy.
most_jobs=${JOBS:-$(($(nproc 2> /dev/null || getconf _NPROCESSORS_ONLN) + 1))}
started=0
ordering_tests='Engine.*Bit*:Engine.NativeTraining*'

# run_check NAME COMMAND...: a check that passes leaves its number of tests in a file.
run_check() {
  local name=$1 log=$logs/${1//[^a-zA-Z0-9]/_} start=$SECONDS count TIMEFORMAT='%U %S'
  # GoogleTest is content with a filter that matches no test.
  if { time "${@:2}" > "$log.log" 2>&1 < /dev/null; } 2> "$log.time" && ! grep -qE '^(\[  PASSED  \] 0 tests|0 passed)' "$log.log"; then
    count=$(sed -nE 's/^(\[  PASSED  \] ([0-9]+) test.*|([0-9]+) passed, 0 failed)$/\2\3/p' "$log.log" | sed -n 1p)
    echo "${count:-1}" > "$log.passed"
    printf 'ok      %-66s %3s in %3s s, %3s s of CPU\n' "$name" "${count:-1}" $((SECONDS - start)) \
      "$(awk 'END { printf "%.0f", $1 + $2 }' "$log.time")"
    grep -E '^(skipped |\[  SKIPPED \] [0-9]+ test)' "$log.log" | sort -u
  else
    printf '%s\nFAILED  %s\n' "$(cat "$log.log")" "$name"
  fi
}

# check NAME COMMAND...: starts it, once fewer than $most_jobs are running.
check() {
  while (($(jobs -rp | wc -l) >= most_jobs)); do wait -n 2> /dev/null || sleep 0.1; done
  started=$((started + 1))
  # A shell makes what it starts in the background ignore Ctrl-C, unless that resets it.
  (trap - INT QUIT && run_check "$@") &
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
    --gtest_filter='Training.Matches*:Training.Ranks*:Training.Export*:Planning.ItLooks*:Resume.OnAny*:Resume.Format*:BadInput.Flags*'
}

# In each suite the longest checks come first, so that no core idles at the end.
cpu() {
  local -x TRAIN_GPT=$tests/train_gpt
  local others='-Hosts*:Emulated.*'
  for suite in 'Readme.*' 'Fault.*' 'Training.*:Memory.*:Llama.*' 'BadInput.*:Outputs.*' 'Resume.*:Damage.*' 'Divergence.*' 'Actions.*'; do
    check "processes: ${suite//.\*/}" "$tests/process_test" --gtest_filter="$suite"
    others+=:$suite
  done
  check "processes: all the others" "$tests/process_test" --gtest_filter="$others"
  FAULT_SLOW=20 check "processes: kills, signals and full disks, with slowed saves" "$tests/process_test" \
    --gtest_filter='Fault.ASignalAtOne*:Fault.SIGUSR1*:Fault.ADead*:Fault.*Failed*:Fault.AToken*:Fault.*NotFinite*:Resume.*Kill*'
  if reason=$(dev/tests/hosts.sh available 2>&1); then
    check "processes: across two hosts" "$tests/process_test" --gtest_filter='Hosts*'
  else
    echo "skipped jobs across two hosts: $reason"
  fi
  check "the same bits on 1 to 9 ranks" on 9 "$tests/engine_test" --gtest_filter='SameBits.*'
  check "the build's scripts" dev/tests/build/run.sh
  check "operations, data, plans and readers" "$tests/unit_test" --gtest_filter='-cuda/*'
  if [[ -f $AMX_STAND_IN ]]; then
    check "operations on AMX, or on its stand-in" env LD_PRELOAD="$AMX_STAND_IN" EXPECT_AMX=1 "$tests/unit_test" \
      --gtest_filter='Bf16Product.*:cpu/*Linear*:cpu/*Multiply*:cpu/*Attention*'
  fi
  # UCX's memory hooks crash under ThreadSanitizer, which also needs addresses that are not randomised.
  UCX_MEM_EVENTS=no TSAN_OPTIONS="ignore_noninstrumented_modules=1 detect_deadlocks=0" check "engine under ThreadSanitizer" \
    on 2 setarch "$(uname -m)" -R "$tests/engine_test_tsan" --gtest_filter="$ordering_tests"
  check "test_gpt on 8 ranks" on 8 "$BIN/test_gpt"
  for ranks in 8 3; do check "engine on $ranks ranks" on $ranks "$tests/engine_test" --gtest_filter='Engine.*'; done
  for ranks in 6 2; do check "hybrid sharding on $ranks ranks" on $ranks "$tests/engine_test" --gtest_filter='Hybrid.*'; done
  check "packed conversations on 2 ranks" on 2 "$tests/engine_test" --gtest_filter='*/Packing.*'
}

# The seed picks the stream that runs first: compute, communication, or either at random.
emulated() {
  local emulated=$tests/emulated
  local -x TEST_DEVICE=cuda EMULATOR_GPUS=3
  TRAIN_GPT=$emulated/train_gpt check "emulated: processes" "$tests/process_test" --gtest_filter='Emulated.*'
  EMULATOR_SEED=2 check "emulated: engine on 3 GPUs, seed 2" on 3 "$emulated/engine_test" --gtest_filter='Engine.*'
  EMULATOR_GPUS=4 EMULATOR_SEED=2 check "emulated: hybrid sharding on 4 GPUs" on 4 "$emulated/engine_test" --gtest_filter='Hybrid.So*:Hybrid.Both*'
  check "emulated: test_gpt" on 2 "$emulated/test_gpt" --device cuda --seq-len 16
  for job in "2 2 0" "2 2 1" "1 1 1" "2 1 5"; do
    read -r ranks gpus seed <<< "$job"
    EMULATOR_GPUS=$gpus EMULATOR_SEED=$seed check "emulated: engine with ranks $ranks, GPUs $gpus, seed $seed" \
      on "$ranks" "$emulated/engine_test" --gtest_filter="$ordering_tests"
  done
  for seed in 0 1 2; do
    EMULATOR_SEED=$seed check "emulated: operations, seed $seed" "$emulated/ops_test" --gtest_filter='-cpu/*'
  done
  check "the CPU's operations under UBSan" "$emulated/ops_test" --gtest_filter='cpu/*'
  EMULATOR_SEED=2 check "emulated: packed conversations" on 2 "$emulated/engine_test" --gtest_filter='*/Packing.*'
  for machine in "90 92900" "100 91900" "100 92900"; do
    EMULATOR_CAPABILITY=${machine% *} EMULATOR_CUDNN=${machine#* } check "emulated: attention, capability and cuDNN $machine" \
      "$emulated/ops_test" --gtest_filter='cuda/*Attention*'
  done
  OWN_ATTENTION=1 check "emulated: our own attention" "$emulated/ops_test" --gtest_filter='cuda/*Attention*'
  check "emulated: launches at real sizes" on 2 "$emulated/engine_test" --gtest_filter='RealSizes.*'
  EMULATOR_GPUS=1 check "emulator: itself" "$emulated/emulator_test"
  check "emulator: its NCCL" on 2 "$emulated/nccl_test"
  for difference in operation count type direction order; do
    check "emulator: ranks that disagree on $difference" refused "emulator: ranks disagree" on 2 "$emulated/nccl_test" --disagree $difference
  done
}

with_driver() { LD_LIBRARY_PATH=$tests/driver:${LD_LIBRARY_PATH:-} "$@"; }

# Atomics on floats add in any order. Those on integers must be found, or the search itself is broken.
has_no_float_atomics() {
  local atomic='\b(atom|red|multimem\.red)(\.[a-z0-9:_]+)*\.'
  grep -qE "${atomic}u64" "$BUILD"/kernels/cuda/kernels.ptx && ! grep -E "${atomic}b?f(16|32|64)" "$BUILD"/kernels/cuda/kernels.ptx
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
    *) check "the suite $suite, which does not exist" false ;;
  esac
done
wait
read -r checks passed < <(cat "$logs"/*.passed 2> /dev/null | awk '{ sum += $1 } END { print NR, sum + 0 }')
failed=$((started - checks))
echo "$passed passed, $failed failed"
((failed == 0))
