"""Text to GPT-2 tokens, on every core."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import hub
import numpy as np
import tokenizers
from command import BadInput, gist, pip_install
from documents import END_OF_TEXT, Piece
from shards import Tokens

BATCH_CHARACTERS = 1 << 20
BATCH_PIECES = 1 << 13
BATCHES_IN_FLIGHT = 2  # The library spreads one over the cores while Python unpacks another and reads the next.


def _load(name: str, folder: Path) -> tokenizers.Tokenizer:
    if not tokenizers.__version__.startswith("0."):
        raise BadInput(f"tokenizers {tokenizers.__version__} has another interface. Run: {pip_install('tokenizers<1')}")
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if not whole.is_file() and not (vocab.is_file() and merges.is_file()):
        raise BadInput(f"--tokenizer {name} has neither a tokenizer.json, nor a vocab.json and a merges.txt.")
    try:
        if whole.is_file():
            return tokenizers.Tokenizer.from_file(str(whole))
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:  # It raises no narrower type.
        raise BadInput(f"--tokenizer {name} is damaged: {gist(error)}.") from None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


class Encoder:
    def __init__(self, name: str) -> None:
        self._folder = hub.folder_with(name, hub.TOKENIZER_FILES)
        self._tokenizer = _load(name, self._folder)
        vocab = self._tokenizer.get_vocab()
        if END_OF_TEXT not in vocab or not isinstance(self._tokenizer.model, tokenizers.models.BPE):
            raise BadInput(f"--tokenizer {name} is not of GPT-2's kind: BPE, with {END_OF_TEXT} between documents.")
        if max(vocab.values()) >= 1 << 16:
            raise BadInput(f"--tokenizer {name} has {len(vocab):,} tokens, and a token file has room for 65,536.")
        self._end_of_text: int = vocab[END_OF_TEXT]
        # A saved tokenizer remembers these from its last use.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # A record that mentions the marker does not end there.

    def save(self, folder: Path) -> None:
        self._tokenizer.model.save(str(folder))  # vocab.json and merges.txt, which the source may lack.
        hub.copy_tokenizer(self._folder, folder)

    def encode(self, pieces: Iterable[Piece]) -> Iterator[Tokens]:
        """In the order of the pieces, with an end-of-text token before each document."""
        with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
            pending: deque[Future[Tokens]] = deque()
            for batch in _batches(pieces):
                if len(pending) == BATCHES_IN_FLIGHT:
                    yield pending.popleft().result()
                pending.append(pool.submit(self._encode_batch, batch))
            yield from (future.result() for future in pending)

    def _encode_batch(self, batch: list[Piece]) -> Tokens:
        encodings = self._tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
        tokens: list[int] = []
        for piece, encoding in zip(batch, encodings, strict=True):
            if piece.starts_document:
                tokens.append(self._end_of_text)
            tokens += encoding.ids
        return np.array(tokens, "<u2")
