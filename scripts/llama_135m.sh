#!/usr/bin/env bash
# Usage: scripts/llama_135m.sh [FLAG...]
#
# A Llama of SmolLM2-135M's shape, from scratch, for one epoch of FineWeb-Edu's 10B sample in SmolLM2's tokens.
# We have not run it to the end, and its learning rate is not tuned. On GPUs of 24 GB, add --micro-batch 8
# --val-batches 640.
#
# Stage 2 sends the same bytes as stage 1, in less memory, and a micro-batch of 32 makes a step one round.
# On NVLink, sending takes 1.6 ms beside a step's 148 ms of compute, or 1%. 10B tokens take 47 minutes, and cost $19.
# Expect more, since matrices this narrow seldom reach the assumed rate.
# Times and costs are calculated, for 8 H100s; scripts/recipe.sh gives the assumptions.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, on 8 GPUs: 134515008 parameters; each holds 38.3 GB, and sends 471 MB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$(readlink -f "$0")")/recipe.sh"

run_recipe runs/data/fineweb-edu-smollm2 "--preset fineweb-edu --tokenizer HuggingFaceTB/SmolLM2-135M" \
  --model llama:135m --stage 2 --seq-len 2048 --micro-batch 32 --batch-tokens 524288 \
  --steps -1 --lr 1e-3 --warmup 700 --schedule wsd --final-lr-fraction 0 --weight-decay 0.1 \
  --val-every 250 --val-batches 160 --checkpoint-every 1000 "$@"
