"""From conversations to files of rows, and which of the conversations validate."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import general_output, held_out, packing, row_shape, rows, split
from train_gpt_tools.data.job import Job, Result, leaves_none, only, only_duplicates
from train_gpt_tools.data.layouts import conversation_of
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import MOST_SEQ_LEN, Layout, Shard, Tokens, rows_layout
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


class Part(NamedTuple):
    """Some of the conversations, as tokens in a scratch file."""

    spool: Spool
    tally: rows.Tally

    def read(self, for_the_last_time: bool = False) -> Iterator[rows.Tokenised]:
        return map(rows.from_array, self.spool.read(for_the_last_time))


def _held_out_conversations(part: Part, job: Job, total: int) -> tuple[set[int], list[str]]:
    """Their keys, and a note if there are none. `total` counts the conversations of all sources."""
    wanted, tally = job.arguments.val_tokens, part.tally
    if job.val_items is not None or wanted == 0:
        return set(), []
    if wanted is None and total < LEAST_TO_VALIDATE:
        return set(), ["With fewer than ten conversations none is held out, so there is no validation."]
    if wanted is not None and wanted >= tally.tokens:
        raise leaves_none(job, f"{tally.kept:,} conversations, of {tally.tokens:,} tokens in all,")
    if wanted is None and tally.tokens <= 10 * MOST_DEFAULT_VAL_TOKENS:
        keys = split.held_out_keys(((each.key, 1) for each in part.read()), tally.kept // 10, at_least_one=True)
    else:
        sizes = ((each.key, each.size()) for each in part.read())
        keys = split.held_out_keys(sizes, wanted or MOST_DEFAULT_VAL_TOKENS, at_least_one=True)
    return keys, [] if keys else [
        "The conversations are all the same, so none is held out, and there is no validation."
    ]


@dataclass(frozen=True)
class Input:
    """All that the job has read. What one source holds out, no other trains on."""

    sources: list[Part]
    val: Part  # From --val-data.
    replay: Part  # It trains with the first source, and none of it is held out.
    keys: set[int]  # Of those that are held out.
    notes: list[str]

    def training(self, index: int, for_the_last_time: bool = False) -> Iterator[rows.Tokenised]:
        parts = [self.sources[index], *([self.replay] if index == 0 else [])]
        return (each for part in parts for each in part.read(for_the_last_time) if each.key not in self.keys)

    def training_examples(self) -> Iterator[Tokens]:
        conversations = chain.from_iterable(map(self.training, range(len(self.sources))))
        return chain.from_iterable(each.examples for each in conversations)


def _tokenise(job: Job, template: Template, most: int, stack: ExitStack) -> Input:
    """The length of a row and the split depend on the whole input, so the tokens first go to scratch files."""
    arguments, notes = job.arguments, []
    keeper = stack.enter_context(held_out.keeper(job.folder)) if arguments.keep_held_out else None

    def read(items: Iterable[Item] | None, label: str, heading: list[str], may_validate: bool) -> Part:
        tokeniser, convert = rows.Tokeniser(template, most + 1), conversation_of
        if keeper and may_validate:
            convert = keeper.conversation_of
        conversations = map(convert, only(items or (), (Record,), "conversations"))
        arrays = (each.to_array() for each in tokeniser.tokenise(conversations))
        part = Part(stack.enter_context(spooled(arrays, job.folder)), tokeniser.tally)
        if items is not None:
            _require_answers(part.tally, label, most)
            notes.extend([*heading, *part.tally.summary(most)])
        return part

    sources = [
        read(source.items, source.label, [f"In {source.label}:"] * bool(source.name), job.val_items is None)
        for source in job.sources
    ]
    val = read(job.val_items, f"--val-data {', '.join(arguments.val_data)}", ["In --val-data:"], True)
    replay = read(job.replay_items, f"--replay {arguments.replay}", ["In the replay:"], False)
    keys: set[int] = set()
    for source, part in zip(job.sources, sources, strict=True):
        its_keys, its_notes = _held_out_conversations(part, job, sum(one.tally.kept for one in sources))
        keys |= its_keys
        notes += map(source.note, its_notes)
    if keeper and (keys or job.val_items is not None):
        keeper.write(keys or None)
    return Input(sources, val, replay, keys, notes)


def _write_rows(job: Job, data: Input, layout: Layout, shape: row_shape.RowShape) -> tuple[list[Shard], Counter[str]]:
    """Returns how many conversations and tokens train and validate, too."""
    writer = job.writer(layout)
    totals: Counter[str] = Counter()

    def counted(part: str, conversations: Iterable[rows.Tokenised]) -> Iterator[Tokens]:
        for each in conversations:
            totals[f"{part}_conversations"] += len(each.examples)
            totals[f"{part}_tokens"] += each.size()
            yield from each.examples

    def write(part: str, conversations: Iterable[rows.Tokenised], source: str = "") -> None:
        examples, multiple = counted(part, conversations), shape.multiple if part == "train" else 1
        if layout.is_packed:
            writer.write_rows(part, packing.packed_rows(examples, shape.room, multiple), source)
        else:
            writer.write_rows(part, rows.padded_rows(examples, shape.seq_len), source)

    write("val", data.val.read())
    for index, source in enumerate(job.sources):
        write("val", (each for each in data.sources[index].read() if each.key in data.keys), source.name)
        write("train", data.training(index, for_the_last_time=True), source.name)
        if writer.shards[-1].split != "train":
            raise only_duplicates(source)
    return writer.shards, totals


def write_conversations(job: Job) -> Result:
    arguments = job.arguments
    is_packed = bool(arguments.pack or arguments.row_conversations or arguments.pack_for)
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, arguments.adapter, for_chat=True)
    template = Template(vocabulary, arguments.chat_template, arguments.lora or vocabulary.model.adapter is not None)
    template.save(job.folder)
    context = vocabulary.context()
    most = arguments.seq_len or min(context or MOST_SEQ_LEN, MOST_SEQ_LEN)
    if context and most > context:
        say(f"warning: --seq-len {most} is more than the context of {vocabulary.name}, which is {context}.")

    with ExitStack() as stack:
        data = _tokenise(job, template, most, stack)
        example = rows.marked(next(data.sources[0].read()).examples[0], vocabulary)
        tallies = [part.tally for part in (*data.sources, data.replay)]
        longest = max(*tallies, data.val.tally, key=lambda tally: tally.longest_kept)
        needed = longest.longest_kept
        if arguments.general and template.is_chat_model:
            # train_gpt cuts a watched row to the run's length. A packed row has no padding, so more room is free.
            longest_general = general_output.write_rows(template, job.folder)
            needed = max(needed, longest_general) if is_packed else needed
        lengths = sum((tally.lengths for tally in tallies), Counter[int]())
        shape = row_shape.choose_shape(arguments, most, lengths, needed, data.training_examples)
        layout = rows_layout(shape.seq_len, vocabulary.fingerprint(), is_packed)
        shards, totals = _write_rows(job, data, layout, shape)

    notes = ["The first conversation, with the counted tokens in [[ ]]:", example, "", *template.notes, *data.notes]
    notes += row_shape.note_on_long_ones(shape.room, longest)
    facts: dict[str, int | str] = {
        **totals,
        "longest_record": longest.longest_record,
        "longest_tokens": longest.longest_kept,
    }
    return Result(shards, shape.seq_len, notes, facts, is_packed)
