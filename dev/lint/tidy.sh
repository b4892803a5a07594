#!/usr/bin/env bash
# Runs clang-tidy on every C++ and CUDA source, on all cores. Kernels are read as the emulator compiles them.
# Usage, through make: HAS="cuda nccl cudnn" dev/lint/tidy.sh COMPILER_FLAG...
set -euo pipefail

# From version 21 on it leaves system headers alone, which makes it several times faster.
tidy=$(command -v clang-tidy-22 || command -v clang-tidy)
groups=$BUILD/tidy
rm -rf "$groups" && mkdir -p "$groups"

needs() {
  case $1 in
    */frontend_test.cpp) echo frontend ;;  # Its headers are not installed.
    *cudnn*) echo cudnn ;;
    *nccl* | *emulator/* | kernels/cuda/*.cu | dev/tests/unit/cuda/*) echo nccl ;;
    kernels/cuda/*) echo cuda ;;
  esac
}

# Parsing the libraries' headers is most of the work, so the files of a folder are read as one.
for file in ./*.cu ./*.cpp $(find src kernels dev -name '*.cpp' -o -name '*.cu' | sort); do
  [[ " $HAS  " == *" $(needs "$file") "* ]] || { echo "skipped $file, for lack of the headers of $(needs "$file")" >&2; continue; }
  group=${file%/*}.${file##*.}
  if [[ $file == */faults.cpp ]] || grep -q '^int main(' "$file"; then group=$file; fi
  echo "$file" >> "$groups/${group//[\/.]/_}.list"
done

# check_group LIST FLAG...: after a finding, each file is read again by itself, so that the report names its own line.
check_group() {
  local files flags=(-x c++ "${@:2}")
  mapfile -t files < "$1"
  case ${files[0]} in
    kernels/*.cu | dev/tests/unit/emulator/*) flags+=(-include dev/emulator/prelude.h -Wno-unknown-pragmas) ;;
  esac
  cat "${files[@]}" > "$1.cpp"
  "$tidy" --quiet --config-file=.clang-tidy "$1.cpp" -- "${flags[@]}" > "$1.log" 2>&1 && return
  "$tidy" --quiet "${files[@]}" -- "${flags[@]}" && cat "$1.log"
  return 1
}
export tidy && export -f check_group
printf '%s\n' "$groups"/*.list | xargs -I LIST -P "$(nproc)" bash -c 'check_group "$@"' - LIST "$@"
