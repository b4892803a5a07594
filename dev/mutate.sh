#!/usr/bin/env bash
# Shows that the emulated tests can fail. In a copy of the tree, it removes each __syncthreads and each event wait
# in turn, and expects a failure. A survivor is a missing test or a needless wait.
set -euo pipefail

cd "$(dirname "$0")/.."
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
  if [[ $1 == src/* ]]; then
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
pattern='__syncthreads\(\);|^ *device_?\.wait\(.*\);'
while IFS=: read -r file line statement; do
  cp "$file" original
  sed -E -i "${line}s/$pattern//" "$file"
  if passes "$file"; then verdict=SURVIVED; else verdict=caught caught=$((caught + 1)); fi
  total=$((total + 1))
  printf '%-9s %-32s %s\n' "$verdict" "$file:$line" "${statement#"${statement%%[! ]*}"}"
  cp original "$file"
done < <(grep -rnE "$pattern" kernels/cuda src)

echo "caught $caught of $total"
((total > 0 && caught == total))
