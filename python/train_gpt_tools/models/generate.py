"""Chats with a model that has a chat template, or continues a prompt with one that has none. It runs on transformers.

Without --prompt, each line of standard input is a message or a prompt, until the input ends (Ctrl-D).

examples:
  %(prog)s runs/tuned/model --prompt 'What is train_gpt?'
  %(prog)s runs/tuned/adapter
  %(prog)s HuggingFaceTB/SmolLM2-135M-Instruct --adapter runs/tuned/adapter
  %(prog)s openai-community/gpt2 --prompt 'Once upon a time' --temperature 0.8
"""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.models.rendering import Message, render

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
import transformers

from train_gpt_tools.models import adapters
from train_gpt_tools.models.answering import require_rows
from train_gpt_tools.models.loading import load


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face folder, such as an export, a name on the hub, or a PEFT adapter")
    add("--adapter", metavar="NAME|FOLDER", help="a PEFT adapter to lay over MODEL")
    add("--prompt", "--message", metavar="TEXT", help="the one message to answer, or the text to continue")
    add("--system", metavar="TEXT", help="a system message to open the chat with")
    add("--no-chat", action="store_true", help="continue the prompt, even if the model has a chat template")
    add("--max-tokens", metavar="N", type=int, default=200, help="the most in one answer (200)")
    add("--temperature", metavar="X", type=float, help="0 is greedy (as in the model's generation_config.json)")
    add("--seed", metavar="N", type=int, default=42, help="of the sampling (42)")
    arguments = parser.parse_args()
    if arguments.max_tokens < 1:
        raise BadInput("--max-tokens must be 1 or more.")
    if not (arguments.temperature or 0) >= 0:
        raise BadInput("--temperature must be 0 or more.")
    return arguments


def write_continuation(model: Any, tokenizer: Any, tokens: list[int], arguments: argparse.Namespace) -> str:
    """Prints the new text as it is made, and returns it."""
    import torch

    context = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if len(tokens) >= context:
        raise BadInput(f"the prompt has {len(tokens):,} tokens, and the model's context is {context:,}. Shorten it.")
    require_rows(model, tokens)
    sampling = {}
    if arguments.temperature is not None:
        sampling = {"do_sample": arguments.temperature > 0, "temperature": arguments.temperature or None}
    prompt = torch.tensor([tokens], device=model.device)
    output = model.generate(
        prompt,
        # Without a mask it would take an end of turn for padding, where the two are one token.
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(arguments.max_tokens, context - len(tokens)),
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **sampling,
    )
    return str(tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True))


def prompts(given: str | None) -> Iterator[str]:
    if given is not None:
        yield given
        return
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def chat(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    messages: list[Message] = [{"role": "system", "content": arguments.system}] if arguments.system else []
    for prompt in prompts(arguments.prompt):
        messages.append({"role": "user", "content": prompt})
        try:
            text = render(tokenizer, messages, True)
        except Exception as error:  # A template can raise anything. Some refuse a system message.
            raise BadInput(f"the chat template fails with: {gist(error)}. --no-chat goes without it.") from None
        tokens = tokenizer.encode(text, add_special_tokens=False)  # The template has printed them already.
        answer = write_continuation(model, tokenizer, tokens, arguments)
        messages.append({"role": "assistant", "content": answer.strip()})


def continue_prompts(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    for prompt in prompts(arguments.prompt):
        start = tokenizer.encode("\n") if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        print(prompt, end="", flush=True)
        write_continuation(model, tokenizer, tokenizer.encode(prompt) or start, arguments)


def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = load(adapters.open_named(arguments.model, arguments.adapter))
    transformers.set_seed(arguments.seed % 2**32)
    if tokenizer.chat_template and not arguments.no_chat:
        chat(model, tokenizer, arguments)
    elif arguments.system:
        raise BadInput("--system goes with a chat, which needs a model with a chat template. Put the text in --prompt.")
    else:
        continue_prompts(model, tokenizer, arguments)
