"""The folder of a fine-tuning run: its lock, its checkpoints, and the record against which a resume is checked."""

import fcntl
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from train_gpt_tools.command import BadInput
from train_gpt_tools.data import inputs
from train_gpt_tools.models import hub
from train_gpt_tools.runs.finetune_arguments import Arguments

RECORD = "finetune.json"
OUR_LOCK, TRAINERS_LOCK = ".finetune.lock", ".lock"


@dataclass
class Record:
    """What a run was started with. train_gpt itself remembers its own flags."""

    model: str
    data: str
    checksum: str  # Of the contents of DATA.
    val_checksum: str
    prepare_flags: list[str]
    pack: bool
    epoch_steps: int
    batch_tokens: int
    prunes: bool  # Whether the run's milestones are ours to remove, because the user has not asked for any.
    adapter: str = ""  # From --adapter.
    base: str = ""  # With LoRA, the folder of the frozen weights.
    base_name: str = ""  # And their name on the hub, if they came from there.

    def has_lost_base(self) -> bool:
        return bool(self.base) and not Path(self.base, "config.json").exists()

    def write(self, out: Path) -> None:
        aside = out / f".{RECORD}"
        aside.write_text(json.dumps(asdict(self), indent=2) + "\n")
        aside.replace(out / RECORD)


def read_record(out: Path) -> Record | None:
    """A run that train_gpt or an earlier release started has none."""
    fields = hub.settings_in(out, RECORD)
    try:
        return Record(**fields) if fields else None
    except TypeError:
        raise BadInput(f"{out / RECORD} is damaged. Remove it, and resume without --epochs.") from None


def _lock(file: IO[str], out: Path) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{out} is in use by a run that is still going. Stop it, or name another --out.") from None


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Comes before anything is written. train_gpt takes its own lock much later, and only for one job."""
    if out.exists() and not out.is_dir():
        raise BadInput(f"--out {out} is a file. Name a folder.")
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    with (out / OUR_LOCK).open("a") as ours:
        _lock(ours, out)
        if (out / TRAINERS_LOCK).exists():
            with (out / TRAINERS_LOCK).open("a") as theirs:
                _lock(theirs, out)
        try:
            yield
        finally:
            if is_new and list(out.iterdir()) == [out / OUR_LOCK]:
                shutil.rmtree(out, ignore_errors=True)


def checkpoints(out: Path) -> dict[int, Path]:
    """By step."""
    found = (path for path in (out / "checkpoints").glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name))
    return {int(path.name.removeprefix("step_")): path for path in found}


def remove_checkpoint(path: Path) -> None:
    """After the rename, a kill leaves no half checkpoint, but only a folder that train_gpt clears away."""
    shutil.rmtree(path.rename(path.with_name(f"tmp_{path.name}")))


def checksum_of(patterns: list[str]) -> str:
    """Files that were moved or copied have the same one. A pipe can be read only once, so it is left out."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, inputs.files_named(patterns)):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def name_of(model: str) -> str:
    """The same from every working folder."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def _has_other_data(arguments: Arguments, record: Record) -> bool:
    try:
        checksum = checksum_of([arguments.data])
    except BadInput:
        return arguments.data != record.data  # The files may be gone, since the run has its own tokens.
    return checksum != record.checksum


def _difference(arguments: Arguments, record: Record) -> str | None:
    # A base that has moved may have another name now. train_gpt knows it by its fingerprint.
    if record.model not in (arguments.model, name_of(arguments.model)) and not record.has_lost_base():
        return f"it started from {record.model}, not {arguments.model}"
    if arguments.adapter and record.adapter not in (arguments.adapter, name_of(arguments.adapter)):
        return f"it did not start with --adapter {arguments.adapter}"
    if not arguments.given.trust_data:
        if _has_other_data(arguments, record):
            return f"{arguments.data} does not hold the data that it started on, which was {record.data}"
        if arguments.val_data and checksum_of(arguments.val_data) != record.val_checksum:
            return "it started with other --val-data"
    if arguments.pack not in (None, record.pack):
        return f"it started {'without' if record.pack else 'with'} --no-pack"
    new_flags = [flag for flag in arguments.prepare_flags if flag not in record.prepare_flags]
    return f"its data was prepared without {new_flags[0]}" if new_flags else None


def _difference_without_record(arguments: Arguments) -> str | None:
    """All that such a run can tell is the command that prepared its tokens."""
    if arguments.epochs:
        return "it has no record of how long an epoch is, so --steps must take the place of --epochs"
    prepared_with = hub.settings_in(arguments.out / "tokens", inputs.RECORD).get("command")
    wanted = [arguments.data, *arguments.prepare_flags, *arguments.val_data]
    new_words = [word for word in wanted if prepared_with and word not in prepared_with]
    return f"its data was prepared without {new_words[0]}" if new_words else None


def check_resume(arguments: Arguments, record: Record | None) -> None:
    """A resume goes on with the run's own weights and tokens, so it must not seem to take others."""
    if difference := _difference(arguments, record) if record else _difference_without_record(arguments):
        raise BadInput(
            f"the run in {arguments.out} cannot go on like this: {difference}. Repeat the command that started it, "
            "or begin a new run with another --out."
        )
