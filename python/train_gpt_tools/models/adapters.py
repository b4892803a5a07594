"""PEFT adapters. A user names one alone, in a model's place, or names its base and adds --adapter."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.models import hub

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (hub.ADAPTER_CONFIG, *WEIGHT_FILES, *hub.TOKENIZER_FILES)
SETTINGS_FILES = ("config.json", hub.ADAPTER_CONFIG, *hub.TOKENIZER_FILES)


@dataclass(frozen=True)
class Named:
    """What the user has named. No weights of the base have been fetched."""

    base: str  # A folder, or a name on the hub.
    adapter: Path | None
    folder: Path  # It has the config and the tokenizer's files.
    scratch: "TemporaryDirectory[str] | None" = None  # If the folder is a temporary one, it lasts as long as this.


def _base_of(adapter: str, folder: Path) -> tuple[str, Path]:
    settings = hub.settings_in(folder, hub.ADAPTER_CONFIG)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    advice = f"Name the base in its place, and add --adapter {shell_words(adapter)}."
    if not base or not isinstance(base, str):
        raise BadInput(f"{adapter} holds a PEFT adapter that does not name its base model. {advice}")
    if revision not in (None, "main") and not Path(base).is_dir():
        raise BadInput(f"{adapter} holds a PEFT adapter for revision {revision} of {base}. Download that. {advice}")
    try:
        return base, hub.folder_with(base, SETTINGS_FILES)
    except BadInput as error:
        raise BadInput(f"{adapter} holds a PEFT adapter for {base}, but {error} {advice}") from None


def _lay_over(base: Path, adapter: Path, target: Path) -> None:
    """An adapter's folder has no config.json. It may have the template and the stop tokens that it was trained with."""
    of_base = ("config.json", "generation_config.json", *(() if hub.has_tokenizer(adapter) else hub.TOKENIZER_FILES))
    hub.copy_files(base, target, of_base)
    hub.copy_files(adapter, target, hub.TOKENIZER_FILES)


def open_named(model: str, adapter: str | None) -> Named:
    folder = hub.folder_with(model, SETTINGS_FILES)
    if adapter is None:
        if not (folder / hub.ADAPTER_CONFIG).is_file():
            return Named(model, None, folder)
        adapter = model
        model, folder = _base_of(adapter, folder)
    if (folder / hub.ADAPTER_CONFIG).is_file():
        raise BadInput(f"{model} holds a PEFT adapter itself, so it cannot be the base of {adapter}. Name a model.")
    adapter_folder = hub.folder_with(adapter, ADAPTER_FILES)
    if not (adapter_folder / hub.ADAPTER_CONFIG).is_file():
        raise BadInput(f"--adapter {adapter} has no {hub.ADAPTER_CONFIG}. Name an adapter, such as RUN/adapter.")
    if not any((adapter_folder / name).is_file() for name in WEIGHT_FILES):
        raise BadInput(f"{adapter} holds a PEFT adapter without its weights, {WEIGHT_FILES[0]}. Fetch that file too.")
    scratch = TemporaryDirectory(prefix="adapter-")
    _lay_over(folder, adapter_folder, Path(scratch.name))
    return Named(model, adapter_folder, Path(scratch.name), scratch)
