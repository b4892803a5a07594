"""The files that the trainer reads: a header of 256 int32 words, then tokens. docs/data.md gives the layouts."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from train_gpt_tools.command import BadInput

Tokens: TypeAlias = NDArray[np.uint32]

HEADER_BYTES = 1024
HEADER_FORMAT = "<4iQi"
NARROW_MAGIC, WIDE_MAGIC, ROWS_MAGIC = 20240520, 20240801, 20261226
MOST_TOKENS = 2**31 - 1
MOST_SEQ_LEN = 1 << 24
COUNTED = np.uint32(1 << 31)  # In a row, this bit marks a token that counts as a target.
FIRST = np.uint32(1 << 30)  # In a packed row, this bit marks the first token of a conversation.


@dataclass(frozen=True)
class Layout:
    magic: int
    version: int
    dtype: str
    fingerprint: int  # Of the tokenizer, or 0.
    seq_len: int = 0  # Of a file of rows.
    is_packed: bool = False

    def header(self, count: int, rows: int) -> bytes:
        packed_rows = rows if self.is_packed else 0
        words = struct.pack(HEADER_FORMAT, self.magic, self.version, count, self.seq_len, self.fingerprint, packed_rows)
        return words.ljust(HEADER_BYTES, b"\0")


def stream_layout(vocab_size: int, fingerprint: int) -> Layout:
    """Both are llm.c's."""
    return (
        Layout(NARROW_MAGIC, 1, "<u2", fingerprint)
        if vocab_size <= 1 << 16
        else Layout(WIDE_MAGIC, 7, "<u4", fingerprint)
    )


def rows_layout(seq_len: int, fingerprint: int, packed: bool) -> Layout:
    return Layout(ROWS_MAGIC, 2 if packed else 1, "<u4", fingerprint, seq_len, packed)


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    tokens: int
    rows: int = 0
    source: str = ""  # Its name, in a mixture.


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
        self._shard_tokens = shard_tokens

    def write(self, split: str, queue: TokenQueue, source: str = "", most: int = 2**63) -> int:
        """Takes up to `most` tokens from the queue, and returns their number."""
        written = 0
        while written < most and queue.count_up_to(1):
            self._write_file(split, source, queue.take(min(most - written, self._shard_tokens)))
            written += self.shards[-1].tokens
        return written

    def write_rows(self, split: str, rows: Iterable[Tokens], source: str = "") -> None:
        """A file holds whole rows, and at least one."""
        for _, numbered in groupby(self._with_file_numbers(rows), key=lambda entry: entry[0]):
            self._write_file(split, source, (row for _, row in numbered))

    def _with_file_numbers(self, rows: Iterable[Tokens]) -> Iterator[tuple[int, Tokens]]:
        number, tokens = 0, 0
        for row in rows:
            if tokens + len(row) > self._shard_tokens:
                number, tokens = number + 1, 0
            tokens += len(row)
            yield number, row

    def _next_name(self, split: str, source: str) -> str:
        if source:
            return f"{split}.{source}.{len(self.shards):06d}.bin"
        is_later = any(shard.split == split for shard in self.shards)
        number = f"_{len(self.shards):06d}" if self._numbered or is_later else ""
        return f"{self._prefix}{split}{number}.bin"

    def _write_file(self, split: str, source: str, arrays: Iterable[Tokens]) -> None:
        """In a layout of rows, each array is one row."""
        name, layout = self._next_name(split, source), self._layout
        count, rows = 0, 0
        offsets = bytearray(4)  # Packed rows differ in length, so a table after the tokens says where each begins.
        with (self._folder / name).open("wb") as file:
            file.write(bytes(HEADER_BYTES))  # Until the count is known, this is no token file.
            for array in arrays:
                file.write(array.astype(layout.dtype, copy=False).tobytes())
                count += len(array)
                if layout.seq_len:
                    rows += 1
                if layout.is_packed:
                    offsets += struct.pack("<I", count)
            if layout.is_packed:
                file.write(offsets)
            file.seek(0)
            file.write(layout.header(count, rows))
        self.shards.append(Shard(name, split, count, rows, source))


def is_token_file(path: Path) -> bool:
    """Of any layout. A pipe can be read only once, so it counts as none."""
    if not path.is_file() or path.stat().st_size < HEADER_BYTES:
        return False
    return int(np.fromfile(path, "<i4", 1)[0]) in (NARROW_MAGIC, WIDE_MAGIC, ROWS_MAGIC)


def read_stream(path: Path) -> tuple[Tokens, int]:
    """A token file's tokens, and its tokenizer's fingerprint."""
    with path.open("rb") as file:
        magic, _, count, _, fingerprint, _ = struct.unpack_from(HEADER_FORMAT, file.read(HEADER_BYTES))
        if magic == ROWS_MAGIC:
            raise BadInput(f"{path} holds rows of conversations. Name the records that they were made from.")
        tokens = np.fromfile(file, "<u2" if magic == NARROW_MAGIC else "<u4").astype(np.uint32)
    if len(tokens) != count:
        raise BadInput(f"{path} has {len(tokens):,} tokens, and its header says {count:,}. Make it again.")
    return tokens, fingerprint


def read_rows(path: Path) -> Tokens:
    """Those of a file that is not packed, as a matrix."""
    return np.fromfile(path, "<u4", offset=HEADER_BYTES).reshape(-1, int(np.fromfile(path, "<i4", 4)[3]) + 1)
