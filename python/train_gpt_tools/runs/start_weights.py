"""A base and an adapter in folders that train_gpt can read. What is in another form is converted first."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

from train_gpt_tools.models import adapters, hub
from train_gpt_tools.runs.launch import run_verb

# Gives a folder to write into. It is called only if there is something to convert.
Place: TypeAlias = Callable[[], AbstractContextManager[Path]]


def converted(source: str, place: Place, *flags: object) -> Path:
    with place() as folder:
        run_verb("convert", ["--force", *flags, "--", source, folder])
    return folder


def is_readable(folder: Path) -> bool:
    """Does train_gpt read this folder's weights as they are?"""
    is_gpt2 = hub.settings_in(folder, "config.json").get("model_type", "gpt2") == "gpt2"
    in_parts = (folder / "model.safetensors.index.json").is_file() and not is_gpt2
    return in_parts or (folder / "model.safetensors").is_file()


def readable_adapter(named: adapters.Named, place: Place, fetches_weights: bool = True) -> Path | None:
    """Our own exports have that form already, and say whether their run has finished and over which base."""
    if named.adapter is None or (named.adapter / adapters.OUR_RECORD).is_file():
        return named.adapter
    flags = ["--plain-adapter", f"--model={named.base}", *([] if fetches_weights else ["--trust-tables"])]
    return converted(str(named.adapter), place, *flags)
