"""A base and an adapter in folders that train_gpt can read. What is in another form is converted first."""

import filecmp
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

from train_gpt_tools.models import adapters, hub, tokenizer_files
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
    """Our own exports have that form already, unless their tokenizer needs something of the base's."""
    if named.adapter is None:
        return None
    names = [name for name in tokenizer_files.NAMES if (named.folder / name).is_file()]
    is_settled = filecmp.cmpfiles(named.folder, named.adapter, names, shallow=False)[0] == names
    if is_settled and (named.adapter / adapters.OUR_RECORD).is_file():
        return named.adapter
    flags = ["--plain-adapter", f"--model={named.base}", *([] if fetches_weights else ["--trust-tables"])]
    return converted(str(named.adapter), place, *flags)
