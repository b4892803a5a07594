"""Which part of the input validates.

Each conversation, or piece of a document, has a key, which is a hash of its content. Those with the lowest keys are
held out. So the sample does not depend on the file's order, and duplicates, which share a key, stay on one side.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xxhash

from train_gpt_tools.data.encoder import Stretch
from train_gpt_tools.data.shards import Tokens

MOST_DEFAULT_VAL_TOKENS = 1 << 20
PIECE_TOKENS = 2048
LEAST_PIECE_TOKENS = 16


def held_out_keys(entries: Iterable[tuple[int, int]], wanted: int, at_least_one: bool) -> set[int]:
    """Each entry is a key and a size. The sizes of the keys that are returned add up to about `wanted`.

    Only the lowest keys are kept in memory, so that depends on `wanted` and not on the input. One key always trains.
    """
    sizes: Counter[int] = Counter()  # With all the duplicates.
    highest_first: list[tuple[int, int]] = []
    distinct = 0  # The size of one entry for each key that is kept.
    bound = 1 << 64  # This key was dropped, so it and all above it are out.
    for key, size in entries:
        if key >= bound:
            continue
        if key not in sizes:
            heapq.heappush(highest_first, (-key, size))
            distinct += size
        sizes[key] += size
        # Some are kept in reserve, since a key with many duplicates may turn out to be too large.
        while len(sizes) > 16 and distinct - highest_first[0][1] > 2 * wanted:
            negated, dropped = heapq.heappop(highest_first)
            bound, distinct = -negated, distinct - dropped
            del sizes[bound]

    chosen: set[int] = set()
    for key in sorted(sizes):
        if sizes[key] <= 2 * wanted and len(chosen) + 1 < len(sizes):  # Taking it gets no further from the aim.
            chosen.add(key)
            wanted -= sizes[key]
    if at_least_one and not chosen and len(sizes) > 1:
        chosen.add(min(sorted(sizes), key=sizes.__getitem__))
    return chosen


def pieces_of(stretches: Iterable[Stretch]) -> Iterator[Tokens]:
    """Cuts each document every PIECE_TOKENS, counted from its start, so that equal documents give equal pieces."""
    rest = np.empty(0, np.uint32)
    for tokens, ends_document in stretches:
        rest = np.concatenate([rest, tokens]) if len(rest) else tokens
        # A document's end stays with the piece before it. Alone, it could be as little as the token that stops.
        while len(rest) >= 2 * PIECE_TOKENS:
            yield rest[:PIECE_TOKENS]
            rest = rest[PIECE_TOKENS:]
        if ends_document:
            yield rest
            rest = rest[:0]


def _key_of(tokens: Tokens) -> int:
    return int(xxhash.xxh3_64_intdigest(tokens.tobytes()))


def _part_length(wanted: int) -> int:
    return max(wanted // 4, LEAST_PIECE_TOKENS)


def shared_cuts(sources: list[tuple[Callable[[], Iterable[Tokens]], int]]) -> dict[int, int]:
    """A piece that two sources share must be cut alike in both, or its parts would not know each other.

    Each source is a reader of its pieces, and how many tokens it holds out. Only a small one cuts any. This maps the
    key of each piece that is cut to the shortest length that a source wants for its parts.
    """
    cuts: dict[int, int] = {}
    # The largest source's own length needs no entry, and nor does one that no piece is long enough for.
    bound = min(max(_part_length(wanted) for _, wanted in sources), PIECE_TOKENS // 2)
    for read, wanted in sorted(sources, key=lambda source: -source[1]):
        if (length := _part_length(wanted)) < bound:
            cuts |= {_key_of(piece): length for piece in read() if len(piece) > 4 * length}
    return cuts


def keyed_pieces(pieces: Iterable[Tokens], wanted: int, cuts: dict[int, int]) -> Iterator[tuple[int, Tokens]]:
    """A piece that is larger than the whole validation set is cut further, so that a short text is split too."""
    for piece in pieces:
        key = _key_of(piece)
        length = cuts.get(key, _part_length(wanted))
        if len(piece) <= 4 * length:
            yield key, piece
        else:
            yield from ((_key_of(part), part) for part in np.array_split(piece, len(piece) // length))
