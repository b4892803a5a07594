"""Which columns of a table, or keys of a record, are trained on, and which are left out."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.data import layouts
from train_gpt_tools.data.records import Record, find_name, no_field
from train_gpt_tools.data.sources import Item

# Beside a "text", a column with one of these names is most likely what the model is meant to learn.
LABELS = (
    *("label", "labels", "category", "class", "intent", "sentiment", "target"),
    *("answer", "response", "output", "completion", "summary"),
)
MOST_NAMED = 12


class LeftOut:
    """Notes the columns that the records have besides the `used` ones, as the records go by."""

    def __init__(self, used: Callable[[Record], Sequence[str]], refuses_labels: bool = False) -> None:
        self._used, self._refuses_labels = used, refuses_labels
        self._names: list[str] = []

    def watch(self, items: Iterable[Item]) -> Iterator[Item]:
        known: set[str] = set()  # The names of the record before, which the next one mostly repeats.
        for item in items:
            if isinstance(item, Record) and item.values.keys() != known:
                known = set(item.values)
                self._look_at(item)
            yield item

    def _look_at(self, record: Record) -> None:
        names = list(record.values)
        used = {find_name(field, names) for field in self._used(record)}
        for name in names:
            if name in used or not name.strip():
                continue
            if self._refuses_labels and name.strip().casefold() in LABELS and not layouts.is_conversation(record):
                raise _unused_label(record, name)
            if name not in self._names and len(self._names) <= MOST_NAMED:
                self._names.append(name)

    def notes(self) -> list[str]:
        names = [json.dumps(name, ensure_ascii=False) for name in self._names[:MOST_NAMED]]
        more = ", and more" if len(self._names) > MOST_NAMED else ""
        return [f"columns left out: {', '.join(names)}{more}"] if names else []


def _unused_label(record: Record, name: str) -> BadInput:
    if not record.has("text"):
        return no_field(record.place, "text", record.values)
    return BadInput(
        f'{record.place} has a "text", and "{name}" would be left out. To teach the model to answer with it, add '
        f"--prompt-field text --answer-field {shell_words(name.strip())}. To train on the text alone, add --field text."
    )


def _as_cell(value: object) -> str | None:
    """As a table would hold it, so that a label 3 gives the same answer from JSON as from CSV."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=layouts.as_json)
    return None if value is None else str(value)


def as_conversations(items: Iterable[Item], prompt: str, answer: str) -> Iterator[Item]:
    """Gives each record the layout of a prompt and a completion, from these two of its columns."""
    for item in items:
        if not isinstance(item, Record):
            yield item
            continue
        for field in (prompt, answer):
            if not item.has(field):
                raise no_field(item.place, field, item.values)
        values = {"prompt": _as_cell(item.get(prompt)), "completion": _as_cell(item.get(answer))}
        yield Record(item.place, values)
