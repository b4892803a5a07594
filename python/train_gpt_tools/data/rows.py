"""Conversations as tokens, with the marks of those that count. A row of T + 1 gives T inputs and T targets.

Memory holds one conversation at a time. A row never ends inside an answer, or the model would learn not to stop.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.conversations import Conversation
from train_gpt_tools.data.examples import Example, examples_of
from train_gpt_tools.data.shards import COUNTED, Tokens
from train_gpt_tools.data.templates import Template
from train_gpt_tools.data.traces import require_traces
from train_gpt_tools.data.vocabulary import Vocabulary

MOST_SHOWN_TOKENS = 200


@dataclass
class Tally:
    """In records, apart from the tokens."""

    read: int = 0
    cut: int = 0
    unanswered: int = 0
    too_long: int = 0  # No whole answer fits in a row.
    bad: int = 0  # Labelled so.
    pairs: int = 0
    divided: int = 0  # Into an example for each answer.
    first_dropped: str = ""
    first_cut: str = ""
    longest: int = 0  # Before cutting.
    longest_kept: int = 0
    longest_record: str = ""  # The place of that one.
    lengths: Counter[int] = field(default_factory=Counter)  # How many of the kept examples have each length.
    tokens: int = 0
    counted: int = 0

    @property
    def kept(self) -> int:
        return self.read - self.unanswered - self.too_long - self.bad

    def summary(self, seq_len: int) -> Iterator[str]:
        yield f"records: {self.read:,} read, {self.cut:,} cut, {self.read - self.kept:,} dropped"
        if self.first_dropped:
            yield (
                f"  Of those dropped, {self.unanswered:,} have no answer, and {self.too_long:,} have none within "
                f"{seq_len:,} tokens. The first is {self.first_dropped}."
            )
        if self.bad:
            yield f"  {self.bad:,} dropped for the label false: only good answers count."
        if self.pairs:
            yield f"  {self.pairs:,} with a preference pair: only the chosen answer counts, and not the rejected one."
        if self.cut:
            yield f"  Those cut keep the whole answers that fit in {seq_len:,} tokens. The first is {self.first_cut}."
        if self.longest > seq_len + 1:
            yield f"  --seq-len {self.longest - 1} would hold the longest."
        if self.divided:
            yield f"  The template rewrites earlier turns, so {self.divided:,} became an example for each answer."
        yield f"counted: {self.counted:,} of {self.tokens:,} tokens ({self.counted / self.tokens:.1%}), without padding"


class Tokenised(NamedTuple):
    """One conversation. In its examples, the tokens that count have the bit COUNTED."""

    key: int
    examples: list[Tokens]

    def size(self) -> int:
        return sum(map(len, self.examples))

    def to_array(self) -> Tokens:
        """As one array: the key's two halves, the number of examples, their lengths, and then their tokens."""
        header = [*divmod(self.key, 1 << 32), len(self.examples), *map(len, self.examples)]
        return np.concatenate([np.array(header, np.uint32), *self.examples])


def from_array(array: Tokens) -> Tokenised:
    high, low, count = map(int, array[:3])
    return Tokenised(high << 32 | low, np.split(array[3 + count :], np.cumsum(array[3 : 2 + count])))


