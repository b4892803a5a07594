"""Records, which are sets of named values, and the formats that store them as such: JSON and Parquet."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import pyarrow.parquet

from train_gpt_tools.command import BadInput, gist, libraries
from train_gpt_tools.data import streams

CHOOSE_COLUMNS = "Choose the text with --field, or a question and its answer with --prompt-field and --answer-field."


def find_name(wanted: str, names: Sequence[str]) -> str | None:
    """The name as it is, or else in another letter case or with spaces around it."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().casefold() == wanted.strip().casefold()), None)


class Record(NamedTuple):
    place: str  # For messages, such as "chat.jsonl, line 3".
    values: dict[str, Any]
    is_flat: bool = False  # It is a row of a table, so every value is text.

    def has(self, field: str) -> bool:
        return find_name(field, list(self.values)) is not None

    def get(self, field: str) -> Any:
        name = find_name(field, list(self.values))
        return None if name is None else self.values[name]


def as_record(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        raise BadInput(f'{place} is not an object such as {{"text": "..."}}.')
    return Record(place, value)


def without_nulls(value: Any) -> Any:
    """In Parquet and in data sets, each object of a column has all the keys that any has, and nulls fill the gaps."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return [without_nulls(part) for part in value] if isinstance(value, list) else value


def refuse_tokenised(place: str, fields: Iterable[str]) -> None:
    """Nothing in such a record says which tokenizer and which template made it."""
    if find_name("input_ids", list(fields)):
        raise BadInput(
            f'{place} is tokenised already: it has "input_ids". Name the texts or the conversations that those were '
            "made from. Ids of running text are read from a .npy file."
        )


def no_field(place: str, field: str, fields: Collection[str]) -> BadInput:
    refuse_tokenised(place, fields)
    names = json.dumps(list(fields), ensure_ascii=False)
    return BadInput(f'{place} has no "{field}", only {names}. {CHOOSE_COLUMNS}')


def mended(text: str) -> str:
    """JSON can spell half of a surrogate pair, and crawled text does. It becomes the replacement character."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def json_lines_records(text: streams.Text) -> Iterator[Record]:
    for number, line in enumerate(text.lines(), 1):
        place = f"{text.name}, line {number}"
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise BadInput(
                f"{place} is not a whole JSON record ({why}). A file holds one object on each line, or one array "
                "of objects. For plain text, add --format text."
            ) from None
        yield as_record(place, value)


class _Utf8:
    """The text as the file of UTF-8 that ijson reads."""

    def __init__(self, text: streams.Text) -> None:
        self._text = text
        self.records = 0  # That are whole.
        self.characters = 0  # Since the last of those.

    def read(self, most: int) -> bytes:
        if self.characters > streams.MOST_RECORD_CHARACTERS:
            raise streams.too_long(f"{self._text.name}, record {self.records + 1}")
        # The parser starts a long text anew with each block that it gets, so the blocks grow with the record.
        text = self._text.read(most and max(most // 4, self.characters // 2))
        self.characters += len(text)
        return text.encode()


def json_array_records(text: streams.Text) -> Iterator[Record]:
    with libraries():
        import ijson

    file = _Utf8(text)
    try:
        for value in ijson.items(file, "item", multiple_values=True):
            file.records, file.characters = file.records + 1, 0
            yield as_record(f"{text.name}, record {file.records}", value)
    except (ijson.JSONError, UnicodeError) as error:
        raise BadInput(
            f"{text.name} is not valid JSON after record {file.records} ({gist(error)}). Mend it there: JSON has no "
            "NaN, comments, trailing commas or half surrogates. For plain text, add --format text."
        ) from None


def parquet_records(name: str, stream: streams.Stream, fields: Sequence[str]) -> Iterator[Record]:
    """Of the columns, only `fields` are read."""
    if not stream.seekable():
        raise BadInput(f"{name} is Parquet, which cannot be read from a pipe or through zstd. Unpack it to a file.")
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = file.schema_arrow.names
    columns = sorted({column for field in fields if (column := find_name(field, names)) is not None})
    unread = dict.fromkeys(names)  # So that a message can list them.
    if not columns:
        raise no_field(name, fields[0], names)
    batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="lossy") for batch in batches)
    for number, row in enumerate(rows, 1):
        yield Record(f"{name}, row {number}", unread | without_nulls(row))
