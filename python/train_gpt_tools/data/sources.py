"""Tells what each input file is, and hands it to the reader for its format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from numpy.lib.format import MAGIC_PREFIX
from tqdm import tqdm

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import layouts, records, streams, tables, token_ids
from train_gpt_tools.data.documents import Piece, text_pieces

Item: TypeAlias = Piece | records.Record | token_ids.Ids

FORMATS = ("auto", "text", "jsonl", "json", "csv", "tsv", *token_ids.BARE_FORMATS)
BLOCK_CHARACTERS = 1 << 14
JSON_NAME = re.compile(rf"\.(jsonl|ndjson|json)({streams.PACKED_SUFFIX})?$", re.IGNORECASE)
TABLE_NAME = re.compile(rf"\.(csv|tsv|tab)({streams.PACKED_SUFFIX})?$", re.IGNORECASE)
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


@dataclass(frozen=True)
class Reading:
    format: str = "auto"  # One of FORMATS.
    encoding: str = "utf-8"
    fields: tuple[str, ...] = ()  # Empty unless the user named some.
    paragraphs: bool = False
    separator: str | None = None
    quotes: bool = True
    needs_records: bool = False  # Plain text is of no use, whatever a file is called.

    def wanted_fields(self) -> tuple[str, ...]:
        return self.fields or ("text", *layouts.FIELDS)


def _table_header(text: streams.Text, how: Reading) -> tables.Header | None:
    """None means plain text. Excel names its tab-separated files .txt, so with --field any name may be a table's."""
    is_declared, is_named = how.format != "auto" or how.separator or how.needs_records, TABLE_NAME.search(text.name)
    if not (is_declared or is_named or how.fields) or not text.start.strip():
        return None
    choices = [how.fields] if how.fields else [("text",), *layouts.LAYOUTS]
    if header := tables.find_header(text, choices, how.separator):
        return header
    wanted = " and ".join(f'"{field}"' for field in choices[0])
    first_line = text.start.lstrip().partition("\n")[0][:200]
    fault = f"{text.name} has no header with {wanted} in it (it starts with {first_line!r})"
    if is_declared or (is_named and how.fields):
        raise BadInput(
            f"{fault}. {records.CHOOSE_COLUMNS} Name the character between columns with --separator. "
            "A table without a header needs one as its first line. For plain text, add --format text."
        )
    say(f"warning: {fault}, so it is read as plain text. Is it a table? {records.CHOOSE_COLUMNS}")
    return None


def _stream_items(name: str, stream: streams.Stream, how: Reading) -> Iterator[Item]:
    start = stream.peek(8)
    if start.startswith(b"PAR1\x15"):
        return records.parquet_records(name, stream, how.wanted_fields())
    if start.startswith(MAGIC_PREFIX):
        return token_ids.npy_ids(name, stream)
    if how.format in token_ids.BARE_FORMATS:
        return token_ids.bare_ids(name, stream, how.format)

    text = streams.Text(name, stream, how.encoding)
    looks_like_json = JSON_NAME.search(name) or JSON_START.match(text.start)
    if how.format in ("json", "jsonl") or (how.format == "auto" and looks_like_json):
        is_array = text.start.lstrip().startswith("[")
        return records.json_array_records(text) if is_array else records.json_lines_records(text)
    if how.format != "text" and (header := _table_header(text, how)):
        return tables.table_records(text, header, how.wanted_fields(), how.quotes)
    return text_pieces(iter(lambda: text.read(BLOCK_CHARACTERS), ""), how.paragraphs)


def _items(path: Path, file: streams.Stream, how: Reading) -> Iterator[Item]:
    for name, stream in streams.unpack(str(path), file, is_bare=how.format in token_ids.BARE_FORMATS):
        with streams.reading(name):
            yield from _stream_items(name, stream, how)


def file_items(paths: list[Path], how: Reading) -> Iterator[Item]:
    sizes = [path.stat().st_size for path in paths]
    with tqdm(total=sum(sizes), unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for path, size in zip(paths, sizes, strict=True):
            done = 0
            with path.open("rb") as file:
                for item in _items(path, file, how):
                    yield item
                    if size > 0 and not file.closed:  # A pipe has neither a size nor a position.
                        position = file.tell()
                        progress.update(position - done)
                        done = position
            progress.update(size - done)
