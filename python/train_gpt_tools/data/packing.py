"""Several conversations in a row, so that the trainer computes no padding.

The method is best fit, longest first, which leaves little room unused:

    for each conversation of a group, from the longest to the shortest:
        put it into the fullest row that still has room for it, or else begin a new row

Only one group is in memory at a time. A conversation that is longer than a row's room has a row to itself.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from train_gpt_tools.data.shards import FIRST, Tokens

DEFAULT_SEQ_LEN = 2048
GROUP_CONVERSATIONS = 1 << 14
GROUP_TOKENS = 1 << 22


def room_for(conversations: int, lengths: Counter[int]) -> int:
    """The tokens that a row needs to hold that many conversations on average. `lengths` counts those of each length.

    It is that many times the mean length. In the mean, a conversation that has a row to itself counts as one row's
    room and no more. Otherwise a single very long one would lengthen every row.
    """
    count = lengths.total()
    conversations = min(conversations, count)

    def is_enough(room: int) -> bool:
        tokens = sum(min(length, room) * times for length, times in lengths.items())
        return room * count >= conversations * tokens

    rooms = range(1, conversations * max(lengths) + 1)
    return rooms[bisect_left(rooms, True, key=is_enough)]


def best_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Each row as indices into `lengths`, in rising order. Ties go to the lower index, so the result never varies."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # The room that a row has left, and its number. The fullest row comes first.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(spaces, (lengths[index], 0))
        if place < len(spaces):
            left, number = spaces.pop(place)
        else:
            left, number = room, len(rows)
            rows.append([])
        rows[number].append(index)
        insort(spaces, (left - lengths[index], number))
    # A row stands where its longest conversation stood in the input, or the file would be sorted by length.
    rows.sort(key=lambda row: row[0])
    return [sorted(row) for row in rows]


def _groups(examples: Iterable[Tokens]) -> Iterator[list[Tokens]]:
    group: list[Tokens] = []
    tokens = 0
    for example in examples:
        group.append(example)
        tokens += len(example)
        if len(group) == GROUP_CONVERSATIONS or tokens >= GROUP_TOKENS:
            yield group
            group, tokens = [], 0
    yield group


def _joined(examples: Sequence[Tokens]) -> Tokens:
    row = np.concatenate(examples)
    starts = np.cumsum([0, *map(len, examples[:-1])])
    row[starts] |= FIRST
    return row


def _divide(rows: list[list[int]], times: int) -> None:
    """Makes that many more rows, as far as it can, each time by halving the row that has the most conversations."""
    for _ in range(times):
        place = max(range(len(rows)), key=lambda place: len(rows[place]))
        row, half = rows[place], len(rows[place]) // 2
        if half == 0:
            return
        rows[place : place + 1] = [row[:half], row[half:]]


def packed_rows(examples: Iterable[Tokens], room: int, step_rows: int = 1) -> Iterator[Tokens]:
    """The rows have no padding. The bit FIRST marks where each conversation begins.

    Each group makes a multiple of `step_rows` rows, if it has the conversations. An epoch is then whole steps.
    """
    for group in filter(None, _groups(examples)):
        rows = best_fit([len(example) for example in group], room)
        _divide(rows, -len(rows) % step_rows)
        for indices in rows:
            yield _joined([group[index] for index in indices])
