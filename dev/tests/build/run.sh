#!/usr/bin/env bash
# Tests the build and the scripts on machines that this one is not: with a broken MPI, with NVIDIA's cards and
# wheels, under Slurm. Mocks on the PATH stand in for those. It needs a compiler and an MPI, and nothing built.
# Usage: dev/tests/build/run.sh [GROUP...]    A group is a file in dev/tests/build, without its .sh (all)
set -uo pipefail

sources=$(cd "$(dirname "$0")/../../.." && pwd)
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
# The tests run their own make, with their own settings.
unset MAKEFLAGS MFLAGS MAKELEVEL BUILD BIN LAUNCH TRAIN_GPT OUT PYTHON CUDA_ARCH CUDA_HOME CUDA_VISIBLE_DEVICES NVCC \
  NO_CUDA NO_NCCL NO_CUDNN "${!SLURM_@}"

# mock NAME: the script on standard input becomes that program.
mock() { { echo '#!/bin/bash' && cat; } > "$here/bin/$1" && chmod +x "$here/bin/$1"; }
# run COMMAND...: keeps its output and its status for the checks below.
run() { output=$("$@" 2>&1 < /dev/null); status=$?; }
has() { [[ $output =~ $1 ]]; }
lacks() { ! has "$1"; }

# expect WHAT STATUS PATTERN...: of the last run. A pattern that starts with ! must not be in its output.
expect() {
  local pattern fault=""
  ((status == $2)) || fault="status $status, not $2"
  for pattern in "${@:3}"; do
    if [[ $pattern == '!'* ]]; then lacks "${pattern#!}"; else has "$pattern"; fi || fault+=" [$pattern]"
  done
  if [[ -z $fault ]]; then echo "ok      $1"; else printf 'FAILED  %s: %s\n    %s\n' "$1" "$fault" "${output//$'\n'/$'\n'    }"; fi
}

# Runs the real Makefile on a copy of it in the current folder, and leaves out the searches that are not under test.
make_here() {
  [[ -f Makefile ]] || (cd "$sources" && tar -cf - Makefile scripts src/setup/flags.h) | tar -xf -
  make CPU_ARCH=-O0 "$@"
}

groups=("$@")
if (($# == 0)); then
  for file in "$sources"/dev/tests/build/*.sh; do [[ $file == */run.sh ]] || groups+=("$(basename "$file" .sh)"); done
fi
for group in "${groups[@]}"; do
  here=$top/$group
  mkdir -p "$here/bin"
  # shellcheck source=/dev/null
  (cd "$here" && PATH=$here/bin:$PATH && source "$sources/dev/tests/build/$group.sh" && touch "$top/$group.ended") > "$top/$group.log" 2>&1 &
done
wait

for group in "${groups[@]}"; do
  [[ -f $top/$group.ended ]] || echo "FAILED  the group $group did not reach its end"
  cat "$top/$group.log"
done | tee "$top/all"
failed=$(grep -c '^FAILED' "$top/all")
echo "$(grep -c '^ok ' "$top/all") passed, $failed failed"
((failed == 0))
