"""Replays the steps between a run's two newest checkpoints, and says whether that ends on the newer one's bits:
every weight, and both of AdamW's moments. The run is only read, and may still be going.

Flags after RUN go to train_gpt, such as --train-data where the files have moved, or --recompute block.
RANKS sets the number of ranks, which may be any. The default is one for each GPU, or 1.

Exit status: 0 the bits agree; 1 they differ; 2 it cannot tell, as when the run is from another kind of GPU.
"""

# expected = the hash of the newer checkpoint's state
# replayed = the hash of the state that training from the older checkpoint reaches at the same step
#
# train_gpt computes both, each in a branch of its own in a temporary folder. Equal hashes settle the matter. Unequal
# ones are a fault only if the replay did the same arithmetic as the run, so the rest of this file looks for the reason.

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.metrics import Event, events_of, experiment_of, first_parting, printable

AGREE, DIFFER, CANNOT_TELL = 0, 1, 2
VERDICTS = {AGREE: "The bits agree", DIFFER: "The bits DIFFER", CANNOT_TELL: "Cannot tell"}


class Verdict(Exception):
    """Ends the check, from wherever the answer is found."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{VERDICTS[status]}: {printable(reason)}")
        self.status = status


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    settings: dict[str, Any]
    data_fingerprint: str
    data_samples: str  # Of a large corpus. Older releases took none.
    sources: list[dict[str, Any]]  # Of a mixture.
    computed_on: str | None  # The hardware, libraries and reduction. Older releases did not record them.


def two_newest(run: Path) -> list[Checkpoint]:
    if not run.is_dir():
        raise Verdict(CANNOT_TELL, f"{run} is not a folder. Name the --out of a run.")
    folders = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d{8,}", path.name)]
    if len(folders) < 2:
        raise Verdict(
            CANNOT_TELL,
            f"a replay needs two checkpoints, and {run / 'checkpoints'} has {len(folders)}. "
            "Name the --out of a run that has saved twice, with --keep 2 or more.",
        )
    steps = {int(folder.name.removeprefix("step_")): folder for folder in folders}
    return [read_checkpoint(steps[step].absolute(), step) for step in sorted(steps)[-2:]]


def read_checkpoint(folder: Path, step: int) -> Checkpoint:
    path = folder / "manifest.json"
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["step"] != step:
            raise Verdict(DIFFER, f"{folder} holds the checkpoint of step {manifest['step']}.")
        settings, fingerprint = dict(manifest["settings"]), manifest["data_fingerprint"]
        settings |= {name: os.fsdecode(bytes(exact)) for name, exact in settings.get("exact_bytes", {}).items()}
        samples = manifest.get("data_samples", "")
        return Checkpoint(
            folder, step, settings, fingerprint, samples, manifest.get("sources", []), manifest.get("computed_on")
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Verdict(DIFFER, f"{path} is missing or damaged.") from error


def have_same_data(older: Checkpoint, newer: Checkpoint) -> bool:
    return older.data_fingerprint == newer.data_fingerprint and older.data_samples in ("", newer.data_samples)


def branch(source: Checkpoint, step: int, ranks: int, flags: list[str]) -> list[Event]:
    """Trains from the checkpoint up to `step`, saves nothing, and returns the metrics."""
    # With other data the replay still runs, and the verdict then names that as the cause.
    only_train = ["--stop-after", str(step), "-n", "0", "--keep-every", "0", "-v", "0", "-g", "0", "--trust-data"]
    flags = [*flags, "--resume-from", str(source.folder), *only_train]
    with tempfile.TemporaryDirectory(prefix="verify-") as scratch:
        out, error_file = Path(scratch) / "run", Path(scratch) / "errors"
        with error_file.open("w") as stream:
            status = launch.train(ranks, [*flags, "--out", out], subprocess.DEVNULL, stream)
        events, errors = events_of(out), error_file.read_text(errors="replace")
    # A run that has diverged exits with 1, but it reports its end like any other.
    if events and events[-1]["event"] == "end":
        return events

    damaged = status == 2 and is_damaged(flags)
    message = launch.last_words(errors, status)
    if not source.folder.exists():
        raise Verdict(CANNOT_TELL, f"the run removed {source.folder} meanwhile. Try again.")
    if damaged:
        raise Verdict(DIFFER, f"the checkpoint of step {source.step} is damaged: {message}")
    raise Verdict(CANNOT_TELL, f"train_gpt could not go on from step {source.step}: {message}")


def is_damaged(branch_flags: list[str]) -> bool:
    """A plan checks the checkpoint as a run does, and its refusal says whether the fault lies there."""
    try:
        launch.plan(branch_flags)
    except launch.Refused as refusal:
        return refusal.damaged
    return False


def steps_of(events: list[Event]) -> dict[int, Event]:
    return {event["step"]: event for event in events if event["event"] == "step"}


def launch_flags(history: list[Event], step: int) -> list[str]:
    """A checkpoint does not restore these flags, so they are taken from the job that trained `step`."""
    settings = {}
    for event in history:
        if event["event"] == "start":
            settings = event.get("settings", {})
        elif event["event"] == "step" and event["step"] >= step:
            break
    return [f"--{name}={settings[name]}" for name in ("device", "attention", "reduce", "recompute") if name in settings]


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Paths are left out: files may move, and the data's fingerprint says whether they changed."""
    names = sorted((experiment_of(before, launch.roles()).keys() & after.keys()) - {"model", "train_data", "val_data"})
    changed = [name for name in names if before[name] != after[name]]
    return [f"--{name.replace('_', '-')} from {before[name]} to {after[name]}" for name in changed]


