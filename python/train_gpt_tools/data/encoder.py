"""Documents to tokens, on every core. A long document is encoded in parts, and gets the tokens that it would whole."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from train_gpt_tools.data.documents import Piece
from train_gpt_tools.data.shards import Tokens
from train_gpt_tools.data.vocabulary import Frame, Vocabulary

PART_CHARACTERS = 1 << 14
CONTEXT_CHARACTERS = 64  # On each side of a cut, unless an added token is longer.
MOST_TRIED_CUTS = 64
BATCH_CHARACTERS = 1 << 20
BATCH_PARTS = 1 << 13
BATCHES_IN_FLIGHT = 2  # The library spreads one over the cores while Python unpacks another and reads the next.

# Tokenizers seldom merge across the end of a word, which is where white space begins or letters and digits stop.
LAST_WORD_END = re.compile(r".*(?:\S(?=[ \n])|[^\W_](?=\W))", re.DOTALL)


class Part(NamedTuple):
    """A part that follows a cut repeats the last words before the cut, and their tokens are thrown away.

    Without them, a tokenizer such as Llama 2's would take the part for a new text, and put a space before it.
    """

    text: str
    starts_document: bool
    repeated_tokens: int
    ends_document: bool


class Stretch(NamedTuple):
    """The tokens of one part."""

    tokens: Tokens
    ends_document: bool


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    characters = 0
    for part in parts:
        batch.append(part)
        characters += len(part.text)
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PARTS:
            yield batch
            batch, characters = [], 0
    yield batch


class Encoder:
    def __init__(self, vocabulary: Vocabulary, frame: Frame) -> None:
        self._backend = vocabulary.backend
        self._frame = frame
        added = self._backend.get_added_tokens_decoder().values()
        self._context = max([CONTEXT_CHARACTERS, *(len(token.content) for token in added)])

    def encode(self, pieces: Iterable[Piece]) -> Iterator[Stretch]:
        """In the order of the pieces, with the frame around each document."""
        with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
            pending: deque[Future[list[Stretch]]] = deque()
            for batch in _batches(self._parts(pieces)):
                if len(pending) == BATCHES_IN_FLIGHT:
                    yield from pending.popleft().result()
                pending.append(pool.submit(self._encode_batch, batch))
            for future in pending:
                yield from future.result()

    def _parts(self, pieces: Iterable[Piece]) -> Iterator[Part]:
        text, starts_document, repeated = "", True, 0
        for piece in pieces:
            if piece.starts_document:
                if text:
                    yield Part(text, starts_document, repeated, ends_document=True)
                text, starts_document, repeated = "", True, 0
            text += piece.text
            begin = 0
            while len(text) - begin > PART_CHARACTERS + 2 * self._context:
                end, next_repeated = self._find_cut(text, begin + (self._context if repeated else 0))
                yield Part(text[begin:end], starts_document, repeated, ends_document=False)
                begin, starts_document, repeated = end - (self._context if next_repeated else 0), False, next_repeated
            text = text[begin:]
        if text:
            yield Part(text, starts_document, repeated, ends_document=True)

    def _find_cut(self, text: str, begin: int) -> tuple[int, int]:
        """The last end of a word at which a cut changes no token, and the number of tokens in the context before it."""
        end = begin + PART_CHARACTERS
        for _ in range(MOST_TRIED_CUTS):
            if not (words := LAST_WORD_END.match(text, begin + self._context, end)):
                break
            end = words.end()
            before = self._backend.encode(text[end - self._context : end]).ids
            across = self._backend.encode(text[end - self._context : end + self._context]).ids
            if across[: len(before)] == before:
                return end, len(before)
        return begin + PART_CHARACTERS, 0

    def _encode_batch(self, batch: list[Part]) -> list[Stretch]:
        begin, end = self._frame
        stretches = []
        for part, encoding in zip(batch, self._backend.encode_batch_fast([part.text for part in batch]), strict=True):
            ids = encoding.ids[part.repeated_tokens :]
            # A text may spell out its own frame, as in "<s>[INST] ...</s>".
            if part.starts_document and ids[: len(begin)] != begin:
                ids = begin + ids
            if part.ends_document and ids[-1:] != end:
                ids += end
            stretches.append(Stretch(np.array(ids, np.uint32), part.ends_document))
        return stretches
