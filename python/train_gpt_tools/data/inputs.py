"""From the files, globs and folders that the user names to a list of files, each once and none of them our own."""

import filecmp
import glob
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from train_gpt_tools import staging
from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data.presets import PRESETS
from train_gpt_tools.models import tokenizer_files

RECORD = "prepared.json"  # Lists the files that we wrote, which are the only ones that a later run may replace.
MIXTURE, HELD_OUT, GENERAL, REPLAY = "mixture.json", "held_out.jsonl", "general.bin", "replay.jsonl"

RUN_MARKS = (".finetune.lock", "train_gpt_run.json")
RUN_FILES = r"(metrics(\.\d+)?|answers)\.jsonl|(finetune|train_gpt_run)\.json|checkpoints|base_[0-9a-f]{16}"
FINETUNE_MARK = ".finetune"  # In each folder that finetune has made inside a run's.


@cache
def written_in(folder: Path) -> frozenset[str]:
    """The names of the files in it that a run of prepare wrote, even one that was killed."""
    try:
        listed = {RECORD, *json.loads((folder / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        listed = set()
    return frozenset(listed | staging.half_moved(folder))


def earlier_result(folder: Path, extras: Sequence[str]) -> list[str]:
    """The files to replace. Refuses a folder where ours would mix with, or overwrite, someone else's.
    `extras` are the names that this run writes because of its flags."""
    present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    ours = written_in(folder)
    for name in present:
        is_like_ours = name in (
            RECORD,
            *extras,
            *tokenizer_files.NAMES,
            tokenizer_files.FURTHER_TEMPLATES,
        ) or re.search(r"(train|val).*\.bin$", name)
        if is_like_ours and name not in ours:
            raise BadInput(f"--out {folder} holds {name}, which prepare did not write. Name another folder.")
    return [name for name in present if name in ours]


@cache
def _is_output_of_a_run(path: Path, root: Path) -> bool:
    """A run's folder below `root` is so as a whole. If `root` is that folder, it may hold the user's data too."""
    if path in (root, path.parent):
        return False
    is_in_a_run = any((path.parent / mark).exists() for mark in RUN_MARKS)
    if is_in_a_run and (path.parent != root or re.fullmatch(RUN_FILES, path.name) or (path / FINETUNE_MARK).exists()):
        return True
    return path.name in _exported_in(path.parent) or _is_output_of_a_run(path.parent, root)


@cache
def _exported_in(folder: Path) -> frozenset[str]:
    for record in ("config.json", "train_gpt_export.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return frozenset({record, *json.loads((folder / record).read_bytes())["train_gpt_export"]["files"]})
    return frozenset()


def _matches(pattern: str) -> list[Path]:
    """A name that exists is taken as it is, whatever brackets or stars it has. Globs pass over hidden files,
    and over what runs have written."""
    path = Path(pattern)
    if path.exists() and not path.is_dir():
        return [path]
    whole = str(Path(glob.escape(pattern)) / "**") if path.is_dir() else pattern
    matches = sorted(glob.glob(whole, recursive=True))  # noqa: PTH207  Path.glob takes no absolute patterns.
    root = path if path.is_dir() else next(filter(Path.is_dir, path.parents), path)
    if paths := [one for one in map(Path, matches) if not one.is_dir() and not _is_output_of_a_run(one, root)]:
        return paths
    if path.is_dir():
        raise BadInput(f"{pattern} is a folder with no files in it.")
    if pattern in PRESETS:
        raise BadInput(f"{pattern} matches no file. For the data set of that name, use --preset {pattern}.")
    raise BadInput(f"{pattern} matches no file. For a Hugging Face data set, use --dataset NAME.")


def _copies(paths: list[Path], originals: Sequence[Path]) -> list[Path]:
    of_size: dict[int, list[Path]] = {}
    for original in originals:
        if size := original.stat().st_size:
            of_size.setdefault(size, []).append(original)
    return [
        path
        for path in paths
        if any(filecmp.cmp(path, other, shallow=False) for other in of_size.get(path.stat().st_size, ()))
    ]


def files_named(
    patterns: Iterable[str], but_not: Sequence[Path] = (), keeps_copies: bool = False, takes_tokens: bool = False
) -> list[Path]:
    """A file is the same under any path or link. `but_not` has the validation files, which a glob may match too.
    Copies of those are left out as well. With `takes_tokens`, a pattern may name token files of ours."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    excluded = set(map(identity, but_not))
    files: dict[tuple[int, int], Path] = {}
    for pattern in patterns:
        matches = _matches(pattern)
        paths = [path for path in matches if path.name not in written_in(path.parent)]
        if not paths and (Path(pattern).name == HELD_OUT or (takes_tokens and pattern.endswith(".bin"))):
            paths = matches
        if not paths:
            use = (
                f"Name its {HELD_OUT}, or its val*.bin"
                if takes_tokens
                else "Token files go to train_gpt as --train-data"
            )
            raise BadInput(f"{pattern} is what prepare itself wrote. {use}.")
        for path in paths:
            files.setdefault(identity(path), path)
    if files and excluded >= files.keys():
        raise BadInput("--val-data names all of the input, which leaves nothing to train on. Name another file.")
    kept = [path for key, path in files.items() if key not in excluded]
    if keeps_copies:
        return kept
    copies = _copies(kept, but_not)
    if copies and copies == kept:
        raise BadInput(
            f"--val-data holds a copy of {copies[0]}, which leaves nothing else to train on. "
            "Name another file, or add --trust-data if you mean it."
        )
    for path in copies:
        say(f"{path} is a copy of a file in --val-data, so it is not trained on.")
    return [path for path in kept if path not in copies]