def require_same_experiment(older: Checkpoint, newer: Checkpoint) -> None:
    changed = changes(older.settings, newer.settings)
    if not have_same_data(older, newer):
        changed.append("the training data")
    if changed:
        raise Verdict(DIFFER, f"between steps {older.step} and {newer.step}, the run changed {', '.join(changed)}.")


def require_same_replay(older: Checkpoint, start: Event) -> None:
    if changed := changes(older.settings, start["settings"]):
        raise Verdict(DIFFER, f"the flags given here changed {', '.join(changed)}.")
    if start["data_changed"]:
        raise Verdict(DIFFER, "the training data here is not the data that the run read.")


def arithmetic_of(computed_on: str) -> str:
    """The part of `computed_on` that fixes the bits. On a CPU, the processor and the build are no part of it."""
    on_cpu = re.search(r", (CPU arithmetic [^,]+), train_gpt [^,]*(, \w+ reduction)$", computed_on)
    return on_cpu[1] + on_cpu[2] if on_cpu else computed_on


def require_same_arithmetic(older: Checkpoint, newer: Checkpoint, start: Event) -> None:
    if start["settings"]["reduce"] == "native":
        raise Verdict(CANNOT_TELL, "the hashes differ, but the sums of --reduce native have no fixed order.")
    here = start["computed_on"]
    for checkpoint in (newer, older):
        there, which = checkpoint.computed_on, f"the checkpoint of step {checkpoint.step}"
        if not there:
            raise Verdict(CANNOT_TELL, f"the hashes differ, but {which} does not say what it was computed on.")
        if arithmetic_of(str(there)) != arithmetic_of(here):
            raise Verdict(CANNOT_TELL, f'the hashes differ, but {which} is from "{there}", and this is "{here}".')


def moved_data_flags(older: Checkpoint, newer: Checkpoint, scratch: Path) -> list[str]:
    """If the files moved between the two, the newer one knows where to."""
    if not have_same_data(older, newer):
        return []
    names = [name for name in ("train_data", "val_data", "watch_data") if newer.settings.get(name)]
    moved = {name: newer.settings[name] for name in names if newer.settings[name] != older.settings.get(name)}
    has_other_globs = [source["train"] for source in older.sources] != [source["train"] for source in newer.sources]
    if newer.sources and ("train_data" in moved or has_other_globs):
        # The mixture's file may have been edited since, so the checkpoint's own is written out.
        (scratch / "data").symlink_to(Path(newer.settings["train_data"]).parent)
        sources = [
            {"name": source["name"], "weight": source["weight"], "train": str(Path("data", source["train"]))}
            for source in newer.sources
        ]
        (scratch / "mixture.json").write_text(json.dumps({"sources": sources}))
        moved["train_data"] = scratch / "mixture.json"
    return [f"--{name.replace('_', '-')}={path}" for name, path in moved.items()]


def verify(ranks: int, run: Path, extra_flags: list[str], scratch: Path) -> Verdict:
    older, newer = two_newest(run)
    history = events_of(run)
    flags = [*launch_flags(history, newer.step), *moved_data_flags(older, newer, scratch), *extra_flags]

    print(f"Replaying steps {older.step + 1} to {newer.step} on {ranks} rank{'s' * (ranks > 1)}.", flush=True)
    try:
        # The newer one is read first, so that a run that is still going cannot remove it during the replay.
        expected = branch(newer, newer.step, ranks, flags)[-1]["state_hash"]
        replay = branch(older, newer.step, ranks, flags)
    except Verdict as verdict:
        if verdict.status == CANNOT_TELL:
            require_same_experiment(older, newer)
        raise
    start, end = replay[0], replay[-1]
    if (end["step"], end["state_hash"]) == (newer.step, expected):
        return Verdict(AGREE, f"at step {newer.step}, the checkpoint and the replay both have the hash {expected}.")

    require_same_experiment(older, newer)
    require_same_replay(older, start)
    if end["step"] != newer.step:
        return Verdict(CANNOT_TELL, f"the replay was stopped at step {end['step']}.")
    require_same_arithmetic(older, newer, start)
    parting = first_parting(steps_of(history), steps_of(replay))
    where = f" The loss or the gradient norm first differs at step {parting}." if parting else ""
    return Verdict(
        DIFFER,
        f"at step {newer.step}, the checkpoint has the hash {expected} and the replay {end['state_hash']}.{where} "
        "Replay once more, best on another machine: if two replays agree, the fault was in the run.",
    )


def parse_arguments() -> tuple[Path, list[str]]:
    """The run's folder, and train_gpt's flags."""
    words = sys.argv[1:]
    if "--help" in words or words[:1] == ["-h"]:
        parser = argparse.ArgumentParser(
            usage="%(prog)s RUN [FLAG...]", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.print_help()
        parser.exit()
    if not words or words[0].startswith("-"):
        raise BadInput("name the folder of a run, before any flags.")
    return Path(words[0]), words[1:]


def main() -> int:
    run, flags = parse_arguments()
    ranks = launch.ranks()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="verify-") as scratch:
            verdict = verify(ranks, run, flags, Path(scratch))
    except Verdict as early:
        verdict = early
    except BadInput as error:
        verdict = Verdict(CANNOT_TELL, str(error))
    except OSError as error:
        verdict = Verdict(CANNOT_TELL, f"{error}.")
    except Exception:
        traceback.print_exc()
        return CANNOT_TELL  # Python's own status for this is 1, which would say that the bits differ.
    with suppress(BrokenPipeError):
        print(verdict, file=sys.stderr if verdict.status == CANNOT_TELL else sys.stdout, flush=True)
    return verdict.status
