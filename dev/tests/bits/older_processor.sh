#!/usr/bin/env bash
# A build that is started on a processor without its instructions must say so. qemu plays those processors.
# Usage, through make test-bits: dev/tests/bits/older_processor.sh PROGRAM    which was built for AVX2 or later
set -euo pipefail

program=$1
read -ra launch <<< "${LAUNCH:-mpirun}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# refused WHAT PATTERN COMMAND...
refused() {
  local said status=0
  said=$(timeout -s KILL 60 "${@:3}" 2>&1 < /dev/null) || status=$?
  [[ $status == 2 && $said =~ $2 ]] || { printf 'FAILED  %s: status %s\n%s\n' "$1" $status "$said" && exit 1; }
  echo "ok      $1 names CPU_ARCH"
}

refused "x86 without AVX2" 'uses avx2 instructions.*CPU_ARCH=-march=x86-64$' qemu-x86_64 -cpu IvyBridge "$program"
refused "one such rank among others" 'uses avx instructions.*CPU_ARCH' \
  "${launch[@]}" -np 1 "$program" --out "$scratch/run" --timeout 30 : -np 1 qemu-x86_64 -cpu Nehalem "$program" --out "$scratch/run"

# For the other sets, the check alone is built.
alone() { echo 'int main() {}' | "$@" -std=c++20 src/base/instructions.cpp -x c++ - -o "$scratch/alone"; }
for compiler in g++ clang++; do
  alone $compiler -march=x86-64-v4
  refused "$compiler's build for AVX-512, on AVX2," 'uses avx512f instructions.*CPU_ARCH=-march=x86-64-v3' \
    qemu-x86_64 -cpu Haswell "$scratch/alone"
done
alone aarch64-linux-gnu-g++ -static -march=armv8.2-a+sve
qemu-aarch64 -cpu max "$scratch/alone"
refused "aarch64 without SVE" 'uses sve instructions.*CPU_ARCH=-march=armv8-a' qemu-aarch64 -cpu neoverse-n1 "$scratch/alone"
