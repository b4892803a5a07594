#!/usr/bin/env bash
# Usage: scripts/check_llmc_losses.sh [tiny_shakespeare.txt] [FLAG...]
#
# Repeats llm.c's test: OpenAI's GPT-2 124M takes ten steps on one batch of TinyShakespeare, here in stage 3 on
# 4 CPU ranks, in fp32. Prints llm.c's published losses beside ours, and fails if any is more than 1e-3 away.
# It fetches the weights (550 MB) and, unless given a copy, the text. The flags go to train_gpt.
set -euo pipefail
# shellcheck source=scripts/launch.sh
source "$(dirname "$(readlink -f "$0")")/launch.sh"
# shellcheck source=scripts/words.sh
source "$checkout/scripts/words.sh"
python=${PYTHON:-python3}
published="5.270009 4.060681 3.320085 2.717550 2.181066 1.653923 1.168050 0.736873 0.401021 0.187493"

if has_flag --help "$@" || [[ ${1:-} == -h ]]; then print_header && exit; fi
source=(--preset tinyshakespeare)
if (($# > 0)) && [[ $1 != -* ]]; then source+=("$1") && shift; fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

launch 1 --version > /dev/null # Before any download.
"$python" "$checkout/data/prepare.py" "${source[@]}" --out "$work/tokens" > /dev/null
"$python" "$checkout/scripts/convert.py" openai-community/gpt2 "$work/gpt2" > /dev/null
# llm.c's batch is 4 rows of 64 tokens, so each rank takes one row.
launch "${RANKS:-4}" --model "$work/gpt2" --train-data "$work/tokens/tiny_shakespeare_val.bin" --overfit \
  --stage 3 --device cpu --precision fp32 --micro-batch 1 --seq-len 64 --batch-tokens 256 \
  --steps 10 --lr 1e-4 --schedule constant --weight-decay 0 --beta1 0.9 --beta2 0.95 --clip 1 \
  --val-every 0 --generate 0 --checkpoint-every 0 "$@" --out "$work/run"

"$python" - "$work/run/metrics.jsonl" "$published" << 'END'
import json, math, sys

events = [json.loads(line) for line in open(sys.argv[1])]
ours = {event["step"]: event["loss"] for event in events if event["event"] == "step"}
print("\nstep     llm.c  train_gpt  difference")
misses = 0
for step, theirs in enumerate(map(float, sys.argv[2].split()), 1):
    loss = math.nan if ours.get(step) is None else ours[step]
    misses += not abs(loss - theirs) <= 1e-3
    print(f"{step:4} {theirs:9.6f} {loss:10.6f} {loss - theirs:+11.6f}")
if misses:
    sys.exit(f"{misses} of the ten losses are more than 1e-3 from llm.c's.")
print("All ten losses are within 1e-3 of llm.c's.")
END
