"""Text that is already tokenised: NumPy's .npy files, and files of bare ids such as nanoGPT's train.bin."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data import streams

BARE_FORMATS: dict[str, np.dtype[Any]] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
BLOCK_IDS = 1 << 18
MOST_IDS = 1 << 24  # Far more than any vocabulary has.


class Ids(NamedTuple):
    file: str
    ids: NDArray[Any]


def _blocks(name: str, stream: streams.Stream, dtype: np.dtype[Any], advice: str) -> Iterator[Ids]:
    while data := stream.read(BLOCK_IDS * dtype.itemsize):
        if len(data) % dtype.itemsize:
            raise BadInput(f"{name} ends in the middle of a {dtype.name} id. {advice}")
        ids = np.frombuffer(data, dtype)
        if len(bad := ids[(ids < 0) | (ids.astype(np.int64) >= MOST_IDS)]):
            raise BadInput(f"{name} holds {bad[0]}, which is no token id. {advice}")
        yield Ids(name, ids)


def bare_ids(name: str, stream: streams.Stream, format_name: str) -> Iterator[Ids]:
    (other,) = set(BARE_FORMATS) - {format_name}
    advice = f"If its ids are {other}, use --format {other}."
    for number, block in enumerate(_blocks(name, stream, BARE_FORMATS[format_name], advice)):
        # Every second number is then the upper half of a 32-bit id, which is 0 to 3 in any vocabulary.
        lower, upper = block.ids[::2], block.ids[1::2]
        if number == 0 and format_name == "uint16" and len(upper) >= 32 and upper.max() < 4 <= lower.max():
            raise BadInput(f"{name} has almost nothing in every second uint16, so its ids are wider. {advice}")
        yield block


def npy_ids(name: str, stream: streams.Stream) -> Iterator[Ids]:
    """np.load would hold the whole array in memory, so NumPy reads just the header."""
    try:
        is_old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise BadInput(f"{name} is cut short or damaged: {gist(error)}. Make or fetch it again.") from None
    if dtype.kind not in "iu":
        raise BadInput(f"{name} holds {dtype.name} values, and token ids are integers. Save it as uint32.")
    if by_columns:
        raise BadInput(f"{name} is stored column by column. Save np.ascontiguousarray of it.")
    count = 0
    for block in _blocks(name, stream, dtype, "Make it again, with token ids only."):
        count += len(block.ids)
        yield block
    if count != math.prod(shape):
        raise BadInput(f"{name} has {count:,} ids, and its header says {math.prod(shape):,}. Make or fetch it again.")
