"""What finetune says while train_gpt runs, and when it has ended. All of it is read from the run's files."""

import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from train_gpt_tools.command import shell_words, spelled
from train_gpt_tools.data import general, inputs, shards
from train_gpt_tools.models import hub
from train_gpt_tools.runs.finetune_folder import Record
from train_gpt_tools.runs.metrics import Event, events_of

TIMED_STEPS = 3
# A larger rise of the loss on general conversations is called drift. docs/evaluation.md has the measurements.
MOST_DRIFT = 0.3
USUAL_REPLAY = 20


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


def _say_best(exports: list[str], best: int, losses: dict[int, float], epoch_steps: int | None) -> None:
    def name_of(step: int) -> str:
        return f"epoch {step // epoch_steps}" if epoch_steps and step % epoch_steps == 0 else f"step {step}"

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


def on_forgetting(before: float, after: float, replay: int, is_chat_data: bool) -> str:
    """From the loss on the built-in general conversations."""
    change = f"On general conversations the loss went from {before:.2f} to {after:.2f}"
    if after - before <= MOST_DRIFT:
        return f"{change}, which is no sign of drift."
    more = min(2 * replay or USUAL_REPLAY, len(general.replay_prompts()))
    cure = f"with --replay {more}, which adds its own answers to general prompts"
    if not is_chat_data or more <= replay:
        cure = "with a lower --lr or fewer --epochs"
    return (
        f"{change}: the model has drifted. It may now answer ordinary questions in the manner of this data. "
        f"If it should still chat, start a new run {cure}."
    )


def _say_what_was_forgotten(out: Path, settings: Event, best: int, record: Record) -> None:
    watched = {event["step"]: event["loss"] for event in events_of(out, "watch")}
    file = out / record.tokens / inputs.GENERAL
    is_ours = file.exists() and Path(settings["watch_data"] or "").name == file.name
    if best == 0 or not watched.keys() >= {0, best} or not is_ours:
        return
    # train_gpt has cut the rows to the run's length.
    if (shards.read_rows(file)[:, settings["seq_len"] + 1 :] & shards.COUNTED).any(1).mean() > 0.5:
        return print("The run's rows are too short for the general conversations, so forgetting was not measured.")
    before, after = (math.inf if watched[step] is None else watched[step] for step in (0, best))
    print(on_forgetting(before, after, record.replay, "seq_len" in hub.settings_in(file.parent, inputs.RECORD)))


def _say_how_to_evaluate(out: Path, model: str, record: Record, seq_len: int) -> None:
    tokens = out / (record.tokens or "tokens")
    if (tokens / inputs.HELD_OUT).exists():
        words: list[object] = [tokens / inputs.HELD_OUT, "--out", out / "answers.jsonl"]
        if "--seq-len" in hub.settings_in(tokens, inputs.RECORD).get("command", []):  # It may have cut some.
            words += ["--seq-len", seq_len]
    elif (val := sorted(tokens.glob("val*.bin"))) and "seq_len" not in hub.settings_in(tokens, inputs.RECORD):
        words = [*val, "--seq-len", seq_len]
    else:
        return
    words += ["--against", record.model, *(["--against-adapter", record.adapter] if record.adapter else [])]
    print("To compare it with the starting model, on what was held out:")
    print(f"  {spelled('evaluate')} {shell_words(model, *words)}")


def say_result(out: Path, exports: list[str], epoch_steps: int | None, record: Record | None) -> None:
    """For a job that has ended well. The first export is the model's."""
    job, last = events_of(out, "start")[-1], events_of(out, "end")[-1]["step"]
    # The export says which step it holds, and whether a signal kept the run from validating its last one.
    standing = hub.settings_in(Path(exports[0]), "config.json").get("train_gpt_export", {}).get("standing", {})
    if last < job["settings"]["steps"] or not standing.get("finished"):
        return say_how_to_finish(out)
    best = standing["step"]
    _say_best(exports, best, losses_like(job, events_of(out)), epoch_steps)
    if job["settings"].get("quantize") == "nf4":
        print(
            f"Those losses are over the base in 4 bits. {exports[0]} is merged into the original, so its own differs."
        )
    if not record:
        return
    _say_what_was_forgotten(out, job["settings"], best, record)
    _say_how_to_evaluate(out, exports[0], record, job["settings"]["seq_len"])
