"""Documents from text, JSON Lines, Parquet or a data set, as pieces that are short however long a document is."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet
import streams
from command import BadInput
from tqdm import tqdm

END_OF_TEXT = "<|endoftext|>"
PIECE_CHARACTERS = 1 << 14
MOST_RECORD_CHARACTERS = 1 << 28

# GPT-2's tokenizer first splits text into words, and never merges across them. A word always ends where white space
# begins, and where letters or digits stop. A cut at such a place therefore changes no token.
LAST_WORD_END = re.compile(r".*(?:\S(?=[ \n])|[^\W_](?=\W))", re.DOTALL)
JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)


class Piece(NamedTuple):
    text: str
    starts_document: bool


@dataclass(frozen=True)
class Reading:
    format: str  # auto, text or jsonl
    encoding: str
    field: str
    paragraphs: bool


def _cut(text: str, starts_document: bool) -> Iterator[Piece]:
    begin = 0
    while begin < len(text):
        end = begin + PIECE_CHARACTERS
        if end < len(text) and (words := LAST_WORD_END.match(text, begin, end)):
            end = words.end()
        yield Piece(text[begin:end], starts_document and begin == 0)
        begin = end


def _text_pieces(blocks: Iterable[str], paragraphs: bool) -> Iterator[Piece]:
    separator = re.compile(re.escape(END_OF_TEXT) + ("|\n\n" if paragraphs else ""))
    rest, starts_document = "", True
    for block in blocks:
        rest += block
        begin = 0
        for found in separator.finditer(rest):
            end = found.start() if found[0] == END_OF_TEXT else found.end()  # A paragraph keeps its blank line.
            yield from _cut(rest[begin:end], starts_document)
            begin, starts_document = found.end(), True
        rest = rest[begin:]
        # The end is held back: the next block may continue its last word, or complete a separator.
        while len(rest) > PIECE_CHARACTERS + len(END_OF_TEXT):
            piece = next(_cut(rest, starts_document))
            yield piece
            rest, starts_document = rest[len(piece.text) :], False
    yield from _cut(rest, starts_document)


def _no_field(place: str, field: str, fields: Iterable[str]) -> BadInput:
    return BadInput(f'{place} has no "{field}", only {json.dumps(list(fields))}. Choose the text with --field.')


def record_pieces(place: str, record: object, field: str) -> Iterator[Piece]:
    if not isinstance(record, dict):
        raise BadInput(f'{place} is not an object such as {{"{field}": "..."}}.')
    if field not in record:
        raise _no_field(place, field, record)
    text = record[field]
    if not isinstance(text, str):
        what = "null" if text is None else f"of type {type(text).__name__}"
        raise BadInput(f'{place}: "{field}" is {what}, not text. Mend the record, or choose another --field.')
    # JSON can spell half of a surrogate pair, and crawled text does. It becomes the replacement character.
    return _cut(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), True)


def _json_lines_pieces(text: streams.Text, start: str, field: str) -> Iterator[Piece]:
    def lines() -> Iterator[str]:
        *whole, begun = start.split("\n")
        yield from whole
        yield begun + text.read_line(MOST_RECORD_CHARACTERS)
        yield from iter(lambda: text.read_line(MOST_RECORD_CHARACTERS), "")

    for number, line in enumerate(lines(), 1):
        place = f"{text.name}, line {number}"
        if len(line) >= MOST_RECORD_CHARACTERS:
            raise BadInput(f"{place} is longer than {MOST_RECORD_CHARACTERS:,} characters. Put one record on a line.")
        line = line.removeprefix("\ufeff")  # Where marked files were joined end to end.
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise BadInput(
                f"{place} is not a whole JSON record ({why}). JSON Lines has one object on each line. "
                "For plain text, add --format text."
            ) from None
        yield from record_pieces(place, record, field)


def _is_json_lines(name: str, start: str) -> bool:
    if JSON_LINES_NAME.search(name):
        if start.lstrip().startswith("["):
            raise BadInput(f"{name} is a JSON array, not JSON Lines. Convert it with: jq -c '.[]'")
        return True
    return re.match(r'\s*\{\s*"[^"\n]*"\s*:', start) is not None


def _parquet_pieces(name: str, stream: streams.Stream, field: str) -> Iterator[Piece]:
    if not stream.seekable():
        raise BadInput(f"{name} is Parquet, which cannot be read from a pipe or through zstd. Unpack it to a file.")
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    if field not in file.schema_arrow.names:
        raise _no_field(name, field, file.schema_arrow.names)
    batches = file.iter_batches(batch_size=256, columns=[field], use_threads=False)
    for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
        yield from record_pieces(f"{name}, row {number}", record, field)


def _stream_pieces(name: str, stream: streams.Stream, how: Reading) -> Iterator[Piece]:
    with streams.reading(name):
        if stream.peek(5).startswith(b"PAR1\x15"):
            yield from _parquet_pieces(name, stream, how.field)
            return
        text = streams.Text(name, stream, how.encoding)
        start = text.read(PIECE_CHARACTERS)
        if how.format == "jsonl" or (how.format == "auto" and _is_json_lines(name, start)):
            yield from _json_lines_pieces(text, start, how.field)
        else:
            yield from _text_pieces(chain([start], iter(lambda: text.read(PIECE_CHARACTERS), "")), how.paragraphs)


def file_pieces(paths: list[Path], how: Reading) -> Iterator[Piece]:
    sizes = [path.stat().st_size for path in paths]
    with tqdm(total=sum(sizes), unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for path, size in zip(paths, sizes, strict=True):
            done = 0
            with path.open("rb") as file:
                for name, stream in streams.unpack(str(path), file):
                    for piece in _stream_pieces(name, stream, how):
                        yield piece
                        if size > 0 and not file.closed:  # A pipe has neither a size nor a position.
                            position = file.tell()
                            progress.update(position - done)
                            done = position
            progress.update(size - done)
