"""From documents, or from token ids, to files that hold one stream of tokens.

Validation is written first. split.py chooses what validates, unless --val-data does. Token ids and llm.c's presets
validate on their start instead.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import general_output, split, stopping
from train_gpt_tools.data.documents import Piece, document_pieces
from train_gpt_tools.data.encoder import Encoder, Stretch
from train_gpt_tools.data.job import Job, Result, Source, leaves_none, no_text, only, only_duplicates
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import (
    Layout,
    TokenQueue,
    Tokens,
    stream_layout,
)
from train_gpt_tools.data.sources import Item
from train_gpt_tools.data.split import MOST_DEFAULT_VAL_TOKENS
from train_gpt_tools.data.spool import Spool, spooled
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub

SHOWN_TOKENS = 40


def _write_without_split(job: Job, layout: Layout, streams: list[Iterable[Tokens]], val: Iterable[Tokens]) -> Result:
    """Here and below, there is one stream for each of the job's sources."""
    writer = job.writer(layout)
    if not writer.write("val", TokenQueue(val)) and job.val_items is not None:
        raise no_text(f"--val-data {', '.join(job.arguments.val_data)}")
    for source, stream in zip(job.sources, streams, strict=True):
        if not writer.write("train", TokenQueue(stream), source.name):
            raise no_text(source.label)
    return Result(writer.shards)


def _length_of_start(queue: TokenQueue, job: Job) -> int:
    if job.arguments.val_tokens is not None:
        return int(job.arguments.val_tokens)
    if job.preset.val_tokens:
        wanted = int(min(job.preset.val_tokens, job.arguments.shard_tokens))  # llm.c validates on one shard.
        if queue.count_up_to(wanted + 1) > wanted:
            return wanted
        say(f"the input is too short for the preset's {wanted:,} validation tokens, so it gets fewer.")
    return queue.count_up_to(10 * MOST_DEFAULT_VAL_TOKENS) // 10


def _validate_on_start(job: Job, layout: Layout, streams: list[Iterable[Tokens]]) -> Result:
    writer = job.writer(layout)
    for source, stream in zip(job.sources, streams, strict=True):
        queue = TokenQueue(stream, layout.dtype)
        if queue.count_up_to(1) == 0:
            raise no_text(source.label)
        written = writer.write("val", queue, source.name, most=_length_of_start(queue, job))
        if not writer.write("train", queue, source.name):
            raise leaves_none(job, f"{written:,} tokens")
    return Result(writer.shards)