class Tokeniser:
    """Turns conversations into examples of at most `most_tokens`, and keeps the tally."""

    def __init__(self, template: Template, most_tokens: int) -> None:
        self.tally = Tally()
        self._template, self._most_tokens = template, most_tokens
        self._stops = {template.end_of_turn, *template.vocabulary.stops}

    def tokenise(self, conversations: Iterable[Conversation]) -> Iterator[Tokenised]:
        """Leaves out those that have nothing to learn from."""
        for conversation in conversations:
            if examples := self.examples_of(conversation):
                yield Tokenised(conversation.key(), examples)

    def _encode(self, example: Example) -> tuple[Tokens, list[slice]]:
        """The tokens, and those of each answer. A token can join the end of a prompt to an answer, and then counts."""
        encoding = self._template.vocabulary.backend.encode(example.text)
        begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
        firsts = np.searchsorted(ends, [answer.begin for answer in example.answers], "right")
        lasts = np.searchsorted(begins, [answer.end for answer in example.answers], "left")
        # Nothing predicts the first token.
        spans = [slice(max(int(first), 1), int(last)) for first, last in zip(firsts, lasts, strict=True)]
        return np.array(encoding.ids, np.uint32), spans

    def examples_of(self, conversation: Conversation) -> list[Tokens]:
        kept: list[Tokens] = []
        longest, last_turn, endless_turns = 0, 0, []
        for example in examples_of(conversation, self._template):
            tokens, spans = self._encode(example)
            longest = max(longest, len(tokens))
            fitting = [span for span in spans if span.stop <= self._most_tokens]
            for answer, span in zip(example.answers, fitting, strict=False):
                if self._stops.isdisjoint(tokens[span].tolist()):
                    endless_turns.append(conversation.turns[answer.turn])
                tokens[span] |= COUNTED
                last_turn = answer.turn
            if fitting:
                kept.append(tokens if len(tokens) <= self._most_tokens else tokens[: fitting[-1].stop])
            if spans[-1].start > self._most_tokens and example.answers[-1].turn < len(conversation.turns) - 1:
                # Later prompts are longer still, so only the last example is encoded, for the report's sake.
                longest = max(longest, self._length_of_last_example(conversation))
                break
        if kept:
            require_traces(conversation.with_turns(conversation.turns[: last_turn + 1]), self._template)
        if endless_turns:
            raise BadInput(
                f"{conversation.place}: the chat template ends {endless_turns[0].place} with no token that the model "
                f"stops on. Use --chat-template {self._template.fitting}."
            )
        self._count(conversation, kept, longest)
        return kept

    def _length_of_last_example(self, conversation: Conversation) -> int:
        last = max(i for i, turn in enumerate(conversation.turns) if turn.counts)
        text = "".join(self._template.prompt_and_answer(conversation.with_turns(conversation.turns[: last + 1])))
        return len(self._template.vocabulary.backend.encode(text))

    def _count(self, conversation: Conversation, kept: list[Tokens], longest: int) -> None:
        tally = self.tally
        tally.read += 1
        tally.longest = max(tally.longest, longest)
        if conversation.preference == "bad":
            tally.bad += 1
        elif not kept:
            tally.too_long += longest > 0
            tally.unanswered += longest == 0
            tally.first_dropped = tally.first_dropped or conversation.place
        else:
            if longest > self._most_tokens:
                tally.cut += 1
                tally.first_cut = tally.first_cut or conversation.place
            tally.pairs += conversation.preference == "chosen"
            tally.divided += len(kept) > 1
            if (length := max(map(len, kept))) > tally.longest_kept:
                tally.longest_kept, tally.longest_record = length, conversation.place
            tally.lengths.update(map(len, kept))
            tally.tokens += sum(map(len, kept))
            tally.counted += sum(int(np.count_nonzero(tokens & COUNTED)) for tokens in kept)


def padded_rows(examples: Iterable[Tokens], seq_len: int) -> Iterator[Tokens]:
    """One for each example, in their order. The padding is token 0."""
    for tokens in examples:
        row = np.zeros(seq_len + 1, np.uint32)
        row[: len(tokens)] = tokens
        yield row


def marked(tokens: Tokens, vocabulary: Vocabulary) -> str:
    """The text of an example, with [[ and ]] around the tokens that count. Of a long stretch, the ends are shown."""

    def decode(ids: list[int]) -> str:
        half = MOST_SHOWN_TOKENS // 2
        ends = [ids] if len(ids) <= MOST_SHOWN_TOKENS else [ids[:half], ids[-half:]]
        return " [...] ".join(vocabulary.backend.decode(end, skip_special_tokens=False) for end in ends)

    parts = []
    for counts, stretch in groupby(tokens, lambda token: bool(token & COUNTED)):
        part = decode([int(token & ~COUNTED) for token in stretch])
        parts.append(f"[[{part}]]" if counts else part)
    return "".join(parts if len(parts) <= 16 else [*parts[:8], " [...] ", *parts[-8:]])
