# shellcheck shell=bash disable=SC2154  # dev/gpu_check.sh sets the variables that are not set here.
# What dev/gpu_check.sh checks and measures. Each part is a function that runs in a shell of its own. It prints its
# result last, and returns 0, 1, or $unavailable for "cannot run here".

unavailable=77 too_large=78
gpus=$(default_ranks)
every_run=(--device "$device")
data=$text  # What the runs train on. If it is empty, they take the built-in text.
# A rehearsal's models are too small to gain from threads, which only wait for each other on a busy machine.
[[ $device == cuda ]] || every_run+=(--threads 1)

# ---- Sizes ----

if [[ $device == cuda ]]; then
  # The speeds are measured at the first of these sizes that fits the card.
  gpt2_sizes=("-e d12 -t 1024 -b "{64,32,16,8,4,2,1} "-e d6 -t 1024 -b 1")
  llama_sizes=("-e llama:1b -t 2048 -b "{4,2,1})
  # Recomputing costs nearly half as much again with LoRA, so it is the last resort. A 24 GB card needs it.
  lora_sizes=("-e llama:8b -t 2048 -b "{4,2,1,"1 --recompute block"}" --lora-rank 16")
  timed_steps=30 peer_cases=()
  # Four ranks of d12 may have to share one card.
  model=(-e d6 -b 2) rank_counts=(1 2)
  if [[ $(nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits 2>&1 | sort -n | head -n 1) =~ ^[0-9]+$ ]] &&
    ((BASH_REMATCH[0] > 30000)); then
    model=(-e d12 -b 8) rank_counts=(1 2 4)
  fi
  # The CPU has to take these steps too, so they are short.
  for_both=("${model[@]:0:2}" -b 1 -t 256 -d 256 -l 1e-4)
  llama_model=(-e llama:tiny)
  # Llama 8B's heads, at a length that needs attention's long form.
  long_sizes=("-e llama:tiny -t 32768 -b 1 --context 32768 --layers 2 --heads 32 --kv-heads 8 --width 4096")
  longest=65536 packed_length=2048
else
  gpt2_sizes=("-e tiny -t 128 -b 2") llama_sizes=("-e llama:tiny -t 32 -b 2 --vocab 256")
  lora_sizes=("-e llama:tiny -t 32 -b 2 --lora-rank 16")
  timed_steps=4 peer_cases=(tiny --eager)
  model=(--layers 3 -t 32 -b 1) rank_counts=(1 2 4)
  for_both=(--layers 3 -b 1 -t 64 -d 64)
  llama_model=(-e llama:tiny -t 32 -b 1)
  long_sizes=("-e llama:tiny -t 256 -b 1 --context 256 --layers 2")
  longest=1024 packed_length=32
fi

# ---- Helpers ----

need() { "${@:2}" > /dev/null 2>&1 || { echo "no $1"; exit $unavailable; }; }

# figure QUESTION ARGUMENT...: dev/gpu/figures.py has the questions.
figure() { "$python" dev/gpu/figures.py "$@"; }

# refusal STATUS RANKS FLAG...: returns that status, or $too_large if the plan shows that memory was the cause.
refusal() {
  (($1 == 2)) && figure is_too_large <<< "$(launch 1 "${@:3}" --plan --json --ranks "$2" 2> /dev/null)" 2> /dev/null &&
    return $too_large
  return "$1"
}

# train RUN RANKS FLAG...: a short run of $model. A flag that is given twice takes its last value.
train() {
  local flags=("${every_run[@]}" ${data:+-i "$data"} -x 8 -v 0 -g 0 -n 0 "${model[@]}" "${@:3}")
  launch "$2" "${flags[@]}" -o "$runs/$1" || refusal $? "$2" "${flags[@]}"
}
hash_of() { figure weights_hash "$runs/$1"; }
same_hash() { [[ -n $(hash_of "$1") && $(hash_of "$1") == "$(hash_of "$2")" ]]; }
# use_packed_rows LENGTH: the rest of the part trains on rows of several conversations each.
use_packed_rows() {
  data=$work/packed-$1.bin
  "$python" dev/gpu/packed_rows.py "${text:-data/sample.txt}" "$1" "$data" || exit 1
}
# losses_agree RUN REFERENCE PERCENT
losses_agree() { figure losses_agree "$runs/$1" "$runs/$2" "$3"; }

