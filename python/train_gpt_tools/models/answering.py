"""A model's greedy answers to many prompts. Several are written at once, which is much faster."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from train_gpt_tools.command import BadInput
from train_gpt_tools.models import hub

BATCH_PROMPTS = 16
BATCH_TOKENS = 8192  # Of prompts and answers together. It bounds the memory of the attention's cache.


class Request(NamedTuple):
    prompt: list[int]
    most_tokens: int  # In the answer.


class Answer(NamedTuple):
    tokens: list[int]  # Without the one that it stopped on.
    has_stopped: bool


def require_rows(model: Any, tokens: list[int]) -> None:
    """An adapter's tokenizer may have added tokens for which nobody saved an embedding."""
    rows = model.config.get_text_config().vocab_size  # Some families nest their config.
    if (largest := max(tokens)) >= rows:
        raise BadInput(
            f"the text has token {largest}, for which the model has no row: it has {rows:,}. "
            "Its tokenizer adds tokens whose embeddings were not saved."
        )


def _batches(requests: Iterable[Request], context: int) -> Iterator[list[Request]]:
    """All of a batch's rows go on until the last one ends, so each must have room for the longest answer."""
    batch: list[Request] = []
    for prompt, most_tokens in requests:
        request = Request(prompt, min(most_tokens, context - len(prompt) + 1))  # The last token is never an input.
        more = [*batch, request]
        length = max(len(each.prompt) for each in more) + max(each.most_tokens for each in more)
        if batch and (len(more) > BATCH_PROMPTS or length > context + 1 or len(more) * length > BATCH_TOKENS):
            yield batch
            more = [request]
        batch = more
    if batch:
        yield batch


def greedy_answers(model: Any, requests: Iterable[Request]) -> Iterator[Answer]:
    """An answer stops where the model's generation settings say, as it would in a chat."""
    import torch
    from transformers import GenerationConfig

    stops = hub.token_ids(model.generation_config.eos_token_id)
    # Its other settings are dropped. A repetition penalty, for one, would make an answer depend on its batch's padding.
    settings: Any = GenerationConfig
    model.generation_config = settings(eos_token_id=stops or None, pad_token_id=0)
    for batch in _batches(requests, getattr(model.config, "max_position_embeddings", sys.maxsize // 2)):
        require_rows(model, [max(request.prompt) for request in batch])
        width = max(len(request.prompt) for request in batch)
        padded = [[0] * (width - len(request.prompt)) + request.prompt for request in batch]
        mask = [[0] * (width - len(request.prompt)) + [1] * len(request.prompt) for request in batch]
        output = model.generate(
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=max(request.most_tokens for request in batch),
        )
        for request, row in zip(batch, output[:, width:].tolist(), strict=True):
            tokens = row[: request.most_tokens]
            end = next((place for place, token in enumerate(tokens) if token in stops), None)
            yield Answer(tokens[:end], end is not None)
