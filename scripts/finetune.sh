#!/usr/bin/env bash
# Usage: scripts/finetune.sh MODEL TEXT [FLAG...]
#
# Fine-tunes a pretrained GPT-2 and writes a Hugging Face folder.
#   MODEL  a name on the Hugging Face hub, such as distilbert/distilgpt2; a folder; or an llm.c model file
#   TEXT   a file or a quoted glob, in any form that data/prepare.py reads
#   FLAG   goes to train_gpt, and overrides this script's choice, such as --steps 20 or --out FOLDER
# RANKS sets the number of ranks (default: one for each GPU), and PYTHON the interpreter.
set -euo pipefail
# shellcheck source=scripts/launch.sh
source "$(dirname "$0")/launch.sh"
# shellcheck source=scripts/words.sh
source "$checkout/scripts/words.sh"
python=${PYTHON:-python3}

if has_flag --help "$@" || [[ ${1:-} == -h ]]; then print_header && exit; fi
if (($# < 2)) || [[ $1 == -* || $2 == -* ]]; then refuse "name a model and a text: $0 MODEL TEXT [FLAG...]"; fi
model=$1 text=$2
shift 2

out=$(flag_value "runs/finetune-$(date +%Y%m%d-%H%M%S)" --out -o "$@")
export_to=$(flag_value "$out/model" --export '' "$@")
# Only the executable knows whether it can use a GPU. Asking also finds a missing executable before any download.
plan=$(launch 1 --plan --device "$(flag_value auto --device '' "$@")")
if [[ $plan == *": cuda,"* ]]; then
  ranks=${RANKS:-$(default_ranks)} longest=1024 most_steps=2000
else
  ranks=${RANKS:-1} longest=128 most_steps=50
fi

train() {
  launch "$ranks" --out "$out" --export "$export_to" "$@"
  exit
}

if compgen -G "$(as_glob "$out")/checkpoints/step_*" > /dev/null; then
  has_flag --resume "$@" || refuse "$out already holds a run. Add --resume to continue it, or name another --out."
  train "$@"
fi

if [[ ! -f $model/config.json || ! -f $model/model.safetensors ]]; then
  "$python" "$checkout/scripts/convert.py" --force -- "$model" "$out/base" > /dev/null
  model=$out/base
fi
context=$(sed -n 's/.*"n_positions": *\([0-9][0-9]*\).*/\1/p' "$model/config.json")
seq_len=$(flag_value "$((${context:-1024} < longest ? ${context:-1024} : longest))" --seq-len -t "$@")
micro_batch=$(flag_value 2 --micro-batch -b "$@")

if grep -Eq '"train_gpt_byte_level": *true' "$model/config.json"; then
  data=(--train-data "$text")
  steps=$most_steps
else
  tokenizer=openai-community/gpt2
  if [[ -f $model/tokenizer.json || -f $model/vocab.json ]]; then tokenizer=$model; fi
  "$python" "$checkout/data/prepare.py" "$text" --out "$out/tokens" --tokenizer "$tokenizer" | sed '$d'
  data=(--train-data "$(as_glob "$out")/tokens/train*.bin")
  if [[ -f $out/tokens/val_000000.bin ]]; then data+=(--val-data "$out/tokens/val_000000.bin"); fi

  # Three passes over a short text: more would mostly teach the model to recite it.
  tokens=$(($(wc -c "$out"/tokens/train*.bin | awk 'END { print $1 }') / 2))
  batch_tokens=$(flag_value "$((8 * $(count_or 1 "$micro_batch") * $(count_or 1 "$seq_len")))" --batch-tokens -d "$@")
  steps=$((3 * tokens / $(count_or 1 "$batch_tokens") + 1))
  steps=$((steps < most_steps ? steps : most_steps))
fi

train --model "$model" "${data[@]}" --seq-len "$seq_len" --micro-batch "$micro_batch" --steps "$steps" --lr 1e-4 \
  --val-every 25 --keep 1 "$@"
