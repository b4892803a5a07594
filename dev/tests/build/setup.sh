# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# scripts/setup.sh, on a PATH that holds only mocks and plain tools, so that nothing is installed.

for tool in bash env grep readlink; do ln -s "$(command -v $tool)" bin; done
mock id <<< 'echo 0'
mock apt-get << 'END'
echo "$*" >> asked
END
mock dpkg-query << 'END'
[[ " $INSTALLED " == *" ${*: -1} "* ]] && echo installed
END
printf 'ID=ubuntu\nVERSION_CODENAME=noble\n' > ubuntu24
printf 'ID=ubuntu\nVERSION_CODENAME=jammy\n' > ubuntu22
printf 'ID=linuxmint\nVERSION_CODENAME=wilma\nUBUNTU_CODENAME=noble\n' > mint22
printf 'ID=debian\nVERSION_CODENAME=bookworm\n' > debian12

# set_up SYSTEM INSTALLED_PACKAGES: the output is what apt-get was asked for.
set_up() {
  : > asked
  run env -u CONDA_PREFIX PATH="$here/bin" OS_RELEASE="$1" INSTALLED="$2" "$sources/scripts/setup.sh"
  # shellcheck disable=SC2034  # `expect` reads it.
  output=$(< asked)
}

set_up debian12 ""
expect "Debian gets MPICH, iproute2 and Python" 0 ' mpich libmpich-dev' iproute2 'python3 python3-venv' '!openmpi'
set_up ubuntu22 ""
expect "Ubuntu 22.04 gets MPICH" 0 ' mpich libmpich-dev' '!openmpi'
set_up ubuntu24 ""
expect "Ubuntu 24.04 gets Open MPI" 0 'openmpi-bin libopenmpi-dev' '!mpich'
set_up mint22 ""
expect "a system built on Ubuntu 24.04 gets Open MPI" 0 'openmpi-bin libopenmpi-dev' '!mpich'

rm bin/readlink
mock readlink <<< 'echo /usr/bin/mpiexec.hydra'
set_up ubuntu24 "mpich libmpich-dev"
expect "Ubuntu 24.04 gets Open MPI although its MPICH is there" 0 'openmpi-bin libopenmpi-dev'
mock readlink <<< 'echo /opt/cluster/bin/mpirun'
set_up ubuntu24 ""
expect "a cluster's own MPI stays" 0 'install .*g\+\+' '!mpi'
