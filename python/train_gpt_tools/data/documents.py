"""Documents from plain text or from records, as pieces, so that no document need be held whole."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import streams
from train_gpt_tools.data.records import Record, mended, no_field, refuse_tokenised

END_OF_TEXT = "<|endoftext|>"


class Piece(NamedTuple):
    text: str
    starts_document: bool


def text_pieces(blocks: Iterable[str], paragraphs: bool) -> Iterator[Piece]:
    separator = re.compile(re.escape(END_OF_TEXT) + ("|\n\n" if paragraphs else ""))
    rest, starts_document = "", True
    for block in blocks:
        rest += block
        begin = 0
        for found in separator.finditer(rest):
            end = found.start() if found[0] == END_OF_TEXT else found.end()  # A paragraph keeps its blank line.
            yield Piece(rest[begin:end], starts_document)
            begin, starts_document = found.end(), True
        # The end is held back, because the next block may complete a separator.
        end = max(begin, len(rest) - len(END_OF_TEXT))
        yield Piece(rest[begin:end], starts_document)
        rest, starts_document = rest[end:], False
    yield Piece(rest, starts_document)


def _text_of(record: Record, fields: Sequence[str]) -> str:
    for field in fields:
        if not record.has(field):
            raise no_field(record.place, field, record.values)
        if not isinstance(value := record.get(field), str | None):
            refuse_tokenised(record.place, record.values)
            raise BadInput(
                f'{record.place}: "{field}" is of type {type(value).__name__}, not text. '
                "Mend the record, or choose another --field."
            )
        if len(value or "") > streams.MOST_RECORD_CHARACTERS:
            raise streams.too_long(record.place)
    return mended("\n\n".join(filter(None, map(record.get, fields))))


def document_pieces(items: Iterable[Piece | Record], fields: Sequence[str]) -> Iterator[Piece]:
    """A record is one document. Those without text are skipped and counted."""
    records, skipped, first_skipped = 0, 0, ""
    for item in items:
        if isinstance(item, Piece):
            yield item
            continue
        records += 1
        if text := _text_of(item, fields):
            yield Piece(text, True)
        else:
            skipped, first_skipped = skipped + 1, first_skipped or item.place
    if skipped:
        say(f"skipped {skipped:,} of {records:,} records, whose text is null or empty. The first is {first_skipped}.")
