#!/usr/bin/env bash
# Usage: MODEL=FOLDER scripts/llama_8b_finetune.sh [FLAG...]
#
# Fine-tunes every weight of a model of about 8B parameters, such as Llama-3.1-8B, for one epoch on eight 80 GB GPUs.
# MODEL is its Hugging Face folder, of the Llama family. We have not run it to the end.
# A checkpoint takes 96 GB. Have room for two, and for the export's 16 GB.
#
# Equal bits need every round's gradients to travel. Stage 2 leaves room for one sequence of 4,096 tokens a round.
# Stage 3 has room for two, but it gathers the weights twice in each round, and would send 1.2 times as much.
# On NVLink, sending takes 0.42 s beside a step's 3.7 s of compute, or 11%, and most of it overlaps with that compute.
# 100M tokens take 24 minutes, and cost $10.
# Times and costs are calculated, for 8 H100s; scripts/recipe.sh gives the assumptions.
#
# The flags go to train_gpt. Run it again to continue after a stop. DATA names the token files' folder.
# With --plan, which needs no MODEL, on 8 GPUs: 8030261248 parameters; each holds 56.5 GB, and sends 126 GB in a step.
set -euo pipefail
# shellcheck source=scripts/recipe.sh
source "$(dirname "$(readlink -f "$0")")/recipe.sh"

model=$(flag_value "${MODEL:-}" --model -e "$@")
# Without a model, the named size would train from random weights, which is no fine-tuning.
if [[ -z $model ]] && ! has_flag --plan "$@" && ! has_flag --help "$@"; then
  refuse "set MODEL to a Hugging Face folder. To fetch one, run: scripts/convert.py meta-llama/Llama-3.1-8B FOLDER"
fi

run_recipe runs/data/finetune "YOUR_FILES --tokenizer $(printf %q "$model")" \
  --model "${model:-llama:8b}" --stage 2 --seq-len 4096 --micro-batch 1 --batch-tokens 262144 \
  --steps -1 --lr 1e-5 --schedule cosine --final-lr-fraction 0.1 --weight-decay 0 \
  --val-every 50 --val-batches 64 --checkpoint-every 250 --keep 1 --export-type bf16 "$@"
