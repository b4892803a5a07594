"""From documents, or from token ids, to files that hold one stream of tokens.

Validation is written first. split.py chooses what validates, unless --val-data does. Token ids and llm.c's presets
validate on their start instead.
"""

from collections.abc import Callable, Iterable, Iterator

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import split, stopping
from train_gpt_tools.data.documents import Piece, document_pieces
from train_gpt_tools.data.encoder import Encoder, Stretch
from train_gpt_tools.data.job import Job, Result, leaves_none, only, source_name
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import (
    Layout,
    Shard,
    TokenQueue,
    Tokens,
    stream_layout,
)
from train_gpt_tools.data.sources import Item
from train_gpt_tools.data.split import MOST_DEFAULT_VAL_TOKENS
from train_gpt_tools.data.spool import spooled
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub

SHOWN_TOKENS = 40


def _no_text(job: Job) -> BadInput:
    return BadInput(f"there is no text in {source_name(job.arguments)}.")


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
        raise leaves_none(job, f"{written:,} tokens")
    return Result(writer.shards)


def _validate_on_sample(stretches: Iterable[Stretch], layout: Layout, job: Job) -> Result:
    with spooled(split.pieces_of(stretches), job.folder, layout.dtype) as spool:
        if spool.tokens == 0:
            raise _no_text(job)
        wanted = job.arguments.val_tokens or min(spool.tokens // 10, MOST_DEFAULT_VAL_TOKENS)
        if wanted >= spool.tokens:
            raise leaves_none(job, f"{spool.tokens:,} tokens")
        sizes = ((key, len(piece)) for key, piece in split.keyed_pieces(spool.read(), wanted))
        keys = split.held_out_keys(sizes, wanted, at_least_one=bool(job.arguments.val_tokens))
        val = (piece for key, piece in split.keyed_pieces(spool.read(), wanted) if key in keys)
        last_reading = split.keyed_pieces(spool.read(for_the_last_time=True), wanted)
        train = (piece for key, piece in last_reading if key not in keys)
        notes = [] if keys else ["There is too little distinct text to hold some out, so there is no validation."]
        return Result(_write_both(val, train, layout, job), notes=notes)


def _noting_start(stretches: Iterable[Stretch], start: list[int]) -> Iterator[Stretch]:
    """Passes them on, and puts the first document's first tokens into `start`: one more than are shown."""
    is_first = True
    for stretch in stretches:
        if is_first:
            start += stretch.tokens[: SHOWN_TOKENS + 1 - len(start)].tolist()
            is_first = not stretch.ends_document
        yield stretch


def write_documents(job: Job) -> Result:
    arguments = job.arguments
    vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, arguments.adapter)
    frame = vocabulary.frame(as_in_llmc=arguments.preset is not None)
    vocabulary.save(job.folder)
    if frame.end:
        stopping.save_stop(vocabulary, frame.end[0], job.folder)
    layout = stream_layout(vocabulary.size, vocabulary.fingerprint())

    def encoded(items: Iterable[Item]) -> Iterator[Stretch]:
        pieces = document_pieces(only(items, (Piece, Record), "documents"), arguments.fields or ("text",))
        return Encoder(vocabulary, frame).encode(pieces)

    def arrays(stretches: Iterable[Stretch]) -> Iterator[Tokens]:
        return (stretch.tokens for stretch in stretches)

    shown: list[int] = []
    stretches = _noting_start(encoded(job.items), shown)
    if job.val_items is not None or arguments.val_tokens == 0:
        result = Result(_write_both(arrays(encoded(job.val_items or ())), arrays(stretches), layout, job))
    elif arguments.preset:
        result = _validate_on_start(arrays(stretches), layout, job)
    else:
        result = _validate_on_sample(stretches, layout, job)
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

    def checked(items: Iterable[Item]) -> Iterator[Tokens]:
        for block in only(items, (Ids,), "token ids"):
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
