"""Makes the published run that `reproduce` repeats, and keeps its page of the docs true."""

import json
import os
import tempfile
from pathlib import Path

from train_gpt_tools.runs.metrics import Event, read_events
from train_gpt_tools.runs.reproduce import read_text, train_in_legs
from train_gpt_tools.runs.verify import arithmetic_of

RECORD = Path("python/train_gpt_tools/runs/reference_run.jsonl")
PAGE = Path("docs/experiments.md")
FLAGS = "--model llama:tiny --device cpu --steps 1000 --val-every 100 --val-batches 32 --val-from-start"
TEXT_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
STOPS = [1, *range(100, 1001, 100)]
SHOWN = (100, 300, 500, 1000)
KEPT = {"step": ("loss", "grad_norm"), "val": ("loss",), "end": ("weights_hash", "state_hash")}


def record(flags: list[str], text: bytes, sha256: str, stops: list[int]) -> list[Event]:
    """Trains, and keeps those of the metrics that are the same on every machine."""
    with tempfile.TemporaryDirectory() as out:
        legs = list(train_in_legs(flags, text, stops, Path(out)))
    events = [event for event in legs[-1] if event["event"] in ("step", "val")] + [leg[-1] for leg in legs]
    events.sort(key=lambda event: event["step"])
    start = {"event": "start", "flags": flags, "text_sha256": sha256, "computed_on": legs[0][0]["computed_on"]}
    return [start, *({name: event[name] for name in ("event", "step", *KEPT[event["event"]])} for event in events)]


def write(path: Path, events: list[Event]) -> None:
    path.write_text("".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events))


def rows_of_page(events: list[Event]) -> list[str]:
    at = {(event["event"], event.get("step")): event for event in events}
    return [f"| {step} | {at['val', step]['loss']:.4f} | `{at['end', step]['weights_hash']}` |" for step in SHOWN]


def is_current(events: list[Event], version: str) -> bool:
    return arithmetic_of(events[0]["computed_on"]).startswith(f"{version},") and events[0]["flags"] == FLAGS.split()


def faults(version: str) -> list[str]:
    events, page = read_events(RECORD), PAGE.read_text()
    stale = [] if is_current(events, version) else [f"{RECORD} is not of {version}, or has other flags"]
    return stale + [f"{PAGE} does not show {words}" for words in (FLAGS, *rows_of_page(events)) if words not in page]


def renew(program: Path, version: str, text: Path | None) -> None:
    old = read_events(RECORD)
    if is_current(old, version):
        return
    print("Making the reference run, which takes some minutes.", flush=True)
    os.environ["TRAIN_GPT"] = str(program)
    new = record(FLAGS.split(), read_text(text, TEXT_SHA256), TEXT_SHA256, STOPS)
    page = PAGE.read_text()
    for old_row, new_row in zip(rows_of_page(old), rows_of_page(new), strict=True):
        page = page.replace(old_row, new_row)
    write(RECORD, new)
    PAGE.write_text(page)
