#!/usr/bin/env bash
# Usage: scripts/gpt2_7b.sh [FLAG...]
#
# A GPT-2 of 7.3B parameters (d72), for one epoch of FineWeb-Edu's 100B sample. We have not run it to the end.
# The batch and the learning rate are those of GPT-3 6.7B. Unsharded, it would need 161 GB on each GPU.
# On GPUs of 40 GB, add --stage 3 --recompute block. On fewer than 8 GPUs, add --stage 3.
#
# Equal bits need every round's gradients to travel. Stage 2 fits with a micro-batch of 4. Stage 3 has room for 8 and
# so for half the rounds, but it gathers the weights twice in each, and would send 1.19 TB a step.
# On NVLink, sending takes 2.8 s beside a step's 26 s of compute, or 11%, and most of it overlaps with that compute.
# 100B tokens take 15 days, and cost $8,400.
# Times and costs are calculated, for 8 H100s; scripts/recipe.sh gives the assumptions.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, on 8 GPUs: 7316752320 parameters; each holds 58.3 GB, and sends 832 GB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$(readlink -f "$0")")/recipe.sh"

run_recipe runs/data/fineweb-edu-100b "--preset fineweb-edu --config sample-100BT" \
  --model d72 --stage 2 --seq-len 1024 --micro-batch 4 --batch-tokens 2097152 \
  --steps -1 --lr 1.2e-4 --warmup 700 --schedule cosine --final-lr-fraction 0.1 --weight-decay 0.1 \
  --val-every 250 --val-batches 2560 --checkpoint-every 250 "$@"
