"""Keeps the records that validate, so that `evaluate` can ask a model their questions later."""

import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from train_gpt_tools.data import inputs, layouts
from train_gpt_tools.data.conversations import Conversation
from train_gpt_tools.data.records import Record


class Keeper:
    """Which records validate is known only once all have been read, so all of them wait in a scratch file."""

    def __init__(self, scratch: IO[bytes], folder: Path) -> None:
        self._scratch, self._folder = scratch, folder

    def conversation_of(self, record: Record) -> Conversation:
        conversation = layouts.conversation_of(record)
        self._scratch.write(f"{conversation.key()} {layouts.as_json_line(record)}".encode())
        return conversation

    def write(self, keys: Container[int] | None) -> None:
        """Those with these keys, or all."""
        self._scratch.seek(0)
        keyed = (line.split(b" ", 1) for line in self._scratch)
        with (self._folder / inputs.HELD_OUT).open("wb") as file:
            file.writelines(line for key, line in keyed if keys is None or int(key) in keys)


@contextmanager
def keeper(folder: Path) -> Iterator[Keeper]:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        yield Keeper(scratch, folder)
