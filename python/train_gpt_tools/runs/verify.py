"""The work behind verify.sh, which calls this as: replay.py RANKS RUN [FLAG...]

    expected = the hash of the newer checkpoint's state
    replayed = the hash of the state that training from the older checkpoint reaches at the same step

train_gpt computes both, each in a branch of its own in a temporary folder. Equal hashes settle the matter. Unequal
ones are a fault only if the replay did the same arithmetic as the run, so the rest of this file looks for the reason.
"""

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

from train_gpt_tools.runs.launch import command_line, ranks
from train_gpt_tools.runs.metrics import Event, experiment_of, first_parting, printable, read_events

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
    computed_on: str | None  # The hardware, libraries and reduction. Older releases did not record them.


@dataclass(frozen=True)
class Branch:
    """What one train_gpt --resume-from did."""

    events: list[Event]
    output: str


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
        return Checkpoint(folder, step, settings, fingerprint, samples, manifest.get("computed_on"))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Verdict(DIFFER, f"{path} is missing or damaged.") from error


def have_same_data(older: Checkpoint, newer: Checkpoint) -> bool:
    return older.data_fingerprint == newer.data_fingerprint and older.data_samples in ("", newer.data_samples)


def launch(ranks: str, flags: list[str]) -> tuple[int, str]:
    """Returns train_gpt's status and all that it printed."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(
        command_line(int(ranks), flags), stdin=subprocess.DEVNULL, start_new_session=True, **pipes
    ) as process:
        try:
            output = process.communicate()[0]
        except KeyboardInterrupt:
            # The launcher passes this on, and the ranks stop after their step.
            os.killpg(process.pid, signal.SIGTERM)
            process.communicate()
            raise
    return process.returncode, output


def branch(source: Checkpoint, step: int, ranks: str, flags: list[str]) -> Branch:
    """Trains from the checkpoint up to `step`, and saves nothing."""
    with tempfile.TemporaryDirectory(prefix="verify-") as scratch:
        out = Path(scratch) / "run"
        # With other data the replay still runs, and the verdict then names that as the cause.
        only_train = ["--stop-after", str(step), "-n", "0", "--keep-every", "0", "-v", "0", "-g", "0", "--trust-data"]
        status, output = launch(ranks, [*flags, "--resume-from", str(source.folder), "-o", str(out), *only_train])
        # A run that has diverged exits with 1, but it reports its end like any other.
        events = read_events(out / "metrics.jsonl") if (out / "metrics.jsonl").exists() else []
        if events and events[-1]["event"] == "end":
            return Branch(events, output)

    lines = [line for line in output.splitlines() if line.strip()] or [f"train_gpt ended with status {status}."]
    message = next((line for line in lines if line.startswith("train_gpt: ")), lines[-1]).split(": ", 1)[-1]
    if not source.folder.exists():
        raise Verdict(CANNOT_TELL, f"the run removed {source.folder} meanwhile. Try again.")
    # Before training, an error that names a file in the checkpoint means that this file is not as it was saved,
    # unless it could not be read.
    names_its_file = re.search(rf"{source.folder.name}/(manifest\.json|\S+\.safetensors|tokenizer/)", message)
    is_unreadable = re.search(r"cannot (open|read|see) ", message)
    if status == 2 and names_its_file and not is_unreadable:
        raise Verdict(DIFFER, f"the checkpoint of step {source.step} is damaged: {message}")
    raise Verdict(CANNOT_TELL, f"train_gpt could not go on from step {source.step}: {message}")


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
    names = sorted((experiment_of(before).keys() & after.keys()) - {"model", "train_data"})
    changed = [name for name in names if before[name] != after[name]]
    return [f"--{name.replace('_', '-')} from {before[name]} to {after[name]}" for name in changed]


def require_same_experiment(older: Checkpoint, newer: Checkpoint) -> None:
    changed = changes(older.settings, newer.settings)
    if not have_same_data(older, newer):
        changed.append("the training data")
    if changed:
        raise Verdict(DIFFER, f"between steps {older.step} and {newer.step}, the run changed {', '.join(changed)}.")


def require_same_replay(older: Checkpoint, replay: Branch) -> None:
    if changed := changes(older.settings, replay.events[0]["settings"]):
        raise Verdict(DIFFER, f"the flags given here changed {', '.join(changed)}.")
    if "training data has changed" in replay.output:
        raise Verdict(DIFFER, "the training data here is not the data that the run read.")


def require_same_arithmetic(older: Checkpoint, newer: Checkpoint, here: str | None) -> None:
    for checkpoint in (newer, older):
        there, which = checkpoint.computed_on, f"the checkpoint of step {checkpoint.step}"
        if not there:
            raise Verdict(CANNOT_TELL, f"the hashes differ, but {which} does not say what it was computed on.")
        if re.search(r"(?<![=\w-])native\b", there):  # The reduction, and not a compiler's -march=native.
            raise Verdict(CANNOT_TELL, f"{which} comes from --reduce native, whose sums have no fixed order.")
        if there != here:
            raise Verdict(CANNOT_TELL, f'the hashes differ, but {which} is from "{there}", and this is "{here}".')


def verify(ranks: str, run: Path, extra_flags: list[str]) -> Verdict:
    older, newer = two_newest(run)
    history = read_events(run / "metrics.jsonl") if (run / "metrics.jsonl").exists() else []
    flags = launch_flags(history, newer.step)
    if have_same_data(older, newer):  # If the files moved, the newer one knows where to.
        for name in ("train_data", "val_data"):
            if newer.settings.get(name) and newer.settings[name] != older.settings.get(name):
                flags += [f"--{name.replace('_', '-')}", newer.settings[name]]
    flags += extra_flags

    print(f"Replaying steps {older.step + 1} to {newer.step} on {ranks} rank{'s' * (ranks != '1')}.", flush=True)
    try:
        # The newer one is read first, so that a run that is still going cannot remove it during the replay.
        expected = branch(newer, newer.step, ranks, flags).events[-1]["state_hash"]
        replay = branch(older, newer.step, ranks, flags)
    except Verdict as verdict:
        if verdict.status == CANNOT_TELL:
            require_same_experiment(older, newer)
        raise
    start, end = replay.events[0], replay.events[-1]
    if (end["step"], end["state_hash"]) == (newer.step, expected):
        return Verdict(AGREE, f"at step {newer.step}, the checkpoint and the replay both have the hash {expected}.")

    require_same_experiment(older, newer)
    require_same_replay(older, replay)
    if end["step"] != newer.step:
        return Verdict(CANNOT_TELL, f"the replay was stopped at step {end['step']}.")
    require_same_arithmetic(older, newer, start.get("computed_on"))
    parting = first_parting(steps_of(history), steps_of(replay.events))
    where = f" The loss or the gradient norm first differs at step {parting}." if parting else ""
    return Verdict(
        DIFFER,
        f"at step {newer.step}, the checkpoint has the hash {expected} and the replay {end['state_hash']}.{where} "
        "Replay once more, best on another machine: if two replays agree, the fault was in the run.",
    )


def main() -> int:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(stop, signal.default_int_handler)
    try:
        verdict = verify(str(ranks()), Path(sys.argv[1]), sys.argv[2:])
    except Verdict as early:
        verdict = early
    except KeyboardInterrupt:
        print("verify.sh: interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        verdict = Verdict(CANNOT_TELL, f"{error}.")
    except Exception:
        traceback.print_exc()
        return CANNOT_TELL  # Python's own status for this is 1, which would say that the bits differ.
    with suppress(BrokenPipeError):
        print(verdict, file=sys.stderr if verdict.status == CANNOT_TELL else sys.stdout, flush=True)
    return verdict.status
