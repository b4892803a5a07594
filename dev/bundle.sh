#!/usr/bin/env bash
# Packs what dev/gpu_check.sh runs, MPICH's launcher, and every library they need except NVIDIA's, into an archive
# that works on any x86-64 Linux with AVX2. `make bundle` runs it.
# Usage: dev/bundle.sh BUILD_FOLDER ARCHIVE
set -euo pipefail

build=$1 archive=$2 bundle=$1/bundle
hydra=$(command -v mpiexec.hydra) || { echo "A bundle needs a build with MPICH." >&2; exit 2; }
rm -rf "$bundle"
mkdir -p "$bundle/lib"

# add NAME PROGRAM: NAME becomes a script that runs the program on the bundle's own loader and C library.
add() {
  strip -o "$bundle/$1.elf" "$2"
  ldd "$2" | grep -oE '/[^ ]+' | grep -vE '/lib(cu|nccl|nv)[^/]*$' | xargs cp -L -t "$bundle/lib"
  cat > "$bundle/$1" << 'END'
#!/bin/sh
case $0 in */*) here=${0%/*} ;; *) here=. ;; esac
export HWLOC_PLUGINS_PATH="$here/none"
exec "$here/lib/ld-linux-x86-64.so.2" --library-path "$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$0.elf" "$@"
END
  chmod +x "$bundle/$1"
}

for program in train_gpt test_gpt tests/gpu/{ops_test,engine_test,bench_ops}; do add "${program##*/}" "$build/$program"; done
add mpirun "$hydra"
add hydra_pmi_proxy "$(dirname "$(readlink -f "$hydra")")/hydra_pmi_proxy"
# NVIDIA's libraries ask for these, and the other machine's would not match this C library.
for name in libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1; do cp -L "$("${CXX:-c++}" -print-file-name=$name)" "$bundle/lib"; done

tar -czf "$archive" -C "$build" bundle
echo "$archive takes $(du -m "$archive" | cut -f1) MiB. Copy it with the sources, and there run: dev/gpu_check.sh --bundle $archive"
