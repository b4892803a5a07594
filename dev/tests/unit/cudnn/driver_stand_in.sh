#!/usr/bin/env bash
# Writes the source of a stand-in for libcuda, with every name that the toolkit's stub has. Loading a kernel
# succeeds and all else fails, which is enough for cuDNN to build plans on a machine without a driver.
# A test that wants to see the kernels puts a function of its own in on_kernel_loaded.
# Usage: dev/tests/unit/cudnn/driver_stand_in.sh PATH/TO/stubs/libcuda.so
set -euo pipefail

echo 'extern "C" { void (*on_kernel_loaded)(const void* code) = [](const void*) {}; }'
nm -D --defined-only "$1" | awk '$3 ~ /^cu/ {
  body = "() { return 34; }"
  if ($3 ~ /^(cuKernelSetAttribute|cuLibraryUnload)$/) body = "() { return 0; }"
  if ($3 == "cuLibraryGetKernel") body = "(void** handle) { *handle = handle; return 0; }"
  if ($3 == "cuLibraryLoadData") body = "(void** handle, const void* code) { on_kernel_loaded(code); *handle = handle; return 0; }"
  print "extern \"C\" int " $3 body
}'
