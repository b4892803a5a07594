"""How well one model does on some records: its loss on their counted tokens, and the answers that it writes itself."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from train_gpt_tools.data.shards import COUNTED, Tokens
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models.answering import Request, greedy_answers, require_rows

LEAST_ANSWER_TOKENS = 200

# A conversation's examples, or one window of a text. The tokens that count have the bit COUNTED.
Examples = list[Tokens]


class Reply(NamedTuple):
    prompt: str
    expected: str
    answer: str
    has_stopped: bool

    def is_exact(self) -> bool:
        return self.has_stopped and self.answer == self.expected


@dataclass
class Score:
    records: int
    tokens: int = 0  # Those that count.
    loss_sum: float = 0
    right_tokens: int = 0  # Those that the model ranks first.
    replies: list[Reply] = field(default_factory=list)  # A text has none.

    def figures(self) -> dict[str, float | None]:
        """None stands for what does not apply, or is not finite."""

        def share(flags: list[bool]) -> float | None:
            return sum(flags) / len(flags) if flags else None

        return {
            "loss": self.loss_sum / self.tokens if math.isfinite(self.loss_sum) else None,
            "token_accuracy": self.right_tokens / self.tokens,
            "exact_match": share([reply.is_exact() for reply in self.replies]),
            "stop_rate": share([reply.has_stopped for reply in self.replies]),
            "records": self.records,
            "tokens": self.tokens,
        }


def score_tokens(model: Any, records: list[Examples]) -> Score:
    """As in train_gpt, the loss is the mean over all counted tokens, each predicted from the true ones before it."""
    import torch

    score = Score(len(records))
    for examples in tqdm(records, "scoring", disable=None, leave=False):
        for example in examples:
            tokens = torch.tensor((example & ~COUNTED).astype(np.int64), device=model.device)
            require_rows(model, tokens.tolist())
            places = torch.tensor(np.flatnonzero(example[1:] & COUNTED), device=model.device)
            with torch.inference_mode():
                logits = model(input_ids=tokens[None, :-1], logits_to_keep=places, use_cache=False).logits[0].float()
            targets = tokens[places + 1]
            score.loss_sum += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            score.right_tokens += int((logits.argmax(-1) == targets).sum())
            score.tokens += len(targets)
    return score


def _last_answer(example: Tokens, stops: set[int]) -> tuple[list[int], list[int]]:
    """The tokens before it, and its own up to the one that ends it."""
    counts, tokens = example & COUNTED != 0, (example & ~COUNTED).tolist()
    end = int(np.flatnonzero(counts)[-1]) + 1
    begin = int(np.flatnonzero(~counts[:end])[-1]) + 1
    stop = next((place for place in range(begin, end) if tokens[place] in stops), end)
    return tokens[:begin], tokens[begin:stop]


def replies_to(
    model: Any, records: list[Examples], vocabulary: Vocabulary, end_of_turn: int, most_tokens: int | None
) -> list[Reply]:
    """The model writes each conversation's last answer, given the true turns before it."""

    def decode(tokens: list[int]) -> str:
        return str(vocabulary.backend.decode(tokens, skip_special_tokens=False))

    pairs = [_last_answer(examples[-1], {end_of_turn, *vocabulary.stops}) for examples in records]
    requests = (Request(prompt, most_tokens or max(LEAST_ANSWER_TOKENS, 2 * len(true))) for prompt, true in pairs)
    answers = tqdm(greedy_answers(model, requests), "answering", len(pairs), disable=None, leave=False)
    return [
        Reply(decode(prompt), decode(true).strip(), decode(answer.tokens).strip(), answer.has_stopped)
        for (prompt, true), answer in zip(pairs, answers, strict=True)
    ]
