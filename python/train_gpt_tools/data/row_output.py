"""From conversations to files of rows: how long the rows are, and which conversations validate."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import batches, packing, rows, split
from train_gpt_tools.data.job import Job, Result, leaves_none, only, source_name
from train_gpt_tools.data.layouts import conversation_of
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import (
    MOST_SEQ_LEN,
    Tokens,
    rows_layout,
)
from train_gpt_tools.data.sources import Item
from train_gpt_tools.data.split import MOST_DEFAULT_VAL_TOKENS
from train_gpt_tools.data.spool import Spool, spooled
from train_gpt_tools.data.templates import Template
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub

LEAST_TO_VALIDATE = 10  # Conversations.


def _require_answers(tally: rows.Tally, name: str, most: int) -> None:
    if tally.kept == 0 and tally.too_long:
        raise BadInput(f"no answer in {name} ends within {most} tokens. --seq-len {tally.longest - 1} would hold all.")
    if tally.kept == 0:
        labelled = f" {tally.bad:,} have the label false." if tally.bad else ""
        raise BadInput(f"no record of {name} has an assistant's answer to learn from.{labelled}")


def _held_out_conversations(spool: Spool, tally: rows.Tally, job: Job) -> tuple[set[int], list[str]]:
    """Their keys, and a note if there are none."""
    wanted = job.arguments.val_tokens
    if job.val_items is not None or wanted == 0:
        return set(), []
    if wanted is None and tally.kept < LEAST_TO_VALIDATE:
        return set(), ["With fewer than ten conversations none is held out, so there is no validation."]
    if wanted is not None and wanted >= tally.tokens:
        raise leaves_none(job, f"{tally.kept:,} conversations, of {tally.tokens:,} tokens in all,")
    conversations = map(rows.from_array, spool.read())
    if wanted is None and tally.tokens <= 10 * MOST_DEFAULT_VAL_TOKENS:
        keys = split.held_out_keys(((each.key, 1) for each in conversations), tally.kept // 10, at_least_one=True)
    else:
        sizes = ((each.key, each.size()) for each in conversations)
        keys = split.held_out_keys(sizes, wanted or MOST_DEFAULT_VAL_TOKENS, at_least_one=True)
    return keys, [] if keys else [
        "The conversations are all the same, so none is held out, and there is no validation."
    ]


class RowShape(NamedTuple):
    seq_len: int  # The files' T.
    room: int  # The tokens up to which a packed row is filled.
    multiple: int = 1  # The number of training rows is a multiple of this.


def _row_shape(arguments: Namespace, most: int, lengths: Counter[int], longest: int, in_a_row: int | None) -> RowShape:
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


def _note_on_long_ones(room: int, longest: rows.Tally) -> list[str]:
    """Says which record sets T, if that is far more than the other rows need."""
    if room <= 1 or longest.longest_kept <= 2 * room:
        return []
    return [
        f"Rows are filled up to {room:,} tokens, and a longer conversation has one to itself. Memory is planned for "
        f"the longest, which is {longest.longest_record}, with {longest.longest_kept:,}. --seq-len sets a limit."
    ]


def write_conversations(job: Job) -> Result:
    arguments = job.arguments
    is_packed = bool(arguments.pack or arguments.row_conversations or arguments.pack_for)
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, arguments.adapter, for_chat=True)
    template = Template(vocabulary, arguments.chat_template, arguments.lora or vocabulary.model.adapter is not None)
    vocabulary.save(job.folder)
    template.save(job.folder)
    context = vocabulary.context()
    most = arguments.seq_len or min(context or MOST_SEQ_LEN, MOST_SEQ_LEN)
    if context and most > context:
        say(f"warning: --seq-len {most} is more than the context of {vocabulary.name}, which is {context}.")
    of_input, of_val = rows.Tokeniser(template, most + 1), rows.Tokeniser(template, most + 1)

    def arrays(tokeniser: rows.Tokeniser, items: Iterable[Item]) -> Iterator[Tokens]:
        conversations = map(conversation_of, only(items, (Record,), "conversations"))
        return (each.to_array() for each in tokeniser.tokenise(conversations))

    totals: Counter[str] = Counter()

    def counted(part: str, conversations: Iterable[rows.Tokenised]) -> Iterator[Tokens]:
        for each in conversations:
            totals[f"{part}_conversations"] += len(each.examples)
            totals[f"{part}_tokens"] += each.size()
            yield from each.examples

    # The length of a row and the split depend on the whole input, so the tokens first go to scratch files.
    with (
        spooled(arrays(of_val, job.val_items or ()), job.folder) as val_spool,
        spooled(arrays(of_input, job.items), job.folder) as spool,
    ):
        _require_answers(of_input.tally, source_name(arguments), most)
        if job.val_items is not None:
            _require_answers(of_val.tally, f"--val-data {', '.join(arguments.val_data)}", most)
        longest = max(of_input.tally, of_val.tally, key=lambda tally: tally.longest_kept)
        example = rows.marked(rows.from_array(next(spool.read())).examples[0], vocabulary)
        keys, no_validation = _held_out_conversations(spool, of_input.tally, job)

        def training_part(for_the_last_time: bool = False) -> Iterator[rows.Tokenised]:
            return (each for each in map(rows.from_array, spool.read(for_the_last_time)) if each.key not in keys)

        def training_examples() -> Iterator[Tokens]:
            return chain.from_iterable(each.examples for each in training_part())

        shape_for = partial(_row_shape, arguments, most, of_input.tally.lengths, longest.longest_kept)
        if arguments.pack_for:
            seq_len, room, multiple = _shape_for_steps(arguments, shape_for, training_examples)
        else:
            seq_len, room, multiple = shape_for(arguments.row_conversations)

        held_out = (each for each in map(rows.from_array, spool.read()) if each.key in keys)
        val = chain(map(rows.from_array, val_spool.read()), held_out)
        train = training_part(for_the_last_time=True)
        writer = job.writer(rows_layout(seq_len, vocabulary.fingerprint(), is_packed))
        for part, conversations in (("val", val), ("train", train)):
            examples = counted(part, conversations)
            if is_packed:
                writer.write_rows(part, packing.packed_rows(examples, room, multiple if part == "train" else 1))
            else:
                writer.write_rows(part, rows.padded_rows(examples, seq_len))

    notes = ["The first conversation, with the counted tokens in [[ ]]:", example, "", *template.notes]
    notes += of_input.tally.summary(most)
    if job.val_items is not None:
        notes += ["In --val-data:", *of_val.tally.summary(most)]
    notes += _note_on_long_ones(room, longest) + no_validation
    facts: dict[str, int | str] = {
        **totals,
        "longest_record": longest.longest_record,
        "longest_tokens": longest.longest_kept,
    }
    return Result(writer.shards, seq_len, notes, facts, is_packed)
