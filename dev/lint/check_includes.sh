#!/usr/bin/env bash
# Checks that includes go only down this list of folders, and that the product includes nothing from dev/.
set -euo pipefail

cd "$(dirname "$0")/../.."
layers=(src/run src/export src/setup src/checkpoint src/log src/hf src/plan src/train src/data src/model src/fsdp src/comm src/config src/base kernels)

status=0 above=dev include='^ *# *include *["<]'
for layer in "${layers[@]}"; do
  [[ -d $layer ]] || { echo "$layer is in the list in $0, but does not exist." >&2; status=1; }
  if grep -rnE "$include(\.\./|($above)/)" "$layer"; then
    echo "$layer may include only from itself and from the folders below it in $0." >&2
    status=1
  fi
  above+="|$layer"
done
if grep -nE "${include}dev/" train_gpt.cu; then
  echo "train_gpt.cu may include nothing from dev/." >&2
  status=1
fi
if grep -nE "$include(dev|src)/" minimal.cpp; then
  echo "minimal.cpp may include only from kernels/." >&2
  status=1
fi
for entry in src/*; do
  [[ " ${layers[*]} " == *" $entry "* ]] || { echo "$entry has no place in the list in $0." >&2; status=1; }
done
exit $status
