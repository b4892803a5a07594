#!/usr/bin/env bash
# Shows that the emulated tests can fail. In a copy of the tree, it removes each __syncthreads and each event wait
# in turn, then plants faults in what we tell cuDNN, and expects a failure each time. A survivor is a missing test or a
# needless wait.
# Usage: dev/mutate.sh [PATTERN]    A pattern picks the faults by their files' names, as `cudnn|key_gradients` does.
set -euo pipefail

cd "$(dirname "$0")/.."
only=${1:-.}
programs=(build/tests/emulated/ops_test build/tests/emulated/engine_test)
make "${programs[@]}" > /dev/null
read -ra launch <<< "$(sed -n 's/^LAUNCH := //p' build/config.mk)"
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -cf - --exclude build/venv --exclude build/variants --exclude build/bundle.tar.gz Makefile build data dev kernels scripts src ./*.cu | tar -xf - -C "$copy"
cd "$copy"

# passes FILE: runs the tests that cover it, under each kind of schedule.
passes() {
  local program=${programs[0]} command=("${programs[0]}" --gtest_filter='cuda/*')
  if [[ $1 == *cudnn* || $1 == *key_gradients* ]]; then
    command=("$program" --gtest_filter='cuda/*Attention*')
  elif [[ $1 == src/* ]]; then
    program=${programs[1]} command=("${launch[@]}" -np 2 "${programs[1]}" --gtest_filter='Engine.*Bit*:Engine.NativeTraining*')
  fi
  make "$program" > make.log 2>&1 || { cat make.log; exit 2; }
  for seed in 0 1 2; do
    EMULATOR_SEED=$seed EMULATOR_GPUS=2 TEST_DEVICE=cuda "${command[@]}" --gtest_fail_fast > test.log 2>&1 < /dev/null || return 1
  done
}

for untouched in kernels/ src/; do
  passes $untouched || { cat test.log; echo "The tests fail with nothing removed."; exit 2; }
done

caught=0 total=0
# mutate FILE SED_SCRIPT PLACE DESCRIPTION
mutate() {
  [[ $1 =~ $only ]] || return 0
  cp "$1" original
  sed -E -i "$2" "$1"
  if cmp -s "$1" original; then echo "$1 no longer has the line that this changes: $2"; exit 2; fi
  if passes "$1"; then verdict=SURVIVED; else verdict=caught caught=$((caught + 1)); fi
  total=$((total + 1))
  printf '%-9s %-36s %s\n' "$verdict" "$1$3" "$4"
  cp original "$1"
}

pattern='__syncthreads\(\);|^ *device_?\.wait\(.*\);'
while IFS=: read -r file line statement; do
  mutate "$file" "${line}s/$pattern//" ":$line" "${statement#"${statement%%[! ]*}"}"
done < <(grep -rnE "$pattern" kernels/cuda src)

copier=src/checkpoint/state_copy.cpp
mutate $copier 's/fsdp_\.device\.synchronize\(.*\);//' "" "a save's copy is read before the device has filled it"
mutate $copier 's/Stream::compute/Stream::comm/' "" "it is taken without regard to the update"

calls=kernels/cuda/cudnn_attention.cpp graphs=kernels/cuda/cudnn_plans.cpp sums=kernels/cuda/key_gradients.cu
mutate $calls 's/\{id::k, /{id::V, /; s/\{id::v, /{id::k, /; s/id::V/id::v/' "" "K and V are bound to each other's memory"
mutate $calls 's/\[id::d_k\]/[id::d_V]/; s/\[id::d_v\]/[id::d_k]/; s/id::d_V/id::d_v/' "" "so are dK and dV"
mutate $calls 's/<float>\(shape\.D\)/<float>(shape.H * shape.D)/' "" "the scale is that of the whole width"
mutate $calls 's/float one = 1;/float one = 0;/' "" "delta's factor is 0"
mutate $calls 's|head / \(shape\.H / shape\.K\)|head % shape.K|' "" "a query head reads the wrong key head"
mutate $calls 's/\(sequence \* shape\.H \+ head\)/(sequence * shape.H)/' "" "every part reads the first head's logsumexp"
mutate $calls 's/scratch\.library\.data/context.workspace.data/' "" "cuDNN's scratch lies on delta"
mutate $calls 's/start\.head \+= form\.calls_per_group\(\)/start.head += 1/' "" "a part's logsumexp are its neighbours'"
mutate $graphs 's/\{row, col\}/{col, row}/' "" "the mask hides the past"
mutate $sums 's/place_in_group > 0/op.head > 0/' "" "a group's sum starts from the last group's"

echo "caught $caught of $total"
((total > 0 && caught == total))
