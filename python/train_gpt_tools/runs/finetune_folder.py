"""The folder of a fine-tuning run: its lock, its checkpoints, and the record against which a resume is checked."""

import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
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
    adapter: str = ""  # From --adapter.
    tokens: str = ""  # The name of the token files' folder. The previous release has none, and called it "tokens".
    replay: int = 0
    prunes: bool = False  # That release saved a milestone for each epoch, and pruned those itself.

    def write(self, out: Path) -> None:
        aside = out / f".{RECORD}"
        aside.write_text(json.dumps(asdict(self), indent=2) + "\n")
        aside.replace(out / RECORD)


def read_record(out: Path) -> Record | None:
    """A run that train_gpt or an earlier release started has none."""
    saved = hub.settings_in(out, RECORD)
    try:
        return Record(**{key.name: saved[key.name] for key in fields(Record) if key.name in saved}) if saved else None
    except TypeError:
        raise BadInput(f"{out / RECORD} is damaged. Remove it, and resume without --epochs.") from None


def _lock(file: IO[str], out: Path) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{out} is in use by a run that is still going. Stop it, or name another --out.") from None


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def _fresh_folder() -> Path:
    for path in _numbered(Path(time.strftime("runs/finetune-%Y%m%d-%H%M%S"))):
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextmanager
def own_folder(out: Path, name: str) -> Iterator[Path]:
    """A place in the run's folder to write to. If the user has something of that name there, it takes another."""
    path = next(
        path for path in _numbered(out / name) if not os.path.lexists(path) or (path / inputs.FINETUNE_MARK).exists()
    )
    yield path
    (path / inputs.FINETUNE_MARK).touch()


@contextmanager
def claimed(named: str | None) -> Iterator[Path]:
    """Comes before anything is written. train_gpt takes its own lock only once the data is prepared."""
    out = Path(named) if named else _fresh_folder()
    if out.exists() and not out.is_dir():
        raise BadInput(f"--out {out} is a file. Name a folder.")
    is_new = not named or not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    with (out / OUR_LOCK).open("a") as ours:
        _lock(ours, out)
        if (out / TRAINERS_LOCK).exists():
            with (out / TRAINERS_LOCK).open("a") as theirs:
                _lock(theirs, out)
        try:
            yield out
        finally:
            if is_new and list(out.iterdir()) == [out / OUR_LOCK]:
                shutil.rmtree(out, ignore_errors=True)


def saved_steps(out: Path) -> list[int]:
    names = (re.fullmatch(r"step_([0-9]+)", path.name) for path in (out / "checkpoints").glob("step_*"))
    return [int(name[1]) for name in names if name]


def checksum_of(paths: list[Path]) -> str:
    """Files that were moved or copied have the same one. A pipe can be read only once, so it is left out."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def val_files(arguments: Arguments) -> list[Path]:
    if not (pattern := arguments.val_tokens()):
        return inputs.files_named(arguments.val_data)
    return [Path(pattern)] if Path(pattern).exists() else sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207


def name_of(model: str) -> str:
    """The same from every working folder."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def _has_other_data(arguments: Arguments, record: Record) -> bool:
    try:
        checksum = checksum_of(inputs.files_named(arguments.data))
    except BadInput:
        return arguments.data_name() != record.data  # The files may be gone, since the run has its own tokens.
    return checksum != record.checksum


def _difference(arguments: Arguments, record: Record, base_has_moved: bool) -> str | None:
    # A base that has moved has another name now. train_gpt knows it by its fingerprint.
    if record.model not in (arguments.model, str(Path(arguments.model).resolve())) and not base_has_moved:
        return f"it started from {record.model}, not {arguments.model}"
    if arguments.adapter and record.adapter not in (arguments.adapter, name_of(arguments.adapter)):
        return f"it did not start with --adapter {arguments.adapter}"
    if not arguments.given.trust_data:
        if _has_other_data(arguments, record):
            return f"{arguments.data_name()} does not hold the data that it started on, which was {record.data}"
        is_recorded = record.tokens or not arguments.val_tokens()  # The previous release left token files out.
        if arguments.val_data and is_recorded and checksum_of(val_files(arguments)) != record.val_checksum:
            return "it started with other --val-data"
    if arguments.replay not in (None, record.replay):
        return f"it did not start with --replay {arguments.replay}"
    if arguments.pack not in (None, record.pack):
        return f"it started {'without' if record.pack else 'with'} --no-pack"
    new_flags = [flag for flag in arguments.prepare_flags if flag not in record.prepare_flags]
    return f"its data was prepared without {new_flags[0]}" if new_flags else None


def _difference_without_record(arguments: Arguments, out: Path) -> str | None:
    """All that such a run can tell is the command that prepared its tokens."""
    if arguments.epochs:
        return "it has no record of how long an epoch is, so --steps must take the place of --epochs"
    if arguments.replay:
        return "it started without --replay"
    prepared_with = hub.settings_in(out / "tokens", inputs.RECORD).get("command")
    wanted = [*arguments.data, *arguments.prepare_flags, *([] if arguments.val_tokens() else arguments.val_data)]
    new_words = [word for word in wanted if prepared_with and word not in prepared_with]
    return f"its data was prepared without {new_words[0]}" if new_words else None


def check_resume(arguments: Arguments, out: Path, record: Record | None, base_has_moved: bool) -> None:
    """A resume goes on with the run's own weights and tokens, so it must not seem to take others."""
    if (
        difference := _difference(arguments, record, base_has_moved)
        if record
        else _difference_without_record(arguments, out)
    ):
        raise BadInput(
            f"the run in {out} cannot go on like this: {difference}. Repeat the command that started it, "
            "or begin a new run with another --out."
        )