# at_largest_size COMMAND RANKS SIZE...: runs the command with each $size as $model, one micro-batch a rank in a step,
# until one is not refused for lack of memory. A refusal comes at once, before anything is allocated.
at_largest_size() {
  local status
  for size in "${@:3}"; do
    read -ra model <<< "$size"
    model+=(-d $((model[3] * model[5] * $2)))
    "$1" "$2" 2>&1 | tee "$work/attempt"
    status=${PIPESTATUS[0]}
    ((status == too_large)) || return "$status"
  done
  echo "too little free memory, even for $size"
  exit $unavailable
}

# ---- Speed ----

timed_name() { echo "timed-${model[1]/:/-}-b${model[5]}-on-$1${variant:-}"; }
timed_run() { train "$(timed_name "$1")" "$1" -x "$timed_steps" -z 3; }

# our_speed RANKS SIZE...
our_speed() {
  at_largest_size timed_run "$@" || return 1
  printf '%s: ' "$size"
  figure speed "$runs/$(timed_name "$1")"
}
llama_speed() { our_speed 1 "${llama_sizes[@]}"; }
lora_speed() { variant=-lora our_speed 1 "${lora_sizes[@]}"; }
quantized_speed() { variant=-nf4 our_speed 1 "${lora_sizes[@]/%/ --quantize nf4}"; }
packed_speed() {
  use_packed_rows "$packed_length"
  variant=-packed our_speed 1 "${llama_sizes[@]}"
}

bench_ops() {
  local flags=("${every_run[@]}" ${data:+-i "$data"} "${model[@]}")
  "$tests/bench_ops" "${flags[@]}" || refusal $? 1 "${flags[@]}"
}
time_per_operation() {
  at_largest_size bench_ops 1 "${gpt2_sizes[@]}" || return 1
  { echo "Time per operation, $size"; cat "$work/attempt"; } > "$work/figures.operations"
  # train_gpt knows the rated peak of only some cards, but any card can be held against its own best matmul.
  local run rate
  run=$runs/$(timed_name 1) rate=$(awk '$1 == "matmul" { print $2 }' "$work/attempt")
  [[ -n $rate ]] || { echo "the table has no matmul rate"; return 1; }
  if [[ ! -f $run/metrics.jsonl ]]; then echo "see the table" && return; fi
  printf 'see the table; MFU against the measured matmul rate is '
  figure mfu_against "$run" "$rate"
}

peer_speed() {
  need "PyTorch to compare with" "$python" -c 'import torch'
  "$python" -u dev/bench/bench.py "${peer_cases[@]}" --device "$device" --repeats 1 | tee "$work/figures.speed" && echo "see the table"
}

# ---- Whole runs against each other ----

two_runs() {
  train first 1 -z 3 && train second 1 -z 3 || return 1
  echo "${model[*]}: $(hash_of first) and $(hash_of second)"
  same_hash first second
}

# Races between a kernel's blocks may show only when there are enough of them to fill the card. Both runs have their
# step's one micro-batch on one rank.
two_stages() { train "$name-0" 1 -x 4 -z 0 && train "$name-3" 1 -x 4 -z 3; }
# same_bits_at_full_size NAME SIZE...
same_bits_at_full_size() {
  local name=$1
  at_largest_size two_stages 1 "${@:2}" || return 1
  echo "${model[*]:0:6}: $(hash_of "$name-0") and $(hash_of "$name-3")"
  same_hash "$name-0" "$name-3"
}

# follows_cpu NAME FLAG...
follows_cpu() {
  local learned verdict
  model=("${@:2}")
  train "$1" 1 --precision bf16 && train "$1-on-cpu" 1 --device cpu --precision fp32 || return 1
  # Two runs that learn nothing would agree as well.
  learned=$(figure has_learned "$runs/$1")
  verdict=$?
  printf 'bf16 %s; ' "$learned"
  losses_agree "$1" "$1-on-cpu" 2 && return "$verdict"
}

# A resume that takes no step prints the hash of what it loaded, which must be the hash of what was saved.
checkpoint_moves() {
  local here=(--precision bf16) there=(--device cpu --precision fp32) saved
  model=("${for_both[@]}" -x 6)
  train unmoved 1 "${here[@]}" || return 1
  model+=(-n 100 --keep 1 --resume)
  train moved 1 "${here[@]}" --stop-after 2 && saved=$(hash_of moved) && train moved 1 "${there[@]}" --stop-after 2 || return 1
  [[ -n $saved && $(hash_of moved) == "$saved" ]] || { echo "the CPU loaded other weights than were saved"; return 1; }
  train moved 1 "${there[@]}" --stop-after 4 && saved=$(hash_of moved) && train moved 1 "${here[@]}" --stop-after 4 || return 1
  [[ -n $saved && $(hash_of moved) == "$saved" ]] || { echo "$device loaded other weights than the CPU saved"; return 1; }
  train moved 1 "${here[@]}" || return 1
  printf 'same hash after each move; '
  losses_agree moved unmoved 2
}

