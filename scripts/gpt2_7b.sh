#!/usr/bin/env bash
# Usage: scripts/gpt2_7b.sh [FLAG...]
#
# A GPT-2 of 7.3B parameters (d72), for one epoch of FineWeb-Edu's 100B sample. We have not run it to the end.
# The batch and the learning rate are those of GPT-3 6.7B. Unsharded, it would need 161 GB on each GPU.
# On GPUs of 40 GB, add --recompute block.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, on 8 GPUs: 7316752320 parameters; each holds 46.2 GB, and sends 2.38 TB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$0")/recipe.sh"

run_recipe runs/data/fineweb-edu-100b "--preset fineweb-edu --config sample-100BT" \
  --model d72 --stage 3 --seq-len 1024 --micro-batch 4 --batch-tokens 2097152 \
  --steps -1 --lr 1.2e-4 --warmup 700 --schedule cosine --final-lr-fraction 0.1 --weight-decay 0.1 \
  --val-every 250 --val-batches 2560 --checkpoint-every 250 "$@"
