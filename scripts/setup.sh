#!/usr/bin/env bash
# Installs what is missing for `make` and `make test`, and Python, from Debian's or Ubuntu's packages. With --lint, also
# what the rest of .ci/run needs. It does not install CUDA: make uses a toolkit if there is one.
set -euo pipefail

case ${1:-} in
  "" | --lint) ;;
  *) echo "Usage: scripts/setup.sh [--lint]" >&2; exit 2 ;;
esac

conda_advice="Without root, or without apt, get the same from conda-forge:
  conda env create -f environment.yml && conda activate train_gpt && make"
if [[ -f ${CONDA_PREFIX:-/nowhere}/include/CLI/CLI.hpp && -z ${1:-} ]]; then
  echo "The active conda environment has what is needed."
  exit 0
fi
if ! command -v apt-get > /dev/null; then
  echo "setup.sh: this system has no apt. docs/building.md lists the packages. $conda_advice" >&2
  exit 2
fi

wanted=(g++ make libcli11-dev nlohmann-json3-dev libxxhash-dev libgtest-dev libboost-context-dev iproute2 python3 python3-venv)
# The MPICH of Ubuntu 24.04 ("noble"), and of the systems built on it, cannot connect its ranks: each one starts
# as rank 0 of 1. Open MPI is installed there, beside that MPICH if it is present, and `make` picks the one that works.
default_mpi=(mpich libmpich-dev)
if grep -qsE '^(VERSION|UBUNTU)_CODENAME="?noble"?$' "${OS_RELEASE:-/etc/os-release}"; then default_mpi=(openmpi-bin libopenmpi-dev); fi
# Any other MPI that is there stays. One from the system's packages may still lack its headers.
mpirun=$(readlink -f "$(command -v mpirun)" || true)
case $mpirun in
  "" | /usr/bin/*hydra*) wanted+=("${default_mpi[@]}") ;;
  /usr/bin/*) wanted+=(libopenmpi-dev) ;;
esac
if [[ ${1:-} == --lint ]]; then wanted+=(clang-format-14 clang-tidy-22 shellcheck git clang g++-aarch64-linux-gnu qemu-user); fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]} == 0)); then
  echo "Everything is installed."
  exit 0
fi

as_root=()
if (($(id -u) != 0)); then
  command -v sudo > /dev/null || { echo "setup.sh: installing ${missing[*]} takes root. $conda_advice" >&2; exit 2; }
  as_root=(sudo)
fi
echo "Installing ${missing[*]}"
# One unreachable source need not matter: the install says so if it does.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null ||
  { echo "setup.sh: apt could not install ${missing[*]}. $conda_advice" >&2; exit 1; }
