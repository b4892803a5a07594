#!/usr/bin/env bash
# Usage: scripts/gpt2_1558m.sh [FLAG...]
#
# GPT-2 1558M on 33.6B tokens of FineWeb-Edu, with llm.c's settings. We have not run it to the end.
# That is more than the 10B sample holds, so the data is the 100B sample.
#
# Equal bits need every round's gradients to travel, in stage 1 too. Stage 2 sends the same bytes in 5.4 GB less
# memory. A micro-batch of 16 is the largest that fits and fills every round, so it gives the fewest rounds: 8.
# On NVLink, sending takes 0.08 s beside a step's 2.9 s of compute, or 3%, and most of it overlaps with that compute.
# The run takes 25 hours, and costs $610.
# Times and costs are calculated, for 8 H100s; scripts/recipe.sh gives the assumptions.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, on 8 GPUs: 1557611200 parameters; each holds 49.1 GB, and sends 24.5 GB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$(readlink -f "$0")")/recipe.sh"

run_recipe runs/data/fineweb-edu-100b "--preset fineweb-edu --config sample-100BT" \
  --model d48 --stage 2 --seq-len 1024 --micro-batch 16 --batch-tokens 1048576 \
  --steps 32000 --lr 6e-4 --warmup 700 --schedule cosine --final-lr-fraction 0.1 --weight-decay 0.1 \
  --val-every 250 --val-batches 160 --val-from-start --checkpoint-every 1000 "$@"
