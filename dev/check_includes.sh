#!/usr/bin/env bash
# Checks that includes go only down this list of folders, and that the product includes nothing from dev/.
set -euo pipefail

cd "$(dirname "$0")/.."
layers=(src/run src/report src/start src/cli src/train src/store src/data src/model src/fsdp src/comm src/config src/base kernels)

status=0 above=dev
for layer in "${layers[@]}"; do
  if grep -rnE "^#include \"(\.\./|($above)/)" "$layer"; then
    echo "$layer may include only from itself and from the folders below it in $0." >&2
    status=1
  fi
  above+="|$layer"
done
for entry in src/*; do
  [[ " ${layers[*]} " == *" $entry "* ]] || { echo "$entry has no place in the list in $0." >&2; status=1; }
done
exit $status
