"""Has a chat model answer general prompts, and writes the conversations to a file. It runs on transformers.

Training on these beside a narrow task keeps the model from answering everything in that task's way. finetune --replay
does both steps.

example:
  %(prog)s HuggingFaceTB/SmolLM2-135M-Instruct 20 --out replay.jsonl
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data import general
from train_gpt_tools.models import adapters, loading
from train_gpt_tools.models.answering import Request, greedy_answers
from train_gpt_tools.models.rendering import render


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face folder, a name on the hub, or a PEFT adapter")
    add("count", metavar="N", type=int, help=f"how many conversations, up to {len(general.replay_prompts())}")
    add("--out", "-o", metavar="FILE", type=Path, required=True, help="a new file, for JSON Lines")
    add("--adapter", metavar="NAME|FOLDER", help="a PEFT adapter to lay over MODEL")
    add("--max-tokens", metavar="N", type=int, default=128, help="an answer that is longer is left out (128)")
    arguments = parser.parse_args()
    general.check_replay_count(arguments.count)
    if arguments.max_tokens < 1:
        raise BadInput("--max-tokens must be 1 or more.")
    if arguments.out.exists():
        raise BadInput(f"--out {arguments.out} exists already. Remove it, or name another file.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = loading.load(adapters.open_named(arguments.model, arguments.adapter))
    if not tokenizer.chat_template:
        raise BadInput(f"{arguments.model} has no chat template, so it has no answers of its own to replay.")
    questions = [{"role": "user", "content": prompt} for prompt in general.replay_prompts()]
    try:
        texts = [render(tokenizer, [question], True) for question in questions]
    except Exception as error:  # A template can raise anything.
        raise BadInput(f"the chat template of {arguments.model} fails with: {gist(error)}.") from None
    requests = [Request(tokenizer.encode(text, add_special_tokens=False), arguments.max_tokens) for text in texts]

    # An answer that was cut short would teach the model to stop in the middle, so the next prompt takes its place.
    answered = (
        [question, {"role": "assistant", "content": text}]
        for question, answer in zip(questions, greedy_answers(model, requests), strict=True)
        if answer.has_stopped and (text := tokenizer.decode(answer.tokens).strip())
    )
    wanted = tqdm(islice(answered, arguments.count), "replay", arguments.count, disable=None, leave=False)
    lines = [json.dumps({"messages": messages}) + "\n" for messages in wanted]
    if not lines:
        raise BadInput(
            f"{arguments.model} wrote no whole answer within {arguments.max_tokens} tokens, so there is nothing to "
            "replay. Give finetune a file of general conversations beside your own."
        )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text("".join(lines))
    fewer = f" The others did not end within {arguments.max_tokens} tokens." * (len(lines) < arguments.count)
    print(f"The model's answers to {len(lines)} general prompts are in {arguments.out}.{fewer}")
