"""The files that the trainer reads: a header of 256 int32 words, then tokens. docs/data.md gives the layouts."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = NDArray[np.uint32]

HEADER_BYTES = 1024
MOST_TOKENS = 2**31 - 1
MOST_SEQ_LEN = 1 << 24
COUNTED = np.uint32(1 << 31)  # In a row, this bit marks a token that counts as a target.


@dataclass(frozen=True)
class Layout:
    magic: int
    version: int
    dtype: str
    fingerprint: int  # Of the tokenizer, or 0.
    seq_len: int = 0  # Of a file of rows.

    def header(self, count: int) -> bytes:
        words = struct.pack("<4iQ", self.magic, self.version, count, self.seq_len, self.fingerprint)
        return words.ljust(HEADER_BYTES, b"\0")


def stream_layout(vocab_size: int, fingerprint: int) -> Layout:
    """Both are llm.c's."""
    return Layout(20240520, 1, "<u2", fingerprint) if vocab_size <= 1 << 16 else Layout(20240801, 7, "<u4", fingerprint)


def rows_layout(seq_len: int, fingerprint: int) -> Layout:
    return Layout(20261226, 1, "<u4", fingerprint, seq_len)


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    tokens: int


class TokenQueue:
    """Arrays of tokens as one stream, which can be taken apart anywhere. They wait in it as `dtype`."""

    def __init__(self, arrays: Iterable[Tokens], dtype: str = "<u4") -> None:
        self._arrays: Iterator[Tokens] = (array.astype(dtype, copy=False) for array in arrays)
        self._ahead: deque[Tokens] = deque()
        self._count = 0  # Of the tokens in _ahead.

    def count_up_to(self, most: int) -> int:
        """How many tokens are left, if fewer than `most`. Holds that many in memory."""
        while self._count < most and (array := next(self._arrays, None)) is not None:
            self._ahead.append(array)
            self._count += len(array)
        return min(self._count, most)

    def take(self, most: int) -> Iterator[Tokens]:
        while most > 0 and self.count_up_to(1):
            array = self._ahead.popleft()
            if len(array) > most:
                self._ahead.appendleft(array[most:])
            taken = array[:most]
            most, self._count = most - len(taken), self._count - len(taken)
            yield taken


class ShardWriter:
    """Writes the files of one folder. They are numbered in the order in which they are written."""

    def __init__(self, folder: Path, layout: Layout, shard_tokens: int, prefix: str, numbered: bool) -> None:
        self.shards: list[Shard] = []
        self._folder, self._layout, self._prefix, self._numbered = folder, layout, prefix, numbered
        row = layout.seq_len + 1  # A file holds whole rows.
        self._shard_tokens = max(shard_tokens // row, 1) * row

    def write(self, split: str, queue: TokenQueue, most: int = 2**63) -> int:
        """Takes up to `most` tokens from the queue, and returns their number."""
        written = 0
        while written < most and queue.count_up_to(1):
            number = f"_{len(self.shards):06d}" if self._numbered or written else ""
            name = f"{self._prefix}{split}{number}.bin"
            count = self._write_file(self._folder / name, queue.take(min(most - written, self._shard_tokens)))
            self.shards.append(Shard(name, split, count))
            written += count
        return written

    def _write_file(self, path: Path, arrays: Iterable[Tokens]) -> int:
        count = 0
        with path.open("wb") as file:
            file.write(bytes(HEADER_BYTES))  # Until the count is known, this is no token file.
            for array in arrays:
                file.write(array.astype(self._layout.dtype, copy=False).tobytes())
                count += len(array)
            file.seek(0)
            file.write(self._layout.header(count))
        return count
