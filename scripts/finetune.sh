#!/usr/bin/env bash
# Usage: scripts/finetune.sh MODEL DATA [FLAG...]
#
# Fine-tunes a pretrained model on text or on conversations, and writes a Hugging Face folder.
#   MODEL  a name on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-135M-Instruct; a folder; or an llm.c model file
#   DATA   a file or a quoted glob, in any form that data/prepare.py reads
#   FLAG   --epochs N, the number of passes over the data (3);
#          for data/prepare.py: --field, --fields, --format, --encoding, --paragraphs, --separator, --no-quotes,
#          --tokenizer, --val-tokens, --pack, --chat and --chat-template;
#          any other goes to train_gpt, and overrides this script's choice, such as --steps 20 or --out FOLDER
# RANKS sets the number of ranks (default: one for each GPU), and PYTHON the interpreter.
set -euo pipefail
# shellcheck source=scripts/launch.sh
source "$(dirname "$0")/launch.sh"
# shellcheck source=scripts/words.sh
source "$checkout/scripts/words.sh"
python=${PYTHON:-python3}

if has_flag --help "$@" || [[ ${1:-} == -h ]]; then print_header && exit; fi
if (($# < 2)) || [[ $1 == -* || $2 == -* ]]; then
  refuse "name a model and a text, or a file of conversations: $0 MODEL DATA [FLAG...]"
fi
model=$1 text=$2
shift 2

# Each flag goes to this script, to prepare.py or to train_gpt.
epochs='' prepare_flags=() train_flags=()
while (($# > 0)); do
  case ${1%%=*} in
    --paragraphs | --no-quotes | --pack | --chat) prepare_flags+=("$1") ;;
    --epochs | --field | --fields | --format | --encoding | --separator | --tokenizer | --val-tokens | --chat-template)
      flag=$1
      if [[ $flag != *=* ]]; then
        (($# > 1)) || refuse "$flag needs a value."
        shift
        flag+="=$1"
      fi
      if [[ $flag == --epochs=* ]]; then
        epochs=$(count_or '' "${flag#*=}")
        [[ -n $epochs ]] || refuse "--epochs takes a whole number from 1 up. For part of an epoch, use --steps."
      else
        prepare_flags+=("$flag")
      fi
      ;;
    *) train_flags+=("$1") ;;
  esac
  shift
done
# Before version 4.4, bash takes an empty array for an unset one, unless it is written like this.
set -- ${train_flags[@]+"${train_flags[@]}"}

out=$(flag_value "runs/finetune-$(date +%Y%m%d-%H%M%S)" --out -o "$@")
export_to=$(flag_value "$out/model" --export '' "$@")
# Only the executable knows whether it can use a GPU. Asking also finds a missing executable before any download.
plan=$(launch 1 --plan --device "$(flag_value auto --device '' "$@")")
if [[ $plan == *": cuda,"* ]]; then
  device=cuda ranks=${RANKS:-$(default_ranks)} longest=1024 most_steps=2000
else
  device=cpu ranks=${RANKS:-1} longest=128 most_steps=50
fi

train() {
  launch "$ranks" --out "$out" --export "$export_to" "$@"
  exit
}

if compgen -G "$(as_glob "$out")/checkpoints/step_*" > /dev/null; then
  has_flag --resume "$@" || refuse "$out already holds a run. Add --resume to continue it, or name another --out."
  train "$@"
fi

is_llama_family() { grep -Eqs '"model_type" *: *"(llama|mistral|qwen2|qwen3)"' "$model/config.json"; }

# A folder that train_gpt can read is used where it is, which saves a copy of a large model.
is_readable() {
  [[ -f $model/config.json && ! -f $model/adapter_config.json ]] || return 1
  [[ -f $model/model.safetensors ]] || { [[ -f $model/model.safetensors.index.json ]] && is_llama_family; }
}
if ! is_readable; then
  "$python" "$checkout/scripts/convert.py" --force -- "$model" "$out/base" > /dev/null
  model=$out/base
fi

# The wider a model is, the lower the rate that it can take without forgetting.
lr=1e-4
if is_llama_family; then
  width=$(json_count 4096 "$model/config.json" hidden_size)
  if ((width > 2048)); then lr=1e-5; elif ((width > 1024)); then lr=3e-5; fi
fi

make_tokens() {
  local flags=() seq_len
  if [[ -f $model/tokenizer.json || -f $model/vocab.json || -f $model/tokenizer.model ]]; then
    flags+=(--tokenizer "$model")
  elif ! is_llama_family; then
    flags+=(--tokenizer openai-community/gpt2)
  elif [[ " ${prepare_flags[*]-}" != *" --tokenizer="* ]]; then
    refuse "$model has no tokenizer files. Name the model whose tokenizer it uses with --tokenizer."
  fi
  seq_len=$(count_or '' "$(flag_value '' --seq-len -t "$@")")
  if [[ -n $seq_len ]]; then flags+=(--seq-len "$seq_len"); fi
  flags+=(${prepare_flags[@]+"${prepare_flags[@]}"})
  "$python" "$checkout/data/prepare.py" "$text" --out "$out/tokens" "${flags[@]}" | sed '$d'
  data=(--train-data "$(as_glob "$out")/tokens/train*.bin")
  if [[ -f $out/tokens/val_000000.bin ]]; then data+=(--val-data "$out/tokens/val_000000.bin"); fi
}

# The batch depends on the file and on the kind of device, but never on the number of ranks, so neither do the bits.
train_on_conversations() {
  local seq_len rows val_rows micro_batch micro_batches batch_tokens epoch_steps
  seq_len=$(json_count 0 "$out/tokens/prepared.json" seq_len)
  rows=$(json_count 0 "$out/tokens/prepared.json" train_rows)
  val_rows=$(json_count 0 "$out/tokens/prepared.json" val_rows)

  # On a CPU, a step has up to 8 rows, in micro-batches of at most 512 tokens where the rows allow. On GPUs it has 8
  # micro-batches of at most 4,096. A small file gets a smaller batch, so that an epoch still has several steps.
  if [[ $device == cpu ]]; then
    micro_batch=$(clamp 1 $((512 / seq_len)) "$(clamp 1 $((rows / 16)) 4)")
  else
    micro_batch=$(clamp 1 $((4096 / seq_len)) "$(clamp 1 $((rows / 256)) 4)")
  fi
  # Validation needs one whole micro-batch.
  if ((val_rows > 0)); then micro_batch=$(clamp 1 "$micro_batch" "$val_rows"); fi
  micro_batch=$(count_or 1 "$(flag_value "$micro_batch" --micro-batch -b "$@")")
  if [[ $device == cpu ]]; then micro_batches=$((8 / micro_batch)); else micro_batches=8; fi
  micro_batches=$(clamp 1 "$micro_batches" $((rows / micro_batch / 8)))
  batch_tokens=$(count_or 1 "$(flag_value $((micro_batches * micro_batch * seq_len)) --batch-tokens -d "$@")")
  epoch_steps=$(((rows * seq_len + batch_tokens - 1) / batch_tokens))

  # A sample without a question says nothing about a chat model. scripts/generate.py asks one.
  train --model "$model" "${data[@]}" --micro-batch "$micro_batch" --batch-tokens "$batch_tokens" \
    --steps $(((${epochs:-3} * rows * seq_len + batch_tokens - 1) / batch_tokens)) --lr "$lr" \
    --val-every "$(clamp 1 "$epoch_steps" 100)" --val-batches "$(clamp 1 $((val_rows / micro_batch)) 32)" \
    --generate 0 --keep 1 "$@"
}

context=$(json_count 1024 "$model/config.json" max_position_embeddings n_positions)
seq_len=$(flag_value "$(clamp 1 "$context" "$longest")" --seq-len -t "$@")
micro_batch=$(flag_value 2 --micro-batch -b "$@")
batch_tokens=$(flag_value "$((8 * $(count_or 1 "$micro_batch") * $(count_or 1 "$seq_len")))" --batch-tokens -d "$@")

if grep -Eq '"train_gpt_byte_level": *true' "$model/config.json"; then
  if [[ -n $epochs || -n ${prepare_flags[*]-} ]]; then
    refuse "$model was trained on bytes, and takes the file as it is. Leave out ${prepare_flags[0]:---epochs}."
  fi
  data=(--train-data "$text")
  steps=$most_steps
else
  make_tokens "$@"
  if (($(json_count 0 "$out/tokens/prepared.json" seq_len) > 0)); then train_on_conversations "$@"; fi

  # Three passes over a short text: more would mostly teach the model to recite it.
  files=("$out"/tokens/train*.bin)
  token_bytes=$(($(od -An -td4 -N4 "${files[0]}") == 20240801 ? 4 : 2))
  tokens=$(($(wc -c "${files[@]}" | awk 'END { print $1 }') / token_bytes))
  steps=$((${epochs:-3} * tokens / $(count_or 1 "$batch_tokens") + 1))
  if [[ -z $epochs ]]; then steps=$(clamp 1 "$steps" "$most_steps"); fi
fi

train --model "$model" "${data[@]}" --seq-len "$seq_len" --micro-batch "$micro_batch" --steps "$steps" --lr "$lr" \
  --val-every 25 --keep 1 "$@"
