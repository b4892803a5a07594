#!/usr/bin/env bash
# Says where on this machine the tools, the optional libraries and the GPUs are, without compiling anything.
# `make` runs it every time, and searches again when the answer changes: after NCCL was installed, for example.
# scripts/configure/main.sh sources it, so that both look in the same places.
#
# Usage: scripts/configure/survey.sh BUILD_FOLDER
set -euo pipefail

build=$1
read -ra cxx <<< "${CXX:-c++}"

# The launchers to try, best first. Debian and Ubuntu keep each MPI's under a name of its own as well.
mpirun_names() { if [[ -n ${MPIRUN:-} ]]; then echo "$MPIRUN"; else printf '%s\n' mpirun mpirun.openmpi mpirun.mpich; fi; }

nvcc_path() {
  local candidate
  for candidate in ${NVCC:-"${CUDA_HOME:-/nowhere}/bin/nvcc" nvcc /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc}; do
    if command -v "$candidate"; then return; fi
  done
}

# toolkit_folder NVCC: the folder with the toolkit's include and lib, or nothing if they are on the compiler's own paths.
toolkit_folder() {
  local root folder
  root=$(cd "$(dirname "$(readlink -f "$1")")/.." && pwd)
  for folder in "$root/targets/$(uname -m)-linux" "$root"; do
    if [[ -f $folder/include/cuda_runtime.h && $folder != /usr ]]; then echo "$folder" && return; fi
  done
}

# The folders in which pip has put NVIDIA's libraries. Those of the last search still count, so that a build
# does not lose cuDNN when `make` runs outside the Python environment, as it does under sudo.
wheel_folders() {
  local folder
  {
    python3 -c 'import sys; print(*(p + "/nvidia" for p in sys.path if p), sep="\n")' || true
    cat "$build/wheels" || true
  } 2> /dev/null | awk '!seen[$0]++' | while IFS= read -r folder; do [[ ! -d $folder ]] || echo "$folder"; done
}

# The compute capabilities of this machine's cards, such as 90 for an H100. nvidia-smi prints its errors to stdout too.
card_capabilities() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null || true; } |
    sed -n 's/^\([0-9][0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -nu
}

header_folders() {
  local nvcc folder
  { "${cxx[@]}" -E -v -x c++ /dev/null 2>&1 || true; } | sed -n 's|^ \(/[^ ]*\)$|\1|p'
  printf '%s/include\n' "${CONDA_PREFIX:-/nowhere}" "${HOMEBREW_PREFIX:-/nowhere}"
  nvcc=$(nvcc_path)
  [[ -z $nvcc ]] || echo "$(toolkit_folder "$nvcc")/include"
  wheel_folders | sort | while IFS= read -r folder; do printf '%s\n' "$folder"/{nccl,cudnn}/include; done
}

survey() {
  local name folder header
  { mpirun_names && nvcc_path; } | while IFS= read -r name; do readlink -f "$(command -v "$name")" || true; done
  # A checksum also shows a library that was replaced by another version.
  header_folders | while IFS= read -r folder; do
    for header in "$folder"/{nccl,cudnn,cudnn_version}.h; do [[ ! -f $header ]] || cksum "$header"; done
  done
  [[ -n ${CUDA_ARCH:-} ]] || card_capabilities
  # Nodes with different processors may share one build folder.
  [[ -n ${CPU_ARCH:-} ]] || grep -s -m 1 -E '^(flags|Features)' /proc/cpuinfo || true
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then survey; fi
