"""The three things that prepare.py makes: a stream of tokens from documents, one from ids, and rows of conversations.

Each is written in two parts, validation first. split.py chooses what validates, unless --val-data does. Token ids and
llm.c's presets validate on their start instead.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import rows, split, stopping
from train_gpt_tools.data.documents import Piece, document_pieces
from train_gpt_tools.data.encoder import Encoder, Stretch
from train_gpt_tools.data.layouts import conversation_of
from train_gpt_tools.data.presets import Preset
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import (
    MOST_SEQ_LEN,
    Layout,
    Shard,
    ShardWriter,
    TokenQueue,
    Tokens,
    rows_layout,
    stream_layout,
)
from train_gpt_tools.data.sources import Item
from train_gpt_tools.data.split import MOST_DEFAULT_VAL_TOKENS
from train_gpt_tools.data.spool import Spool, spooled
from train_gpt_tools.data.templates import Template
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub

PACKED_SEQ_LEN = 2048  # The default with --pack, unless a conversation is longer.
LEAST_TO_VALIDATE = 10  # Conversations.


@dataclass(frozen=True)
class Job:
    """What to read, and where to write it."""

    items: Iterable[Item]
    val_items: Iterable[Item] | None  # From --val-data.
    arguments: Namespace
    preset: Preset
    folder: Path

    def writer(self, layout: Layout) -> ShardWriter:
        return ShardWriter(self.folder, layout, self.arguments.shard_tokens, self.preset.prefix, self.preset.numbered)


@dataclass(frozen=True)
class Result:
    shards: list[Shard]
    seq_len: int = 0  # Of rows.
    notes: list[str] = field(default_factory=list)

    def tokens(self, split: str) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)

    def rows(self, split: str) -> int:
        return self.tokens(split) // (self.seq_len + 1)


def _only(items: Iterable[Item], kinds: tuple[type, ...], name: str) -> Iterator[Any]:
    for item in items:
        if not isinstance(item, kinds):
            other = {Piece: "plain text", Record: "records", Ids: "token ids"}[type(item)]
            raise BadInput(f"the input is read as {name}, but has {other} too. Prepare each kind in its own run.")
        yield item


def source_name(arguments: Namespace) -> str:
    return str(", ".join(arguments.inputs) or arguments.dataset or arguments.preset)


def _no_text(job: Job) -> BadInput:
    return BadInput(f"there is no text in {source_name(job.arguments)}.")


def _leaves_none(job: Job, total: str) -> BadInput:
    return BadInput(f"--val-tokens {job.arguments.val_tokens} leaves none of the {total} to train on. Lower it.")


def _write_both(val: Iterable[Tokens], train: Iterable[Tokens], layout: Layout, job: Job) -> list[Shard]:
    writer = job.writer(layout)
    if not writer.write("val", TokenQueue(val)) and job.val_items is not None:
        raise BadInput(f"there is no text in --val-data {', '.join(job.arguments.val_data)}.")
    if not writer.write("train", TokenQueue(train)):
        raise _no_text(job)
    return writer.shards


def _length_of_start(queue: TokenQueue, job: Job) -> int:
    if job.arguments.val_tokens is not None:
        return int(job.arguments.val_tokens)
    if job.preset.val_tokens:
        wanted = int(min(job.preset.val_tokens, job.arguments.shard_tokens))  # llm.c validates on one shard.
        if queue.count_up_to(wanted + 1) > wanted:
            return wanted
        say(f"the input is too short for the preset's {wanted:,} validation tokens, so it gets fewer.")
    return queue.count_up_to(10 * MOST_DEFAULT_VAL_TOKENS) // 10


def _validate_on_start(arrays: Iterable[Tokens], layout: Layout, job: Job) -> Result:
    queue = TokenQueue(arrays, layout.dtype)
    if queue.count_up_to(1) == 0:
        raise _no_text(job)
    writer = job.writer(layout)
    written = writer.write("val", queue, _length_of_start(queue, job))
    if not writer.write("train", queue):
        raise _leaves_none(job, f"{written:,} tokens")
    return Result(writer.shards)


def _validate_on_sample(stretches: Iterable[Stretch], layout: Layout, job: Job) -> Result:
    with spooled(split.pieces_of(stretches), job.folder, layout.dtype) as spool:
        if spool.tokens == 0:
            raise _no_text(job)
        wanted = job.arguments.val_tokens or min(spool.tokens // 10, MOST_DEFAULT_VAL_TOKENS)
        if wanted >= spool.tokens:
            raise _leaves_none(job, f"{spool.tokens:,} tokens")
        sizes = ((key, len(piece)) for key, piece in split.keyed_pieces(spool.read(), wanted))
        keys = split.held_out_keys(sizes, wanted, at_least_one=bool(job.arguments.val_tokens))
        val = (piece for key, piece in split.keyed_pieces(spool.read(), wanted) if key in keys)
        last_reading = split.keyed_pieces(spool.read(for_the_last_time=True), wanted)
        train = (piece for key, piece in last_reading if key not in keys)
        notes = [] if keys else ["There is too little distinct text to hold some out, so there is no validation."]
        return Result(_write_both(val, train, layout, job), notes=notes)


def write_documents(job: Job) -> Result:
    arguments = job.arguments
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2)
    frame = vocabulary.frame(as_in_llmc=arguments.preset is not None)
    vocabulary.save(job.folder)
    if frame.end:
        stopping.save_stop(vocabulary, frame.end[0], job.folder)
    layout = stream_layout(vocabulary.size, vocabulary.fingerprint())

    def encoded(items: Iterable[Item]) -> Iterator[Stretch]:
        pieces = document_pieces(_only(items, (Piece, Record), "documents"), arguments.fields or ("text",))
        return Encoder(vocabulary, frame).encode(pieces)

    def arrays(items: Iterable[Item]) -> Iterator[Tokens]:
        return (stretch.tokens for stretch in encoded(items))

    if job.val_items is not None or arguments.val_tokens == 0:
        return Result(_write_both(arrays(job.val_items or ()), arrays(job.items), layout, job))
    if arguments.preset:
        return _validate_on_start(arrays(job.items), layout, job)
    return _validate_on_sample(encoded(job.items), layout, job)


def write_ids(job: Job, read_again: Callable[[], Iterable[Item]]) -> Result:
    """Only the user knows which tokenizer made the ids, so none is assumed."""
    tokenizer = job.arguments.tokenizer
    if tokenizer:
        vocabulary = Vocabulary(tokenizer)
        vocabulary.save(job.folder)
        size, fingerprint = vocabulary.size, vocabulary.fingerprint()
    else:
        size, fingerprint = 1 + max(int(block.ids.max()) for block in _only(read_again(), (Ids,), "token ids")), 0

    def checked(items: Iterable[Item]) -> Iterator[Tokens]:
        for block in _only(items, (Ids,), "token ids"):
            if (largest := int(block.ids.max())) >= size:
                raise BadInput(
                    f"{block.file} holds the id {largest}, and --tokenizer {tokenizer} has only {size:,} tokens. "
                    "Name the tokenizer that made the ids, or none."
                )
            yield block.ids

    layout = stream_layout(size, fingerprint)
    if job.val_items is None:
        result = _validate_on_start(checked(job.items), layout, job)
    else:
        result = Result(_write_both(checked(job.val_items), checked(job.items), layout, job))
    if not tokenizer:
        result.notes.append(f"The largest id is {size - 1}. With --tokenizer, an export would carry their tokenizer.")
    return result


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
        raise _leaves_none(job, f"{tally.kept:,} conversations, of {tally.tokens:,} tokens in all,")
    conversations = map(rows.unpacked, spool.read())
    if wanted is None and tally.tokens <= 10 * MOST_DEFAULT_VAL_TOKENS:
        keys = split.held_out_keys(((each.key, 1) for each in conversations), tally.kept // 10, at_least_one=True)
    else:
        sizes = ((each.key, each.size()) for each in conversations)
        keys = split.held_out_keys(sizes, wanted or MOST_DEFAULT_VAL_TOKENS, at_least_one=True)
    return keys, [] if keys else [
        "The conversations are all the same, so none is held out, and there is no validation."
    ]


def write_conversations(job: Job) -> Result:
    arguments = job.arguments
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, for_chat=True)
    template = Template(vocabulary, arguments.chat_template)
    vocabulary.save(job.folder)
    template.save(job.folder)
    context = vocabulary.context()
    most = arguments.seq_len or min(context or MOST_SEQ_LEN, MOST_SEQ_LEN)
    if context and most > context:
        say(f"warning: --seq-len {most} is more than the context of {vocabulary.name}, which is {context}.")
    of_input, of_val = rows.Tokeniser(template, most + 1), rows.Tokeniser(template, most + 1)

    def packed(tokeniser: rows.Tokeniser, items: Iterable[Item]) -> Iterator[Tokens]:
        conversations = map(conversation_of, _only(items, (Record,), "conversations"))
        return (each.packed() for each in tokeniser.tokenise(conversations))

    # The length of a row and the split depend on the whole input, so the tokens first go to scratch files.
    with (
        spooled(packed(of_val, job.val_items or ()), job.folder) as val_spool,
        spooled(packed(of_input, job.items), job.folder) as spool,
    ):
        _require_answers(of_input.tally, source_name(arguments), most)
        if job.val_items is not None:
            _require_answers(of_val.tally, f"--val-data {', '.join(arguments.val_data)}", most)
        longest = max(of_input.tally.longest_kept, of_val.tally.longest_kept)
        fitting = -(-(longest - 1) // 8) * 8  # Matrix products like multiples of 8.
        seq_len = arguments.seq_len or min(most, max(fitting, PACKED_SEQ_LEN if arguments.pack else 0))

        example = rows.marked(rows.unpacked(next(spool.read())).examples[0], vocabulary)
        keys, no_validation = _held_out_conversations(spool, of_input.tally, job)
        held_out = (each for each in map(rows.unpacked, spool.read()) if each.key in keys)
        val = chain(map(rows.unpacked, val_spool.read()), held_out)
        train = (each for each in map(rows.unpacked, spool.read(for_the_last_time=True)) if each.key not in keys)
        val_rows, train_rows = (rows.make_rows(part, seq_len, arguments.pack) for part in (val, train))
        shards = _write_both(val_rows, train_rows, rows_layout(seq_len, vocabulary.fingerprint()), job)

    notes = ["The first conversation, with the counted tokens in [[ ]]:", example, "", *template.notes]
    notes += of_input.tally.summary(most)
    if job.val_items is not None:
        notes += ["In --val-data:", *of_val.tally.summary(most)]
    return Result(shards, seq_len, notes + no_validation)
