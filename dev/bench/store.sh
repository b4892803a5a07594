#!/usr/bin/env bash
# Times saving and resuming as a model gets ten times the layers, and a job ten times the ranks. Each figure is a whole
# run of no steps, the best of three. The resume is on one rank more than the save, so that every slice is cut anew.
# Usage: make bench-store
set -euo pipefail

read -ra launch <<< "${LAUNCH:-mpirun}"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

# seconds RANKS FLAG...
seconds() {
  local start best=999999999 took
  for _ in 1 2 3; do
    [[ $* == *--resume* ]] || rm -rf "$folder/run"
    start=${EPOCHREALTIME/[.,]/}
    "${launch[@]}" -np "$1" "$TRAIN_GPT" --out "$folder/run" "${@:2}" > /dev/null < /dev/null
    took=$((${EPOCHREALTIME/[.,]/} - start))
    ((took > best)) || best=$took
  done
  printf '%d.%02d' $((best / 1000000)) $((best % 1000000 / 10000))
}

printf '%8s %8s %14s %14s %14s\n' layers ranks "no save, s" "save, s" "resume, s"
for job in "48 2" "480 2" "48 20"; do
  read -r layers ranks <<< "$job"
  model=(--layers "$layers" --width 64 --context 8 --steps 0 --val-every 0 --generate 0 --device cpu)
  printf '%8s %8s %14s %14s %14s\n' "$layers" "$ranks" "$(seconds "$ranks" "${model[@]}" -n 0)" \
    "$(seconds "$ranks" "${model[@]}")" "$(seconds $((ranks + 1)) --resume --device cpu)"
done
