#!/usr/bin/env bash
# Finds the compiler, MPI and the libraries by compiling and linking against them, says what it found, and
# writes the Makefile's settings. `make` runs it whenever its own inputs change.
#
# Usage: scripts/configure/main.sh BUILD_FOLDER
# Reads: CXX, CXXFLAGS, MPICXX, MPIRUN, NVCC, CUDA_HOME, CPU_ARCH, CUDA_ARCH, NO_CUDA, NO_NCCL, NO_CUDNN
set -euo pipefail

# shellcheck source=scripts/configure/survey.sh
source "$(dirname "$0")/survey.sh"
# shellcheck source=scripts/configure/mpi.sh
source "$(dirname "$0")/mpi.sh"
# shellcheck source=scripts/configure/cuda.sh
source "$(dirname "$0")/cuda.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
flags=() libs=()

say() { printf '  %-9s %s\n' "$1" "$2"; }
# fail CAUSE [REMEDY]
fail() {
  printf 'make: %s\n' "$1" "${2:-scripts/setup.sh installs what is missing. Without root, see environment.yml.}" >&2
  exit 1
}
is_on() { [[ -n $1 && $1 != 0 ]]; }

# builds HEADER STATEMENT [FLAG...]
builds() {
  printf '#include <%s>\nint main() { %s; }\n' "$1" "$2" > "$scratch/probe.cpp"
  shift 2
  "${cxx[@]}" -std=c++20 ${flags[@]+"${flags[@]}"} "$scratch/probe.cpp" -o "$scratch/probe" "$@" ${libs[@]+"${libs[@]}"} >> "$build/configure.log" 2>&1
}
has_header() { builds cstddef "" -D"WANTED=<$1>" -include "$scratch/has_header.h"; }

find_compiler() {
  builds span 'return std::span<int>().size()' || fail "${cxx[*]} is missing or cannot compile C++20 (package g++, version 11 or later)."
  say compiler "$("${cxx[@]}" --version | sed -n 1p)"
  # conda's and Homebrew's libraries are not on the compiler's own paths.
  for prefix in "${CONDA_PREFIX:-}" "${HOMEBREW_PREFIX:-}"; do
    [[ -f $prefix/include/CLI/CLI.hpp ]] || continue
    flags+=(-isystem "$prefix/include")
    libs+=("-L$prefix/lib" "-Wl,-rpath,$prefix/lib")
  done
  if [[ $(uname) == Darwin ]]; then libs+=(-liconv); elif ! builds iconv.h 'iconv_open("", "")'; then libs+=(-liconv); fi
  if [[ -z ${CPU_ARCH:-} ]]; then
    # shellcheck disable=SC2086  # Each is a list of flags.
    for CPU_ARCH in "-march=native -mprefer-vector-width=512" -mcpu=native ""; do builds cstddef "" $CPU_ARCH && break; done
  fi

  printf '#if !__has_include(WANTED)\n#error\n#endif\n' > "$scratch/has_header.h"
  has_header CLI/CLI.hpp || fail "CLI11 is missing (package libcli11-dev)."
  has_header nlohmann/json.hpp || fail "nlohmann-json is missing (package nlohmann-json3-dev)."
  has_header xxhash.h || fail "xxHash is missing (package libxxhash-dev)."
}

# The Makefile overrides the flags that let a compiler change results. This refuses those that it cannot override.
# shellcheck disable=SC2086  # Each is a list of flags.
check_arithmetic() {
  local fuses=$'\n#if !defined(__FMA__) && !defined(__AVX512F__) && !defined(__aarch64__)\n#error\n#endif\n'
  local widths='static_assert(sizeof(std::float_t) == 4 && sizeof(std::double_t) == 8 && sizeof(0.1) == 8)'
  local given="${CXXFLAGS:-} $CPU_ARCH -w"
  builds cmath "" $given || fail "${cxx[*]} cannot build with these flags: ${CXXFLAGS:-} $CPU_ARCH" "$build/configure.log has its message."
  builds cmath "$widths" $given ||
    fail "these flags change the precision of floats, and so the bits of every run: ${CXXFLAGS:-} $CPU_ARCH" \
      "Leave out any such as -mfpmath=387 or -fsingle-precision-constant."
  if ! builds cstddef "$fuses" $CPU_ARCH; then
    ! builds cstddef "$fuses" $given ||
      fail "CXXFLAGS turns on fused multiply-adds, which would change the bits of every run." "Choose the instructions with CPU_ARCH."
    say WARNING "CPU_ARCH=$CPU_ARCH has no fused multiply-add, so this build's hashes are not those of other builds."
  elif ! builds cstddef "$fuses" $given; then
    fail "CXXFLAGS turns off fused multiply-adds, which would change the bits of every run." "Choose the instructions with CPU_ARCH."
  fi
  if [[ " ${CXXFLAGS:-}" =~ \ (-m(arch|cpu)=[^ ]*) ]]; then say WARNING "CPU_ARCH=$CPU_ARCH overrides ${BASH_REMATCH[1]} in CXXFLAGS."; fi
}

mkdir -p "$build"
: > "$build/configure.log"
find_compiler
check_arithmetic
find_mpi
find_cuda

cat > "$build/config.mk" << END
CPU_FLAGS := $CPU_ARCH
LIB_FLAGS := ${flags[*]-}
LIBS := ${libs[*]-}
MPI_FLAGS := ${mpi_flags[*]}
MPI_LIBS := ${mpi_libs[*]}
MPI_FAMILY := $mpi_family
LAUNCH := $launch
FOUND_NVCC := $nvcc
GPU_CODE := $gpu_code
GPU_CODE_FOR_ALL := $gpu_code_for_all
CUDA_PARTS := ${cuda_parts[*]-}
CUDA_FLAGS := ${cuda_flags[*]-}
CUDA_LIBS := ${cuda_libs[*]-}
END
