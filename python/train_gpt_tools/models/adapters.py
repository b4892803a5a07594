"""PEFT adapters. A user names one alone, in a model's place, or names its base and adds --adapter."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.models import hub, tokenizer_files

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
OUR_RECORD = "train_gpt_export.json"  # In an adapter that train_gpt has exported.
FETCHED_FILES = (hub.ADAPTER_CONFIG, *WEIGHT_FILES, OUR_RECORD, *tokenizer_files.PATTERNS)
SETTINGS_FILES = ("config.json", hub.ADAPTER_CONFIG, *tokenizer_files.PATTERNS)


@dataclass(frozen=True)
class Named:
    """What the user has named. No weights of the base have been fetched."""

    base: str  # A folder, or a name on the hub.
    adapter: Path | None
    folder: Path  # It has the config and the tokenizer's files.
    scratch: "TemporaryDirectory[str] | None" = None  # If the folder is a temporary one, it lasts as long as this.


def _refuse_mlx(adapter: str, folder: Path) -> None:
    settings = hub.settings_in(folder, hub.ADAPTER_CONFIG)
    if "peft_type" not in settings and settings.keys() & {"lora_parameters", "fine_tune_type"}:
        raise BadInput(
            f"{adapter} holds an adapter of mlx-lm, whose files are not PEFT's. Make a model of it with mlx_lm.fuse, "
            "and name that."
        )


def _base_of(adapter: str, folder: Path) -> tuple[str, Path]:
    _refuse_mlx(adapter, folder)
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


def _end_token_id(folder: Path) -> int | None:
    """That of the token with which the folder's tokenizer ends a text."""
    config = hub.settings_in(folder, tokenizer_files.CONFIG)
    token = config.get("eos_token") or hub.settings_in(folder, "special_tokens_map.json").get("eos_token")
    added = {entry.get("content"): int(number) for number, entry in config.get("added_tokens_decoder", {}).items()}
    added |= {
        entry["content"]: entry["id"] for entry in hub.settings_in(folder, "tokenizer.json").get("added_tokens", [])
    }
    ids = tokenizer_files.vocabulary_in(folder) | hub.settings_in(folder, "added_tokens.json") | added
    return ids.get(token.get("content") if isinstance(token, dict) else token)


def _lay_over(base: Path, adapter: Path, target: Path) -> None:
    """Makes one tokenizer: the adapter's or, if that has only some settings, the base's with those."""
    hub.copy_files(base, target, ("config.json", tokenizer_files.GENERATION))
    if not tokenizer_files.has_tokenizer(adapter):
        tokenizer_files.copy_tokenizer(base, target)
    hub.copy_files(adapter, target, tokenizer_files.NAMES)
    tokenizer_files.write_templates(target, tokenizer_files.templates_in(adapter) or tokenizer_files.templates_in(base))

    # Other trainers save no generation settings with an adapter. Their tokenizer alone says how its answers end.
    has_settings = (adapter / tokenizer_files.GENERATION).is_file()
    if has_settings or not any(
        (adapter / name).is_file() for name in (tokenizer_files.CONFIG, "special_tokens_map.json")
    ):
        return
    stops = tokenizer_files.stops_in(target)
    if (token := _end_token_id(target)) is not None and token not in stops:
        tokenizer_files.write_stops(target, [token, *stops], hub.settings_in(target, "config.json"))


def open_named(model: str, adapter: str | None) -> Named:
    folder = hub.folder_with(model, SETTINGS_FILES)
    if adapter is None:
        if not (folder / hub.ADAPTER_CONFIG).is_file():
            return Named(model, None, folder)
        adapter = model
        model, folder = _base_of(adapter, folder)
    if (folder / hub.ADAPTER_CONFIG).is_file():
        raise BadInput(f"{model} holds a PEFT adapter itself, so it cannot be the base of {adapter}. Name a model.")
    adapter_folder = hub.folder_with(adapter, FETCHED_FILES)
    if not (adapter_folder / hub.ADAPTER_CONFIG).is_file():
        raise BadInput(f"--adapter {adapter} has no {hub.ADAPTER_CONFIG}. Name an adapter, such as RUN/adapter.")
    _refuse_mlx(adapter, adapter_folder)
    if not any((adapter_folder / name).is_file() for name in WEIGHT_FILES):
        raise BadInput(f"{adapter} holds a PEFT adapter without its weights, {WEIGHT_FILES[0]}. Fetch that file too.")
    scratch = TemporaryDirectory(prefix="adapter-")
    _lay_over(folder, adapter_folder, Path(scratch.name))
    return Named(model, adapter_folder, Path(scratch.name), scratch)


def open_adapter(adapter: str, base: str | None) -> Named:
    """For a verb that takes nothing but an adapter. Without a `base`, it is the one that the adapter names."""
    named = open_named(base, adapter) if base else open_named(adapter, None)
    if named.adapter is None:
        raise BadInput(f"{adapter} has no {hub.ADAPTER_CONFIG}. Name an adapter, such as RUN/adapter.")
    return named


def original_of(quantised: str) -> str:
    """The name of the model that a quantised one was made from, where its own name shows that."""
    original = re.sub(r"(-unsloth)?-bnb-[48]bit$", "", quantised)
    return original if original != quantised else "ORIGINAL"


def refuse_quantised_base(named: Named, command_with: Callable[[str], str]) -> None:
    """An adapter that was trained over a 4-bit base fits the original too. `command_with` words the way to use that."""
    if named.adapter and hub.settings_in(named.folder, "config.json").get("quantization_config"):
        raise BadInput(
            f"the adapter's base, {named.base}, is quantised. Name the model that it was made from: "
            + command_with(original_of(named.base))
        )
