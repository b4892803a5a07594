"""Input that is not a local file: a Hugging Face data set, streamed, or a small download."""

import http.client
import os
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data.records import Record, without_nulls
from train_gpt_tools.data.sources import Item, Reading, file_items


def download_items(url: str, how: Reading) -> Iterator[Item]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "download"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                path.write_bytes(response.read())
        except (OSError, http.client.HTTPException) as error:
            raise BadInput(f"{url} could not be fetched: {gist(error)}. Name a local copy of it as INPUT.") from None
        yield from file_items([path], how)


def _open_dataset(name: str, config: str | None, split: str) -> tuple[Any, int | None]:
    """The records, and their number if it is known."""
    os.environ.setdefault("USE_TORCH", "0")  # Or it loads PyTorch, if that is installed, to no purpose.
    with command.libraries():
        import datasets  # Here, because it takes seconds to load.

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):  # From save_to_disk.
        saved = datasets.load_from_disk(name)
        if isinstance(saved, dict) and split not in saved:
            raise BadInput(f"--dataset {name} has no split {split}, only {', '.join(map(str, saved))}. Use --split.")
        records = saved[split] if isinstance(saved, dict) else saved
        return records, len(records)
    try:
        records = datasets.load_dataset(name, config, split=split, streaming=True)
    except datasets.exceptions.DatasetNotFoundError as error:
        raise BadInput(
            f"--dataset {name} could not be read: {gist(error)}. For a gated or private data set, get access on its "
            "page, and then log in with `hf auth login`, or set HF_TOKEN."
        ) from None
    except ValueError as error:
        if not str(error).startswith(("Config name is missing", "BuilderConfig")):
            raise
        configs = ", ".join(datasets.get_dataset_config_names(name))
        fault = f"has no config {config}" if config else "has several configs"
        raise BadInput(f"--dataset {name} {fault}. Choose one with --config: {configs}.") from None
    known = (records.info.splits or {}).get(split)
    return records, known.num_examples if known else None


def dataset_records(name: str, config: str | None, split: str) -> Iterator[Record]:
    number = 0
    try:
        records, total = _open_dataset(name, config, split)
        with tqdm(records, total=total, unit=" documents", unit_scale=True, disable=None, leave=False) as progress:
            for number, record in enumerate(progress, 1):
                yield Record(f"{name}, row {number}", dict.fromkeys(record) | without_nulls(record))
    except BadInput:
        raise
    except Exception as error:  # The library passes on the errors of every file format and HTTP client under it.
        where = f" after row {number}" if number else ""
        raise BadInput(f"--dataset {name} could not be read{where}: {gist(error)}.") from None
