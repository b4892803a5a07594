#!/usr/bin/env bash
# Runs clang-tidy on every C++ and CUDA source, on all cores. Kernels are read as the emulator compiles them.
# Usage, through make: HAS="cuda nccl cudnn" dev/tidy.sh COMPILER_FLAG...
set -euo pipefail

# From version 21 on it leaves system headers alone, which makes it several times faster.
tidy=$(command -v clang-tidy-22 || command -v clang-tidy)

needs() {
  case $1 in
    *cudnn_frontend*) echo frontend ;;  # Its headers are not installed.
    *cudnn*) echo cudnn ;;
    *nccl* | dev/emulator/* | kernels/cuda/*.cu) echo nccl ;;
    kernels/cuda/*) echo cuda ;;
  esac
}

for file in ./*.cu $(find src kernels dev -name '*.cpp' -o -name '*.cu'); do
  [[ " $HAS  " == *" $(needs "$file") "* ]] || { echo "skipped $file, for lack of the headers of $(needs "$file")" >&2; continue; }
  case $file in
    kernels/*.cu | dev/emulator/*_test.cpp) echo "$file -- -x c++ -include dev/emulator/prelude.h -Wno-unknown-pragmas $*" ;;
    *) echo "$file -- -x c++ $*" ;;
  esac
done | xargs -L 1 -P "$(nproc)" "$tidy" --quiet 2> >(grep -v ' generated\.$' >&2)