stages() {
  local ranks reduce name verdict=0 summary=""
  train base 1 -z 0 || return 1
  for ranks in $(printf '%s\n' "${rank_counts[@]}" "$gpus" | sort -nu); do
    for reduce in ordered native; do
      name=$reduce$ranks
      train "$name" "$ranks" -z 3 --reduce $reduce || return 1
      if [[ $reduce == ordered ]]; then
        same_hash "$name" base
      else
        figure last_losses_agree "$runs/$name" "$runs/base" 1
      fi || { verdict=1 summary+=" DIFFERS:"; }
      summary+=" $ranks $reduce $(figure speedup "$runs/$name" "$runs/base"),"
    done
  done
  echo "hash $(hash_of base); speed over one-rank stage 0:${summary%,}"
  return $verdict
}

resume() {
  model=(--layers 3 -t 32)
  train straight 1 && train resumed 2 -n 100 --stop-after 3 && train resumed 1 -n 100 --resume || return 1
  echo "straight $(hash_of straight); 2 ranks, then 1: $(hash_of resumed)"
  same_hash straight resumed
}

# llama_same_bits NAME FLAG...
llama_same_bits() {
  model=("${llama_model[@]}" --precision bf16 "${@:2}")
  train "$1-0" 1 -z 0 && train "$1-3" 1 -z 3 && train "$1-3-on-2" 2 -z 3 || return 1
  echo "stage 0 $(hash_of "$1-0"), stage 3 $(hash_of "$1-3"), on 2 ranks $(hash_of "$1-3-on-2")"
  same_hash "$1-0" "$1-3" && same_hash "$1-0" "$1-3-on-2"
}

# A few steps' losses would hardly show a missing mask between conversations. The operations' and the engine's tests do.
packed_values() {
  local small=(-e llama:tiny --vocab 256 --context 256 -t 256 -b 2 -d 1024)
  use_packed_rows 256
  llama_model=("${small[@]}")
  llama_same_bits packed && follows_cpu packed "${small[@]}"
}

twin() {
  need PyTorch "$python" -c 'import torch'
  "$python" dev/twin/check.py --device "$device" && echo "losses, norms and weights agree"
}

# ---- The test programs ----

# gtest FILTER COMMAND...: GoogleTest itself is content when no test matches, or when all are skipped.
gtest() {
  "${@:2}" --gtest_brief=1 --gtest_filter="$1" | tee "$work/gtest" || return 1
  grep -qE 'PASSED +\] [1-9]' "$work/gtest" || { echo "no test ran for $1"; return 1; }
}

operations() {
  gtest "$device/*" "$tests/ops_test" || return 1
  local passed
  passed=$(grep -oE 'PASSED +\] [0-9]+' "$work/gtest")
  echo "The attention tests again, on our own kernels:"
  OWN_ATTENTION=1 gtest "$device/*Attention*" "$tests/ops_test" && echo "${passed##* } tests passed, and those of our own attention"
}
# Case 1 is bf16, which takes cuDNN's form for long sequences.
long_values() {
  LONG_SEQ_LEN=$longest gtest "$device/*LongAttentionValues/1" "$tests/ops_test" && echo "attention agrees with float64 at T $longest"
}
model_and_cudnn() { "${launcher[@]}" -np "$gpus" "$programs/test_gpt" --device "$device" | grep -v '^$' | awk '1; /^skipped/ { skipped = " cuDNN did not run." } END { print $0 skipped }'; }
engine() { gtest 'Engine.*Bit*:Engine.Native*:Engine.Agrees*:*/Packing.*' "${launcher[@]}" -np $((gpus > 2 ? gpus : 2)) "$tests/engine_test"; }

