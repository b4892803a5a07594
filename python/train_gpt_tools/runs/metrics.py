"""Reads a run's metrics.jsonl, which may still be growing. It needs only the standard library."""

import json
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def printable(text: object) -> str:
    """Replaces what would drive a terminal or break an SVG: control characters, and bytes that were not UTF-8."""

    def is_unsafe(character: str) -> bool:
        turns_writing = unicodedata.bidirectional(character) in {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI"}
        return turns_writing or unicodedata.category(character) in {"Cc", "Cs"} or character in "\ufffe\uffff"

    return "".join("?" if is_unsafe(character) else character for character in str(text))


def experiment_of(settings: dict[str, Any], roles: dict[str, str]) -> dict[str, Any]:
    """The settings that say what is trained, on what, and how. `roles` is from a plan or a start event."""
    return {name: value for name, value in settings.items() if roles.get(name) in ("shape", "training")}


def parse_events(lines: Iterable[str]) -> Iterator[Event]:
    """Skips what is not an event, such as a line that is half written or that a crash cut short."""
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if isinstance(event, dict) and "event" in event:
            yield event


def read_events(path: Path) -> list[Event]:
    with path.open(encoding="utf-8", errors="replace") as lines:
        return list(parse_events(lines))


def events_of(run: Path, kind: str | None = None) -> list[Event]:
    """The events in a run's folder, or those of one kind. A run that never started has none."""
    path = run / "metrics.jsonl"
    events = read_events(path) if path.exists() else []
    return [event for event in events if kind in (None, event["event"])]


def first_parting(ours: dict[int, Event], theirs: dict[int, Event]) -> int | None:
    """The first step that both have, and at which their losses or gradient norms differ. Both are keyed by step."""
    for step in sorted(ours.keys() & theirs.keys()):
        shared = {"loss", "grad_norm"} & ours[step].keys() & theirs[step].keys()
        if any(ours[step][field] != theirs[step][field] for field in shared):
            return step
    return None
