"""Writes rows of packed conversations for dev/gpu/parts.sh, cut from the bytes of a text. It needs no library.

Usage: packed_rows.py TEXT ROW_LENGTH FILE
"""

import itertools
import random
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

ROWS = 256
COUNTS, BEGINS = 1 << 31, 1 << 30  # docs/data.md describes the file.


def conversation(text: Iterator[int], length: int) -> list[int]:
    """Its first third is the question, which does not count towards the loss."""
    first, *rest = itertools.islice(text, length)
    return [first | BEGINS, *(byte | COUNTS * (at >= length // 3) for at, byte in enumerate(rest))]


def main(text_file: str, row_length: int, file: str) -> None:
    text, lengths = itertools.cycle(Path(text_file).read_bytes()), random.Random(1)
    values, offsets = [], [0]
    for _ in range(ROWS):
        room = row_length + 1
        while (length := lengths.randint(3, row_length // 4)) <= room:
            values += conversation(text, length)
            room -= length
        offsets.append(len(values))
    header = [20261226, 2, len(values), row_length, 0, 0, ROWS]
    words = header + [0] * (256 - len(header)) + values + offsets
    Path(file).write_bytes(struct.pack(f"<{len(words)}I", *words))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
