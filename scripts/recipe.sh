# shellcheck shell=bash
# Sourced by the pretraining recipes: where their data and results go, and how they start.
#   DATA   the folder of token files, with *train*.bin and *val*.bin in it
#   RANKS  the number of GPUs (default: all that are visible)

# shellcheck source=scripts/launch.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
# shellcheck source=scripts/words.sh
source "$checkout/scripts/words.sh"

# run_recipe DEFAULT_DATA PREPARE_FLAGS FLAG...
run_recipe() {
  local data=${DATA:-$1} prepare_flags=$2 files out
  shift 2
  if has_flag --help "$@"; then print_header && return; fi
  if has_flag --plan "$@"; then
    launch 1 --device cuda --ranks "${RANKS:-8}" --memory-limit 80GB "$@"
    return
  fi

  files=$(as_glob "$data")
  if ! compgen -G "$files/*train*.bin" > /dev/null; then
    refuse "$data has no token files. Set DATA, or run: data/prepare.py $prepare_flags --out $(printf %q "$data")"
  fi
  out=$(flag_value "runs/$(basename "$0" .sh)" --out -o "$@")
  launch "${RANKS:-$(default_ranks)}" --device cuda --train-data "$files/*train*.bin" --val-data "$files/*val*.bin" \
    --out "$out" --export "$out/model" --resume "$@"
}