def _tokens_to_hold_out(job: Job, source: Source, spool: Spool) -> int:
    if spool.tokens == 0:
        raise no_text(source.label)
    wanted: int = job.arguments.val_tokens or min(spool.tokens // 10, MOST_DEFAULT_VAL_TOKENS)
    if wanted >= spool.tokens:
        raise leaves_none(job, f"{spool.tokens:,} tokens")
    return wanted


def _validate_on_sample(job: Job, layout: Layout, streams: list[Iterable[Stretch]]) -> Result:
    """What one source holds out, no other trains on."""
    writer, notes = job.writer(layout), []
    with ExitStack() as stack:
        spools = [stack.enter_context(spooled(split.pieces_of(one), job.folder, layout.dtype)) for one in streams]
        amounts = [_tokens_to_hold_out(job, source, spool) for source, spool in zip(job.sources, spools, strict=True)]
        cuts = split.shared_cuts([(spool.read, wanted) for spool, wanted in zip(spools, amounts, strict=True)])
        keys: set[int] = set()
        for spool, wanted in zip(spools, amounts, strict=True):
            sizes = ((key, len(piece)) for key, piece in split.keyed_pieces(spool.read(), wanted, cuts))
            keys |= split.held_out_keys(sizes, wanted, at_least_one=bool(job.arguments.val_tokens))

        for source, spool, wanted in zip(job.sources, spools, amounts, strict=True):
            val = (piece for key, piece in split.keyed_pieces(spool.read(), wanted, cuts) if key in keys)
            if not writer.write("val", TokenQueue(val), source.name):
                notes.append(
                    source.note("There is too little distinct text to hold some out, so there is no validation.")
                )
            last_reading = split.keyed_pieces(spool.read(for_the_last_time=True), wanted, cuts)
            train = (piece for key, piece in last_reading if key not in keys)
            if not writer.write("train", TokenQueue(train), source.name):
                raise only_duplicates(source)
    return Result(writer.shards, notes=notes)


def _noting_start(stretches: Iterable[Stretch], start: list[int]) -> Iterator[Stretch]:
    """Passes them on, and puts the first document's first tokens into `start`: one more than are shown."""
    is_first = True
    for stretch in stretches:
        if is_first:
            start += stretch.tokens[: SHOWN_TOKENS + 1 - len(start)].tolist()
            is_first = not stretch.ends_document
        yield stretch


def encoded(items: Iterable[Item], encoder: Encoder, fields: tuple[str, ...]) -> Iterator[Stretch]:
    return encoder.encode(document_pieces(only(items, (Piece, Record), "documents"), fields or ("text",)))


def write_documents(job: Job) -> Result:
    arguments = job.arguments
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, arguments.adapter)
    frame = vocabulary.frame(as_in_llmc=arguments.preset is not None)
    vocabulary.save(job.folder)
    if frame.end:
        stopping.save_stop(vocabulary, frame.end[0], job.folder)
    layout = stream_layout(vocabulary.size, vocabulary.fingerprint())
    if arguments.general and vocabulary.tokenizer.chat_template:
        general_output.write_beside_text(arguments, job.folder)
    encoder = Encoder(vocabulary, frame)

    def arrays(stretches: Iterable[Stretch]) -> Iterable[Tokens]:
        return (stretch.tokens for stretch in stretches)

    shown: list[int] = []
    streams: list[Iterable[Stretch]] = [encoded(source.items, encoder, arguments.fields) for source in job.sources]
    streams[0] = _noting_start(streams[0], shown)
    if job.val_items is not None or arguments.val_tokens == 0:
        val = arrays(encoded(job.val_items or (), encoder, arguments.fields))
        result = _write_without_split(job, layout, list(map(arrays, streams)), val)
    elif arguments.preset:
        result = _validate_on_start(job, layout, list(map(arrays, streams)))
    else:
        result = _validate_on_sample(job, layout, streams)
    example = vocabulary.backend.decode(shown[:SHOWN_TOKENS], skip_special_tokens=False)
    result.notes[:0] = ["The first document:", example + " [...]" * (len(shown) > SHOWN_TOKENS), ""]
    return result


def write_ids(job: Job, read_again: Callable[[], Iterable[Item]]) -> Result:
    """Only the user knows which tokenizer made the ids, so none is assumed."""
    tokenizer = job.arguments.tokenizer
    if tokenizer:
        vocabulary = Vocabulary(tokenizer, job.arguments.adapter)
        vocabulary.save(job.folder)
        size, fingerprint = vocabulary.size, vocabulary.fingerprint()
    else:
        size, fingerprint = 1 + max(int(block.ids.max()) for block in only(read_again(), (Ids,), "token ids")), 0

    def checked(items: Iterable[Item]) -> Iterable[Tokens]:
        for block in only(items, (Ids,), "token ids"):
            if (largest := int(block.ids.max())) >= size:
                raise BadInput(
                    f"{block.file} holds the id {largest}, and --tokenizer {tokenizer} has only {size:,} tokens. "
                    "Name the tokenizer that made the ids, or none."
                )
            yield block.ids

    layout = stream_layout(size, fingerprint)
    streams = [checked(source.items) for source in job.sources]
    if job.val_items is None:
        result = _validate_on_start(job, layout, streams)
    else:
        result = _write_without_split(job, layout, streams, checked(job.val_items))
    if not tokenizer:
        result.notes.append(f"The largest id is {size - 1}. With --tokenizer, an export would carry their tokenizer.")
    return result