# on_nccl RANKS COMMAND...: NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
on_nccl() {
  local pose=()
  # shellcheck disable=SC2016  # Each rank's shell expands these.
  [[ $device == cpu ]] || (($1 <= gpus)) ||
    pose=(env NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 sh -c 'NCCL_HOSTID=host$$ exec "$0" "$@"')
  "${launcher[@]}" -np "$1" "${pose[@]}" "${@:2}" | tee "$work/nccl" || return 1
  [[ $device == cpu ]] || grep -v '^libraries ' "$work/nccl" | grep ', NCCL' > /dev/null || { echo "the ranks did not use NCCL"; return 1; }
}
nccl() {
  need GPU test "$device" = cuda
  on_nccl $((gpus > 1 ? gpus : 2)) "$programs/test_gpt" --device cuda
}

# Two shard groups of two ranks, so that each rank has two communicators.
hybrid() {
  model=("${llama_model[@]}" --replicas 2)
  train hybrid-alone 1 -z 0 || return 1
  on_nccl 4 "$TRAIN_GPT" "${every_run[@]}" ${data:+-i "$data"} -x 8 -v 0 -g 0 -n 0 "${model[@]}" --shard-ranks 2 -o "$runs/hybrid" || return 1
  echo "on 1 rank $(hash_of hybrid-alone), on 2 x 2 $(hash_of hybrid)"
  same_hash hybrid hybrid-alone
}

# sanitize TOOL COMMAND...: our own kernels are the ones in question, and the libraries' would take most of the time.
sanitize() {
  local sanitizer
  sanitizer=$(command -v compute-sanitizer /usr/local/cuda/bin/compute-sanitizer | sed -n 1p)
  need compute-sanitizer test -n "$sanitizer"
  need GPU test "$device" = cuda
  "$sanitizer" --tool "$1" --target-processes all --error-exitcode 1 --kernel-name kns=3gpu "${@:2}"
}
# sanitize_run TOOL PRECISION
sanitize_run() {
  sanitize "$1" "$TRAIN_GPT" --device cuda --layers 3 --heads 2 --width 128 --context 80 -b 2 -d 320 -x 2 -g 2 --val-batches 1 -n 0 \
    -o "$runs/$1-$2" --attention own --precision "$2"
}
memcheck() { sanitize_run memcheck fp32 && sanitize_run memcheck bf16-lean; }
# On Hopper, racecheck itself fails in a whole run in bf16. So those kernels are checked apart from the libraries'.
racecheck() {
  sanitize_run racecheck fp32 &&
    OWN_ATTENTION=1 sanitize racecheck "$tests/ops_test" --gtest_brief=1 --gtest_filter='cuda/*/1:-*Linear*:*Multiply*:*Long*'
}

# ---- The order, with each part's limit in seconds. What a visit must not lose comes first, and PyTorch last. ----

all_parts() {
  part "our speed" 60 our_speed 1 "${gpt2_sizes[@]}"
  part "time per operation" 50 time_per_operation
  ((gpus == 1)) || part "our speed on $gpus GPUs" 90 our_speed "$gpus" "${gpt2_sizes[@]}"
  part "model, cuDNN, sharding" 90 model_and_cudnn
  part "two runs, one hash" 60 two_runs
  part "one hash at full size" 60 same_bits_at_full_size full "${gpt2_sizes[@]}"
  part "one hash, long sequences" 60 same_bits_at_full_size long "${long_sizes[@]}"
  part "values, long sequences" 90 long_values
  part "loss follows the CPU's" 120 follows_cpu follower "${for_both[@]}"
  part "stage 3 against stage 0" 120 stages
  part "checkpoint to CPU, back" 120 checkpoint_moves
  part "operations" 90 operations
  part "engine" 40 engine
  part "NCCL" 90 nccl
  part "hybrid sharding" 60 hybrid
  part "resume" 30 resume
  part "Llama speed" 120 llama_speed
  part "Llama, same bits" 45 llama_same_bits llama
  part "Llama at full size" 90 same_bits_at_full_size llama-full "${llama_sizes[@]}"
  part "packed speed" 120 packed_speed
  part "packed, bits and loss" 60 packed_values
  part "LoRA speed" 180 lora_speed
  part "LoRA, same bits" 45 llama_same_bits lora --lora-rank 16
  part "4-bit speed" 180 quantized_speed
  part "4-bit, same bits" 45 llama_same_bits nf4 --lora-rank 16 --quantize nf4
  part "memcheck" 40 memcheck
  part "racecheck" 60 racecheck
  part "PyTorch twin" 90 twin
  part "speed" "$seconds" peer_speed
}
