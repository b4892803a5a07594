#!/usr/bin/env bash
# Finds the compiler, MPI and the libraries by compiling and linking against them, says what it found, and
# writes the Makefile's settings. `make` runs it whenever its own inputs change.
#
# Usage: scripts/configure.sh BUILD_FOLDER
# Reads: CXX, MPICXX, MPIRUN, NVCC, CUDA_HOME, CPU_ARCH, NO_CUDA, NO_NCCL, NO_CUDNN, NO_ONEDNN, NO_OPENMP
set -euo pipefail

build=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
read -ra cxx <<< "${CXX:-c++}"
flags=() libs=()

say() { printf '  %-9s %s\n' "$1" "$2"; }
fail() {
  echo "make: $1" >&2
  echo "make: scripts/setup.sh installs what is missing. Without root, see environment.yml." >&2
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
  for prefix in "${CONDA_PREFIX:-}" "${HOMEBREW_PREFIX:-}" "${HOMEBREW_PREFIX:-/nowhere}/opt/libomp"; do
    [[ -f $prefix/include/CLI/CLI.hpp || -f $prefix/include/omp.h ]] || continue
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

mpi_family() { if grep -qiE 'open[ -]?(mpi|rte)' <<< "$1"; then echo "Open MPI"; else echo MPICH; fi; }

# The library must be that of mpirun. Debian lets mpirun and mpicxx point at different MPIs.
find_mpi() {
  mpirun=$(command -v "${MPIRUN:-mpirun}") || fail "there is no mpirun (packages mpich and libmpich-dev)."
  local family suffix wrapper word words
  family=$(mpi_family "$("$mpirun" --version 2>&1 || true)")
  suffix=$([[ $family == MPICH ]] && echo mpich || echo openmpi)
  for wrapper in ${MPICXX:-"$(dirname "$mpirun")/mpicc.$suffix" "$(dirname "$mpirun")/mpicc" mpicc}; do
    read -ra words <<< "$("$wrapper" -show 2> /dev/null || true)"
    mpi_flags=(-DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX) mpi_libs=()
    for word in ${words[@]+"${words[@]}"}; do
      case $word in
        -I*) mpi_flags+=(-isystem "${word#-I}") ;;
        -L* | -l* | -Wl,*) mpi_libs+=("$word") ;;
      esac
    done
    ((${#mpi_libs[@]} > 0)) || continue
    builds mpi.h $'\n#ifdef OPEN_MPI\n#define FAMILY 1\n#else\n#define FAMILY 0\n#endif\nstatic_assert(FAMILY == WANTED); MPI_Finalize()' \
      -DWANTED="$([[ $family == MPICH ]] && echo 0 || echo 1)" "${mpi_flags[@]}" "${mpi_libs[@]}" || continue
    say MPI "$family ($mpirun)"
    launch=${MPIRUN:-mpirun}
    if [[ $family != MPICH ]]; then
      # Open MPI refuses root and more ranks than cores, and pins a lone rank's threads to one core.
      launch+=" --oversubscribe --bind-to none$([[ $(id -u) != 0 ]] || echo ' --allow-run-as-root')"
    fi
    return
  done
  fail "$mpirun is $family's, but that MPI's headers and library were not found (package lib$suffix-dev)."
}

find_cpu_libraries() {
  if is_on "${NO_OPENMP:-}"; then openmp=""
  elif builds omp.h 'omp_get_thread_num()' -fopenmp; then openmp=-fopenmp
  elif builds omp.h 'omp_get_thread_num()' -Xpreprocessor -fopenmp -lomp; then openmp="-Xpreprocessor -fopenmp" libs+=(-lomp)
  else openmp=""; fi
  say OpenMP "$([[ -n $openmp ]] && echo yes || echo 'no: one thread a rank (package libomp-dev, for clang)')"
  openmp=${openmp:--fopenmp-simd}

  if ! is_on "${NO_ONEDNN:-}" && builds dnnl.h 'dnnl_version()' -ldnnl; then
    say oneDNN yes
    flags+=(-DWITH_ONEDNN) libs+=(-ldnnl)
  else
    say oneDNN "no: matmuls on the CPU will be plain loops, and slower (package libdnnl-dev)"
  fi
}

# find_cuda_library NAME HEADER STATEMENT: on the usual paths, or inside the wheels that PyTorch installs.
find_cuda_library() {
  local root library
  if builds "$2" "$3" "${cuda_flags[@]}" "${cuda_libs[@]}" "-l$1"; then
    found=yes cuda_libs+=("-l$1")
    return
  fi
  while IFS= read -r root; do
    for library in "$root/lib/lib$1".so*; do
      builds "$2" "$3" "${cuda_flags[@]}" -isystem "$root/include" "$library" "${cuda_libs[@]}" || continue
      cuda_flags+=(-isystem "$root/include")
      # An RPATH, unlike a RUNPATH, also serves the libraries that cuDNN loads by itself.
      cuda_libs+=("$library" "-Wl,--disable-new-dtags,-rpath,$root/lib")
      found="yes ($root)"
      return
    done
  done < <(python3 -c 'import sys; print(*(p + "/nvidia/" + sys.argv[1] for p in sys.path if p), sep="\n")' "$1" 2> /dev/null)
  return 1
}

find_cuda() {
  cuda_flags=() cuda_libs=() cuda_parts=() nvcc=""
  local candidate root folder
  for candidate in ${NVCC:-"${CUDA_HOME:-/nowhere}/bin/nvcc" nvcc /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc}; do
    nvcc=$(command -v "$candidate") && break
  done
  if is_on "${NO_CUDA:-}" || [[ -z $nvcc ]]; then
    say CUDA "no ($(is_on "${NO_CUDA:-}" && echo NO_CUDA is set || echo nvcc was not found)): this build runs on the CPU only"
    [[ ! -e /dev/nvidiactl ]] || say WARNING "THIS MACHINE HAS AN NVIDIA GPU, AND THIS BUILD WILL NOT USE IT"
    nvcc=""
    return
  fi
  root=$(cd "$(dirname "$(readlink -f "$nvcc")")/.." && pwd)
  for folder in "$root/targets/$(uname -m)-linux" "$root"; do
    [[ -f $folder/include/cuda_runtime.h && $folder != /usr ]] || continue
    cuda_flags+=(-isystem "$folder/include")
    for candidate in "$folder/lib64" "$folder/lib"; do
      [[ ! -d $candidate ]] || cuda_libs+=("-L$candidate" "-Wl,-rpath,$candidate")
    done
    break
  done
  cuda_flags+=(-DWITH_CUDA) cuda_libs+=(-lcublasLt -lcudart -ldl)
  echo '__global__ void kernel() {}' > "$scratch/probe.cu"
  "$nvcc" -std=c++20 -ccbin "${cxx[0]}" -arch=sm_80 -c "$scratch/probe.cu" -o "$scratch/probe.o" >> "$build/configure.log" 2>&1 ||
    fail "$nvcc cannot compile C++20 with ${cxx[0]}: see $build/configure.log. It takes CUDA 12 or later and a CXX that it supports, or else NO_CUDA=1."
  builds cublasLt.h 'cublasLtGetVersion()' "${cuda_flags[@]}" "${cuda_libs[@]}" ||
    fail "$nvcc is there, but cuBLASLt is not (NVIDIA's package libcublas-dev). Install it, or use NO_CUDA=1."
  say CUDA "$("$nvcc" --version | grep -o 'release [0-9.]*') ($nvcc)"
  cuda_parts=(cuda)

  if ! is_on "${NO_NCCL:-}" && find_cuda_library nccl nccl.h 'ncclGroupStart()'; then
    cuda_flags+=(-DWITH_NCCL) cuda_parts+=(nccl)
  else
    found="no: GPUs will exchange through the host, slowly (NVIDIA's package libnccl-dev, or pip install torch)"
  fi
  say NCCL "$found"
  if ! is_on "${NO_CUDNN:-}" && find_cuda_library cudnn cudnn.h 'static_assert(CUDNN_MAJOR >= 9); cudnnGetVersion()'; then
    cuda_flags+=(-DWITH_CUDNN) cuda_parts+=(cudnn)
  else
    found="no: attention will use our own, slower kernel (NVIDIA's package libcudnn9-dev, or pip install torch)"
  fi
  say cuDNN "$found"
}

mkdir -p "$build"
: > "$build/configure.log"
find_compiler
find_mpi
find_cpu_libraries
find_cuda

cat > "$build/config.mk" << END
CPU_FLAGS := $CPU_ARCH $openmp
LIB_FLAGS := ${flags[*]-}
LIBS := ${libs[*]-}
MPI_FLAGS := ${mpi_flags[*]}
MPI_LIBS := ${mpi_libs[*]}
LAUNCH := $launch
FOUND_NVCC := $nvcc
CUDA_PARTS := ${cuda_parts[*]-}
CUDA_FLAGS := ${cuda_flags[*]-}
CUDA_LIBS := ${cuda_libs[*]-}
END
