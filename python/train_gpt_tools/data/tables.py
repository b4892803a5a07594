"""CSV and TSV tables, as spreadsheets save them. The header is the first line that names the columns we want."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import streams
from train_gpt_tools.data.records import Record, find_name

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # A table of one column has no separator, and the csv module insists on one. Text lacks this one.
MOST_LINES_ABOVE = 30

csv.field_size_limit(streams.MOST_RECORD_CHARACTERS)


@dataclass(frozen=True)
class Header:
    lines_above: int
    separator: str
    spaced: bool  # A space follows each separator, as in "id, text".

    def cells(self, line: str) -> list[str]:
        return next(csv.reader([line], delimiter=self.separator, skipinitialspace=self.spaced), [])


def _as_header(lines_above: int, line: str, separator: str | None) -> Header:
    try:
        dialect = csv.Sniffer().sniff(line, separator or SEPARATORS)
    except csv.Error:
        return Header(lines_above, separator or ONE_COLUMN, False)
    return Header(lines_above, dialect.delimiter, dialect.skipinitialspace)


def find_header(text: streams.Text, choices: Sequence[Sequence[str]], separator: str | None) -> Header | None:
    """Each of `choices` is a set of columns that would do. A title or a `sep=;` line may stand above the header."""
    lines = text.start.split("\n")[: MOST_LINES_ABOVE + 1]
    for number, line in enumerate(lines):
        if not any(all(column.casefold() in line.casefold() for column in columns) for columns in choices):
            continue
        header = _as_header(number, line, separator)
        names = header.cells(line)
        if not any(all(find_name(column, names) is not None for column in columns) for columns in choices):
            continue
        # A full row just above means that this may be a row of data, one of whose cells happens to say "text".
        if number > 0 and sum(map(bool, header.cells(lines[number - 1]))) >= sum(map(bool, names)) > 1:
            raise BadInput(
                f"{text.name}, line {number + 1} looks like the header, but the line above it has as many cells. "
                "If it is the header, delete the lines above it. If not, name a column of the real one with --field."
            )
        return header
    return None


def table_records(text: streams.Text, header: Header, fields: Sequence[str], quotes: bool) -> Iterator[Record]:
    if header.lines_above:
        say(f"{text.name}: the header is on line {header.lines_above + 1}. What is above it is left out.")
    rows = csv.reader(
        islice(text.lines(), header.lines_above, None),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=True,
    )
    place = f"{text.name}, line {header.lines_above + 1}"
    try:
        names = next(rows)
        for field in fields:
            if (name := find_name(field, names)) is not None and names.count(name) > 1:
                raise BadInput(f"{place} has two columns named {json.dumps(name)}. Rename one of them.")
        while True:
            place = f"{text.name}, line {header.lines_above + rows.line_num + 1}"  # A row may span several lines.
            if (row := next(rows, None)) is None:
                return
            if any(cell.strip() for cell in row[len(names) :]):
                raise BadInput(
                    f"{place} has {len(row)} cells, and the header has {len(names)}. "
                    f"Put a cell that holds {json.dumps(header.separator)} in double quotes."
                )
            # The header comes again where tables were joined end to end.
            if row != names and any(cell.strip() for cell in row):
                cells = {name: cell for name, cell in zip(names, row, strict=False) if cell.strip()}
                yield Record(place, dict.fromkeys(names) | cells, is_flat=True)
    except csv.Error as error:
        if "field limit" in str(error):
            raise streams.too_long(place) from None
        raise BadInput(
            f"{place} has a quoted cell that does not end as it should ({error}). If quotation marks are ordinary "
            'text in this table, add --no-quotes. If not, close the cell, and write each " inside it twice.'
        ) from None
