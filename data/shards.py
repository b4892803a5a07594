"""llm.c's token files: 256 int32 words (a magic number, a version, the count), then the tokens as uint16."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = NDArray[np.uint16]

MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024
MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    tokens: int


class TokenQueue:
    """Arrays of tokens as one stream, which can be taken apart anywhere."""

    def __init__(self, arrays: Iterable[Tokens]) -> None:
        self._arrays = iter(arrays)
        self._ahead: list[Tokens] = []

    def count_up_to(self, most: int) -> int:
        """How many tokens are left, if fewer than `most`. Holds that many in memory."""
        count = sum(map(len, self._ahead))
        while count < most and (array := next(self._arrays, None)) is not None:
            self._ahead.append(array)
            count += len(array)
        return min(count, most)

    def take(self, most: int) -> Iterator[Tokens]:
        while most > 0 and self.count_up_to(1):
            array = self._ahead.pop(0)
            if len(array) > most:
                self._ahead.insert(0, array[most:])
            yield array[:most]
            most -= len(array)


def write_shard(path: Path, arrays: Iterable[Tokens]) -> int:
    count = 0
    with path.open("wb") as file:
        file.write(bytes(HEADER_BYTES))  # Until the count is known, this is no token file.
        for array in arrays:
            file.write(array.tobytes())
            count += len(array)
        file.seek(0)
        file.write(np.array([MAGIC, VERSION, count], "<i4").tobytes())
    return count


def write_shards(
    queue: TokenQueue, folder: Path, val_tokens: int, shard_tokens: int, prefix: str, numbered: bool
) -> list[Shard]:
    """The first `val_tokens` validate, and the rest train. Names sort in the order of the stream."""
    shards: list[Shard] = []
    while queue.count_up_to(1):
        split, most = ("val", min(val_tokens, shard_tokens)) if val_tokens > 0 else ("train", shard_tokens)
        is_first = not shards or shards[-1].split != split
        name = prefix + split + (f"_{len(shards):06d}" if numbered or not is_first else "") + ".bin"
        shards.append(Shard(name, split, write_shard(folder / name, queue.take(most))))
        val_tokens -= shards[-1].tokens
    return shards
