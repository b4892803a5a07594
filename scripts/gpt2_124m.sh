#!/usr/bin/env bash
# Usage: scripts/gpt2_124m.sh [FLAG...]
#
# GPT-2 124M on FineWeb's 10B tokens, with llm.c's settings. We have not run it to the end.
# It validates on the same 10,485,760 tokens as llm.c, whose losses are 11.009 at the start, 6.171 at step 250
# and 3.272 at the end. On GPUs of 24 GB, add --micro-batch 32 --val-batches 320.
#
# Stage 2 sends the same bytes as llm.c's stage 1, in less memory, and a micro-batch of 64 makes a step one round.
# On NVLink, sending takes 1.5 ms beside a step's 117 ms of compute, or 1%. The run takes 40 minutes, and costs $15.
# Times and costs are calculated, for 8 H100s; scripts/recipe.sh gives the assumptions.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, on 8 GPUs: 124439808 parameters; each holds 23.3 GB, and sends 436 MB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$(readlink -f "$0")")/recipe.sh"

run_recipe runs/data/fineweb "--preset fineweb" \
  --model d12 --stage 2 --seq-len 1024 --micro-batch 64 --batch-tokens 524288 \
  --steps 19560 --lr 6e-4 --warmup 700 --schedule cosine --final-lr-fraction 0 --weight-decay 0.1 \
  --val-every 250 --val-batches 160 --val-from-start --checkpoint-every 1000 "$@"
