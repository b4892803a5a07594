#!/usr/bin/env bash
# Packs what dev/gpu_check.sh needs on any x86-64 Linux with AVX2, except NVIDIA's libraries. `make bundle` runs it.
#   NAME, NAME.elf   the programs and MPICH's launcher, each behind a script that starts it on the libraries below
#   runtime/         this machine's loader and its C and C++ libraries
#   lib/, include/   MPICH, GoogleTest and the header libraries, so that the other machine can also build
#   mpicc            tells scripts/configure/main.sh where those are
# Usage: dev/gpu/bundle.sh BUILD_FOLDER ARCHIVE
set -euo pipefail

build=$1 archive=$2 bundle=$1/bundle
setting() { sed -n "s/^$1 := //p" "$build/config.mk"; }
read -ra cxx <<< "${CXX:-c++} $(setting LIB_FLAGS) $(setting MPI_FLAGS)"
read -ra link_flags <<< "$(setting LIBS) $(setting MPI_LIBS)"
read -r launcher _ <<< "$(setting LAUNCH)"
hydra=$(readlink -f "$(command -v "$launcher")")
rm -rf "$bundle" "$archive"
mkdir -p "$bundle"/{runtime,lib,include}

# add NAME PROGRAM
add() {
  local library
  strip -o "$bundle/$1.elf" "$2"
  for library in $(ldd "$2" | grep -oE '/[^ ]+'); do
    case ${library##*/} in
      libcu* | libnccl* | libnv*) ;;
      ld-linux* | libc.* | libm.* | libmvec.* | libdl.* | librt.* | libpthread.* | libutil.* | libresolv.* | libstdc++.* | libgcc_s.*)
        cp -Lu "$library" "$bundle/runtime" ;;
      *) cp -Lu "$library" "$bundle/lib" ;;
    esac
  done
  cat > "$bundle/$1" << 'END'
#!/bin/sh
case $0 in */*) here=${0%/*} ;; *) here=. ;; esac
export HWLOC_PLUGINS_PATH="$here/none"
exec "$here/runtime/ld-linux-x86-64.so.2" --library-path "$here/runtime:$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$0.elf" "$@"
END
  chmod +x "$bundle/$1"
}

add_programs() {
  local program libc
  for program in train_gpt test_gpt tests/gpu/{ops_test,engine_test,bench_ops}; do add "${program##*/}" "$build/$program"; done
  add mpirun "$hydra"
  add hydra_pmi_proxy "${hydra%/*}/hydra_pmi_proxy"
  # NVIDIA's libraries ask for these, and the other machine's would not match this C library.
  libc=$(ldd "$hydra" | grep -oE '/[^ ]+/libc\.so\.6')
  cp -Lu "${libc%/*}"/{libdl.so.2,librt.so.1,libpthread.so.0,libutil.so.1} "$bundle/runtime"
}

# The compiler and the linker name the files that they would use, wherever those were installed.
add_what_a_build_needs() {
  local file
  for file in $(printf '#include <%s>\n' CLI/CLI.hpp nlohmann/json.hpp gtest/gtest.h xxhash.h mpi.h | "${cxx[@]}" -std=c++20 -M -x c++ -); do
    case $file in
      */CLI/CLI.hpp | */nlohmann/json.hpp | */gtest/gtest.h) cp -RL "${file%/*}" "$bundle/include" ;;
      */xxhash.h | */mpi*.h) cp -L "$file" "$bundle/include" ;;
    esac
  done
  for file in $("${cxx[@]}" -shared -o "$bundle/empty.so" -Wl,--trace "${link_flags[@]}" -lgtest_main -lgtest); do
    case ${file##*/} in
      libgtest*.a | libgtest*.so) cp -L "$file" "$bundle/lib" ;;
      libmpi.so | libmpich.so) ln -sf "$(objdump -p "$file" | awk '$1 == "SONAME" { print $2 }')" "$bundle/lib/libmpi.so" ;;
    esac
  done
  rm "$bundle/empty.so"
  cat > "$bundle/mpicc" << 'END'
#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
echo "cc -I$here/include -L$here/lib -Wl,--disable-new-dtags,-rpath,$here/lib -lmpi"
END
  chmod +x "$bundle/mpicc"
}

# An MPICH that cannot connect its ranks would otherwise be found out on the other machine.
# Each rank saves a file of its own.
check_two_ranks() {
  timeout -s KILL 60 "$bundle/mpirun" -np 2 "$bundle/train_gpt" --device cpu --layers 1 -x 0 -v 0 -g 0 -o "$bundle/trial" \
    < /dev/null > "$build/bundle.log" 2>&1 || true
  if [[ ! -f $bundle/trial/checkpoints/step_00000000/rank_00001.safetensors ]]; then
    cat "$build/bundle.log" >&2
    echo "bundle.sh: the packed MPICH did not connect two ranks. Make the bundle on a system whose MPICH works, such as Debian 12." >&2
    exit 1
  fi
  rm -r "$bundle/trial"
}

add_programs
check_two_ranks
add_what_a_build_needs
tar -czf "$archive" -C "$build" bundle
echo "$archive takes $(du -m "$archive" | cut -f1) MiB. Copy it with the sources, and there run: dev/gpu_check.sh --bundle $archive"
