# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/configure/main.sh.
# The part of scripts/configure/main.sh that finds an MPI whose launcher and library work together.

# find_mpi_library MPIRUN: builds $scratch/probe, which prints the number of ranks that it can see. The library
# must be that of this mpirun, and Debian lets mpirun and mpicc point at different MPIs.
find_mpi_library() {
  local wrapper word words
  local program='
#if defined(OPEN_MPI) != WANT_OPEN_MPI
#error This is the header of another MPI.
#endif
    int ranks = 0;
    alarm(20);
    MPI_Init(nullptr, nullptr);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    dprintf(1, "sees %d\n", ranks);
    MPI_Finalize()'
  for wrapper in ${MPICXX:-"$(dirname "$1")/mpicc.$mpi_package" "$(dirname "$1")/mpicc" mpicc}; do
    read -ra words <<< "$("$wrapper" -show 2> /dev/null || true)"
    mpi_flags=(-DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX) mpi_libs=()
    for word in ${words[@]+"${words[@]}"}; do
      case $word in
        -I*) mpi_flags+=(-isystem "${word#-I}") ;;
        -L* | -l* | -Wl,*) mpi_libs+=("$word") ;;
      esac
    done
    ((${#mpi_libs[@]} > 0)) || continue
    builds mpi.h "$program" -include stdio.h -include unistd.h -DWANT_OPEN_MPI="$([[ $mpi_family == MPICH ]] && echo 0 || echo 1)" \
      "${mpi_flags[@]}" "${mpi_libs[@]}" && return
  done
  return 1
}

# try_mpi NAME: prepares to build with that launcher's MPI. If it cannot be used, this says why in $mpi_fault.
try_mpi() {
  local limit seen
  mpirun=$(command -v "$1") launch=$1 mpi_family=MPICH mpi_package=mpich
  if grep -qiE 'open[ -]?(mpi|rte)' <<< "$("$mpirun" --version 2>&1 || true)"; then
    mpi_family="Open MPI" mpi_package=openmpi
    # Open MPI refuses root and more ranks than cores, and pins a lone rank's threads to one core.
    launch+=" --oversubscribe --bind-to none$([[ $(id -u) != 0 ]] || echo ' --allow-run-as-root')"
  fi
  if ! find_mpi_library "$mpirun"; then
    mpi_fault="$mpirun is $mpi_family's, but that MPI's headers and library were not found (package lib$mpi_package-dev)."
    return 1
  fi

  limit=$(command -v timeout || true)  # macOS has none.
  # shellcheck disable=SC2086  # The launch line is a list of words.
  seen=$(${limit:+"$limit" -s KILL 30} $launch -np 2 "$scratch/probe" 2>&1 < /dev/null | tee -a "$build/configure.log" || true)
  case $seen in
    *"sees 2"*"sees 2"*) ;;
    *"sees 1"*)
      mpi_fault="$mpirun starts ranks that cannot see each other: each is rank 0 of 1. Ubuntu 24.04's MPICH has this fault."
      mpi_remedy="Use another MPI. On Ubuntu 24.04, scripts/setup.sh installs Open MPI, and the next make picks it"
      mpi_remedy+="${MPIRUN:+ if you leave out MPIRUN}${MPICXX:+ if you leave out MPICXX}."
      mpi_remedy+=" Without root: conda env create -f environment.yml && conda activate train_gpt && make"
      return 1 ;;
    # A cluster's login node may forbid launches, and a cross-compiled program cannot run. Neither stops a build.
    *) say WARNING "$launch could not start two ranks here, so this MPI is untested: see $build/configure.log" ;;
  esac
}

find_mpi() {
  local name first_fault="" mpi_fault mpi_remedy=""
  while IFS= read -r name; do
    command -v "$name" > /dev/null || continue
    if try_mpi "$name"; then
      say MPI "$mpi_family ($mpirun)"
      [[ -z $first_fault ]] || say WARNING "Launch with $name, because $first_fault"
      return
    fi
    first_fault=${first_fault:-$mpi_fault}
  done < <(mpirun_names)
  fail "${first_fault:-there is no ${MPIRUN:-mpirun}.}" "$mpi_remedy"
}
