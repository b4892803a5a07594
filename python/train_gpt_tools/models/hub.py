"""Files of a model that the user names: a local folder, or a repository on the Hugging Face hub."""

import json
import logging
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from train_gpt_tools.command import BadInput, gist, shell_words, spelled

GPT2 = "openai-community/gpt2"
ADAPTER_CONFIG = "adapter_config.json"


def folder_with(model: str, files: Sequence[str]) -> Path:
    """A local folder with those of `files` that the model has. Downloads stay in the hub's cache."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise BadInput(f"{model} is a file. Name the folder that holds it.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) or model.endswith((".bin", ".safetensors")):
        raise BadInput(f"{model} does not exist.")

    huggingface_hub.logging.set_verbosity(logging.ERROR)
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(files)))
    except GatedRepoError:
        raise BadInput(
            f"{model} is a gated model. Accept its terms at https://huggingface.co/{model}, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from None
    except RepositoryNotFoundError:
        raise BadInput(
            f"{model} is not a local folder, and the Hugging Face hub has no public model of that name. Check the "
            "name. For a private model, log in with `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # Its HTTP library's errors come through too.
        raise BadInput(
            f"{model} is not a local folder, and could not be fetched from the Hugging Face hub: {gist(error)}. "
            "Check the name and the network, or name a folder."
        ) from None


def settings_in(folder: Path, name: str) -> dict[str, Any]:
    """The object in one of a model's JSON files, or an empty one if the model lacks that file."""
    path = folder / name
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {gist(error)}.") from None
    if not isinstance(value, dict):
        raise BadInput(f"{path} does not hold a JSON object.")
    return value


def write_settings(folder: Path, name: str, settings: dict[str, Any]) -> None:
    (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


def token_ids(setting: object) -> list[int]:
    """A setting such as eos_token_id may be one id, a list of them, or null."""
    return [token for token in (setting if isinstance(setting, list) else [setting]) if isinstance(token, int)]


def refuse_adapter(model: str, folder: Path) -> None:
    """Any full weights beside an adapter are those of its base, so reading them would ignore the adapter."""
    if (folder / ADAPTER_CONFIG).is_file():
        base = settings_in(folder, ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        raise BadInput(
            f"{model} holds a PEFT adapter for {base}. To make a model of the two, run: "
            f"{spelled('merge')} {shell_words(model)} FOLDER"
        )


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    """Those of them that the source has."""
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)
