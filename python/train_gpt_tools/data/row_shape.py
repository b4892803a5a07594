"""How long the rows of conversations are, and how full they are packed."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from train_gpt_tools.data import batches, packing, rows
from train_gpt_tools.data.shards import Tokens


class RowShape(NamedTuple):
    seq_len: int  # The files' T.
    room: int  # The tokens up to which a packed row is filled.
    multiple: int = 1  # The number of training rows is a multiple of this.


def _shape(arguments: Namespace, most: int, lengths: Counter[int], longest: int, in_a_row: int | None) -> RowShape:
    """No row has more than `most` inputs."""
    if in_a_row:
        room = min(packing.room_for(in_a_row, lengths), most + 1)
    elif arguments.pack:
        room = (arguments.seq_len or min(packing.DEFAULT_SEQ_LEN, most)) + 1
    else:
        room = 0
    inputs = max(room, longest) - 1
    rounded = -(-inputs // 8) * 8  # Matrix products like multiples of 8.
    return RowShape(arguments.seq_len or min(rounded, most), room)


def _shape_for_steps(
    arguments: Namespace, shape_for: Callable[[int], RowShape], examples: Callable[[], Iterable[Tokens]]
) -> RowShape:
    """The rows that suit finetune's steps. `examples` reads the training part anew each time."""
    device, micro_batch = arguments.pack_for, arguments.micro_batch
    lengths = Counter(map(len, examples()))
    count, tokens = lengths.total(), sum(length * times for length, times in lengths.items())
    unpacked = batches.Conversations(count, tokens, count, max(lengths), is_packed=False)
    shape = shape_for(arguments.row_conversations or batches.row_conversations(device, unpacked, micro_batch or 1))
    row_count = sum(1 for _ in packing.packed_rows(examples(), shape.room))
    packed = batches.Conversations(count, tokens, row_count, shape.seq_len, is_packed=True)
    return shape._replace(multiple=batches.rows_multiple(device, packed, micro_batch, arguments.batch_tokens))


def choose_shape(
    arguments: Namespace, most: int, lengths: Counter[int], longest: int, examples: Callable[[], Iterable[Tokens]]
) -> RowShape:
    shape_for = partial(_shape, arguments, most, lengths, longest)
    if arguments.pack_for:
        return _shape_for_steps(arguments, shape_for, examples)
    return shape_for(arguments.row_conversations)


def note_on_long_ones(room: int, longest: rows.Tally) -> list[str]:
    """Says which record sets T, if that is far more than the other rows need."""
    if room <= 1 or longest.longest_kept <= 2 * room:
        return []
    return [
        f"Rows are filled up to {room:,} tokens, and a longer conversation has one to itself. Memory is planned for "
        f"the longest, which is {longest.longest_record}, with {longest.longest_kept:,}. --seq-len sets a limit."
    ]
