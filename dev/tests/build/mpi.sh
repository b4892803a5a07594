# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# The search for MPI, with this machine's real library behind launchers that go wrong.

real=$(command -v "${MPIRUN:-mpirun}")
unset MPIRUN
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# launcher NAME SCRIPT: a launcher of the real MPI's family, which does that with the program, "${@: -1}".
launcher() { mock "$1" <<< "[[ \$1 != --version ]] || exec '$real' --version; $2"; }
for wrapper in "${real%/*}"/mpicc*; do mock "${wrapper##*/}" <<< "exec '$wrapper' \"\$@\""; done
# Ubuntu 24.04's MPICH starts every process without a way to reach the others.
# shellcheck disable=SC2016
disconnected='"${@: -1}"; "${@: -1}"'
for name in mpirun mpirun.openmpi mpirun.mpich; do launcher $name "$disconnected"; done

run make_here NO_CUDA=1 build/config.mk
expect "ranks that cannot see each other stop the build" 2 'cannot see each other' 'scripts/setup.sh installs Open MPI' 'conda env create'

# The remedy installs a second MPI, which need not take over the name mpirun.
launcher mpirun.openmpi "exec '$real' \"\$@\""
run make_here NO_CUDA=1 build/config.mk
expect "after the remedy, make picks the MPI that works" 0 'Launch with mpirun.openmpi, because .*cannot see each other' '!untested'
run cat build/config.mk
expect "the scripts get that launcher" 0 'LAUNCH := mpirun.openmpi'

run make_here NO_CUDA=1 MPIRUN=mpirun build/config.mk
expect "a launcher that was asked for is not replaced" 2 'cannot see each other' 'leave out MPIRUN'

launcher mpirun 'echo "no launches on a login node"; exit 1'
run make_here NO_CUDA=1 build/config.mk
expect "a node that forbids launches can still build" 0 'WARNING .*could not start two ranks'

# dev/gpu/bundle.sh checks what it packed. These "programs" leave no checkpoint of a run on two ranks.
mkdir -p portable/tests/gpu
for program in train_gpt test_gpt tests/gpu/{ops_test,engine_test,bench_ops} mpiexec.hydra hydra_pmi_proxy; do cp "$(type -P true)" "portable/$program"; done
echo "LAUNCH := $here/portable/mpiexec.hydra" > portable/config.mk
touch old.tar.gz
run "$sources/dev/gpu/bundle.sh" portable old.tar.gz
expect "an MPICH that does not connect two ranks is not packed" 1 'did not connect two ranks'
run test -e old.tar.gz
expect "and no older bundle is left in its place" 1
