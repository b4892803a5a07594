"""Copies runs' metrics into event files that TensorBoard reads, once or as they grow.

    %(prog)s runs/a runs/b --follow &
    tensorboard --logdir runs

The events in RUN/tensorboard always say what the run's metrics.jsonl says. A resume drops the steps after its
checkpoint from that file, and the events are then written anew.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer import event_file_writer

from train_gpt_tools.command import BadInput, pip_install
from train_gpt_tools.runs.metrics import Event, printable, read_events

# For each kind of event, its fields and their tags in TensorBoard.
SCALARS = {
    "step": {
        "loss": "train/loss",
        "grad_norm": "train/grad_norm",
        "lr": "train/lr",
        "tokens_per_second": "train/tokens_per_second",
    },
    "val": {"loss": "val/loss"},
    "watch": {"loss": "val/watched_loss"},
}
SUFFIX = ".train_gpt"  # Marks our event files. No others are ever touched.
SECONDS_BETWEEN_LOOKS = 1.0


def verbatim(text: str) -> str:
    """TensorBoard shows text as Markdown, which leaves indented lines alone."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def summaries_of(event: Event) -> Iterator[Any]:
    scalars = {tag: event[field] for field, tag in SCALARS.get(event["event"], {}).items() if field in event}
    scalars |= {f"val/sources/{printable(name)}": loss for name, loss in event.get("sources", {}).items()}
    for tag, value in scalars.items():
        yield summary_pb2.Summary(value=[{"tag": tag, "simple_value": math.nan if value is None else value}])
    if event["event"] == "sample":
        yield text_pb("sample", verbatim(event["text"]))
    elif event["event"] == "start":
        yield text_pb("settings", verbatim(json.dumps(event.get("settings"), indent=1)))


class Mirror:
    """Keeps one event file equal to one metrics.jsonl."""

    def __init__(self, metrics: Path, folder: Path) -> None:
        self.metrics, self.folder = metrics, folder
        self.copied: list[Event] = []
        self.version: tuple[int, int, int] | None = None  # Of the file, when it was last read.
        self.writer: Any = None
        self.step, self.clock = 0, 0.0

    def update(self) -> None:
        try:
            status = self.metrics.stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            if version == self.version:
                return
            # A save runs beside later steps, so its event would turn the step back and count their time twice.
            events = [event for event in read_events(self.metrics) if event["event"] != "checkpoint"]
        except FileNotFoundError:
            return  # The run has not started yet.
        self.version = version
        if self.writer is None or events[: len(self.copied)] != self.copied:
            # Metrics have durations but no times of day, so the clock counts back from the file's last change.
            self.start_over(status.st_mtime - sum(event.get("seconds", 0) for event in events))
        for event in events[len(self.copied) :]:
            self.step, self.clock = event.get("step", self.step), self.clock + event.get("seconds", 0)
            for summary in summaries_of(event):
                self.write(summary=summary)
        self.copied = events
        self.writer.flush()

    def start_over(self, clock: float) -> None:
        self.close()
        self.folder.mkdir(parents=True, exist_ok=True)
        for earlier in self.folder.glob(f"events.out.tfevents.*{SUFFIX}"):
            earlier.write_bytes(b"")  # If the file were removed, an open TensorBoard might never move on to the next.
        # A queue of the default ten events would make this wait for the writing thread all the time.
        self.writer = event_file_writer.EventFileWriter(str(self.folder), max_queue_size=10_000, filename_suffix=SUFFIX)
        self.copied, self.step, self.clock = [], 0, clock
        # This tells a TensorBoard that is already open to forget what it read from the earlier file.
        self.write(session_log={"status": event_pb2.SessionLog.START})

    def write(self, **content: Any) -> None:
        self.writer.add_event(event_pb2.Event(step=self.step, wall_time=self.clock, **content))

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def start_wandb(project: str, name: str) -> Any:
    """While this is open, the wandb library watches for event writers, and uploads what they write."""
    try:
        import wandb
    except ModuleNotFoundError:
        raise BadInput(f"--wandb needs the Python package wandb. Run: {pip_install('wandb')}") from None
    try:
        return wandb.init(project=project, name=name, sync_tensorboard=True)
    except wandb.Error as error:
        raise BadInput(f"Weights & Biases did not start: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its metrics.jsonl")
    parser.add_argument("--follow", "-f", action="store_true", help="go on until Ctrl-C; a run may start later")
    parser.add_argument("--out", "-o", type=Path, help="for one run: the event file's folder (RUN/tensorboard)")
    parser.add_argument("--wandb", metavar="PROJECT", help="for one run: also upload to Weights & Biases")
    options = parser.parse_intermixed_args()
    if len(options.runs) > 1 and (options.out or options.wandb):
        raise BadInput("--out and --wandb are for one run. Give each run a command of its own.")

    files = [path if path.is_file() or path.suffix == ".jsonl" else path / "metrics.jsonl" for path in options.runs]
    mirrors = [Mirror(file, options.out or file.parent / "tensorboard") for file in files]
    for file in files:
        if not options.follow and not (file.is_file() and read_events(file)):
            raise BadInput(
                f"{printable(file)} is missing or has no events. Name the --out of a run, or wait for it with --follow."
            )

    with ExitStack() as stack:
        if options.wandb:
            stack.enter_context(start_wandb(options.wandb, files[0].absolute().parent.name))
        for mirror in mirrors:
            stack.enter_context(closing(mirror)).update()
            verb = "Following" if options.follow else "Copied"
            print(printable(f"{verb} {mirror.metrics} into {mirror.folder}."), flush=True)
        with suppress(KeyboardInterrupt):  # It is how following ends.
            while options.follow:
                time.sleep(SECONDS_BETWEEN_LOOKS)
                for mirror in mirrors:
                    mirror.update()
