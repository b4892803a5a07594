"""What one run of prepare is asked to do, and what it has written."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.documents import Piece
from train_gpt_tools.data.presets import Preset
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import (
    Layout,
    Shard,
    ShardWriter,
)
from train_gpt_tools.data.sources import Item
from train_gpt_tools.data.token_ids import Ids


@dataclass(frozen=True)
class Source:
    """All of the input, or with --weights one INPUT."""

    items: Iterable[Item]
    label: str  # As the user named it, for messages.
    name: str = ""  # In the mixture.

    def note(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text


@dataclass(frozen=True)
class Job:
    """What to read, and where to write it."""

    sources: list[Source]
    val_items: Iterable[Item] | None  # From --val-data.
    replay_items: Iterable[Item] | None  # From --replay. Flags such as --prompt-field do not apply to these.
    arguments: Namespace
    preset: Preset
    folder: Path

    def through(self, step: Callable[[Iterable[Item]], Iterable[Item]]) -> "Job":
        """The same job, with one more step on the way of all that it reads."""
        sources = [replace(source, items=step(source.items)) for source in self.sources]
        return replace(self, sources=sources, val_items=None if self.val_items is None else step(self.val_items))

    def writer(self, layout: Layout) -> ShardWriter:
        return ShardWriter(self.folder, layout, self.arguments.shard_tokens, self.preset.prefix, self.preset.numbered)


@dataclass(frozen=True)
class Result:
    shards: list[Shard]
    seq_len: int = 0  # Of rows.
    notes: list[str] = field(default_factory=list)
    facts: dict[str, int | str] = field(default_factory=dict)  # About rows, for prepared.json.
    is_packed: bool = False

    def rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.shards if shard.split == split)


def only(items: Iterable[Item], kinds: tuple[type, ...], name: str) -> Iterator[Any]:
    for item in items:
        if not isinstance(item, kinds):
            other = {Piece: "plain text", Record: "records", Ids: "token ids"}[type(item)]
            raise BadInput(f"the input is read as {name}, but has {other} too. Prepare each kind in its own run.")
        yield item


def no_text(label: str) -> BadInput:
    return BadInput(f"there is no text in {label}.")


def only_duplicates(source: Source) -> BadInput:
    return BadInput(f"{source.label} only repeats what is held out of the other inputs. Leave it out.")


def leaves_none(job: Job, total: str) -> BadInput:
    return BadInput(f"--val-tokens {job.arguments.val_tokens} leaves none of the {total} to train on. Lower it.")
