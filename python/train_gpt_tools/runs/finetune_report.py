"""What finetune says while train_gpt runs, and when it has ended. All of it is read from the run's files."""

import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from train_gpt_tools.command import shell_words
from train_gpt_tools.models import hub
from train_gpt_tools.runs.metrics import Event, events_of

TIMED_STEPS = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_words(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(math.ceil(seconds), "second")


def time_teller(out: Path) -> Callable[[], None]:
    """Returns a function to call now and then. It says how long the run will take, once a few steps show that."""
    began, is_told = time.time(), False

    def tell() -> None:
        nonlocal is_told
        metrics = out / "metrics.jsonl"
        if is_told or not metrics.exists() or metrics.stat().st_mtime < began:
            return
        settings: Event = {}
        steps: list[Event] = []
        for event in events_of(out):
            if event["event"] == "start":
                settings, steps = event["settings"], []
            elif event["event"] == "step":
                steps.append(event)
        if len(steps) >= TIMED_STEPS:
            is_told = True
            seconds = statistics.mean(event["seconds"] for event in steps[1:])  # The first step also warms up.
            left = settings["steps"] - steps[-1]["step"]
            print(f"At this speed, the {counted(left, 'step')} to go will take {in_words(left * seconds)}.", flush=True)

    return tell


def say_how_to_finish(out: Path) -> None:
    print(f"To finish, and export the best epoch, repeat this command with --out {shell_words(out)} --resume")


def losses_like(job: Event, events: list[Event]) -> dict[int, float]:
    """The validation losses that can be compared with that job's, by step. One that was not finite is null."""
    losses, is_alike = {}, True
    for event in events:
        if event["event"] == "start":
            is_alike = event.get("scored_on", job["scored_on"]) == job["scored_on"]
        elif event["event"] == "val" and is_alike:
            losses[event["step"]] = math.inf if event["loss"] is None else event["loss"]
    return losses


def say_result(out: Path, exports: list[str], epoch_steps: int | None) -> None:
    """For a job that has ended well. The first export is the model's."""

    def name_of(step: int) -> str:
        return f"epoch {step // epoch_steps}" if epoch_steps and step % epoch_steps == 0 else f"step {step}"

    job, last = events_of(out, "start")[-1], events_of(out, "end")[-1]["step"]
    settings, losses = job["settings"], losses_like(job, events_of(out))
    # The export says which step it holds, and whether a signal kept the run from validating its last one.
    record = hub.settings_in(Path(exports[0]), "config.json").get("train_gpt_export", {})
    if last < settings["steps"] or not record.get("standing", {}).get("finished"):
        return say_how_to_finish(out)
    best = record["standing"]["step"]
    if best == 0 or best not in losses:
        return print("There was no validation after training, so nothing shows whether the model has become better.")

    start = f"The validation loss was {losses[0]:.4f} at the start. " if 0 in losses else ""
    holders = " and ".join(exports) + (" hold" if len(exports) > 1 else " holds")
    print(f"\n{start}{holders} {name_of(best)}, where it was {losses[best]:.4f}.")
    lowest = min((step for step in losses if step > 0), key=lambda step: losses[step])
    if losses[lowest] < losses[best]:
        print(f"At {name_of(lowest)} it was {losses[lowest]:.4f}, but there is no checkpoint of that.")
    if 0 in losses and losses[lowest] >= losses[0]:
        print(
            "No epoch beat the model that the run started from: on the validation data, fine-tuning has not "
            "helped. Keep that model, or try a lower --lr or more data."
        )
