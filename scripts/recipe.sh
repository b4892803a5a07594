# shellcheck shell=bash
# Sourced by the recipes: where their data and results go, and how they start.
#   DATA   the folder of token files, with *train*.bin and *val*.bin in it
#   RANKS  the number of GPUs (default: all that are visible)
#
# How the recipes choose a stage and a micro-batch. With ordered sums, the gradients of every round travel. A rank
# may not add its own micro-batches first, because the grouping of the sum would then depend on the number of ranks.
# So a rank sends about one model's worth of bytes in each round, and one more in each step for the new weights:
#   - Stage 2 sends exactly what stage 1 does, in less memory. Stage 3 sends up to three times as much.
#   - The largest micro-batch that fits means the fewest rounds.
#   - A block's gradients travel while the block below it computes, so most of the sending takes no time of its own.
# On several hosts, add --replicas with their number. The hosts then exchange only once a step.
#
# The times and costs in the recipes' headers are calculated, not measured. They take NVLink as 300 GB/s a GPU, an
# H100 as 450 TFLOP/s on 6 P + 6 L C T operations a token, and its rent as $3 an hour.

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
