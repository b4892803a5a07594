"""How a command puts its files in place, so that no stop leaves a mixture that could pass for a result."""

import ctypes
import fcntl
import os
import shutil
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from train_gpt_tools.command import BadInput

STAGE = ".unfinished"
INCOMPLETE = ".incomplete"  # It lists the files that are being moved one by one. train_gpt refuses data beside it.
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # From Linux's headers.


@contextmanager
def staged(folder: Path, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty hidden folder. On success its files move into `folder`, and those named by `replaces` go.

    On failure `folder` stays as it was. Other files in it are never touched.
    """
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Name a folder to write to.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    stage = folder / STAGE
    with _locked(folder):
        shutil.rmtree(stage, ignore_errors=True)  # Left by a run that was killed.
        stage.mkdir()
        try:
            yield stage
            _publish(stage, folder, replaces)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def half_moved(folder: Path) -> set[str]:
    """The names of the old and the new files, if a command was killed while it moved them."""
    return set((folder / INCOMPLETE).read_text().splitlines()) if (folder / INCOMPLETE).is_file() else set()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(f"another command is writing to {folder}. Wait, or name another folder.") from None
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _publish(stage: Path, folder: Path, replaces: Collection[str]) -> None:
    files = list(stage.iterdir())
    for path in files:
        _sync(path)
    handlers = {stop: signal.signal(stop, signal.SIG_IGN) for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        if len(files) == 1 and not replaces:
            files[0].replace(folder / files[0].name)
        elif not _exchange(stage, folder.resolve(), replaces):
            _move_one_by_one(stage, folder, replaces)
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)


def _exchange(stage: Path, folder: Path, replaces: Collection[str]) -> bool:
    """The two folders trade places, which is one step. Returns False if they cannot, or it would disturb others."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    others = {path.name for path in folder.iterdir()} - {STAGE, INCOMPLETE, *replaces}
    if others or renameat2 is None or folder == Path.cwd():
        return False
    beside = folder.with_name(f".{folder.name}{STAGE}")
    shutil.rmtree(beside, ignore_errors=True)  # Left by a run that was killed.
    try:
        shutil.copymode(folder, stage)
        stage.rename(beside)
    except OSError:  # The folder is a mount point, or its parent is not ours to write in.
        return False
    if renameat2(AT_FDCWD, bytes(beside), AT_FDCWD, bytes(folder), RENAME_EXCHANGE) != 0:
        beside.rename(stage)
        return False
    shutil.rmtree(beside, ignore_errors=True)
    return True


def _move_one_by_one(stage: Path, folder: Path, replaces: Collection[str]) -> None:
    """A folder without its config.json is no model, so that file goes first and comes back last."""
    files = sorted(stage.iterdir(), key=lambda path: (path.name == "config.json", path.name))
    (stage / INCOMPLETE).write_text("\n".join(sorted({*replaces, *(path.name for path in files)})))
    _sync(stage / INCOMPLETE)
    (stage / INCOMPLETE).replace(folder / INCOMPLETE)
    for name in sorted(replaces, key=lambda name: name != "config.json"):
        (folder / name).unlink(missing_ok=True)
    for path in files:
        path.replace(folder / path.name)
    (folder / INCOMPLETE).unlink()
