"""The files of a tokenizer: its vocabulary, its chat templates and the model's generation settings.

They always travel together, from one folder. What we write is flat, and has the same templates wherever it stores any.
"""

import json
from pathlib import Path
from typing import Any, TypeAlias

from train_gpt_tools.command import BadInput
from train_gpt_tools.models import hub

CONFIG, TEMPLATE, GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
VOCABULARIES = ("vocab.json", "tokenizer.json", "tokenizer.model")
NAMES = (*VOCABULARIES, "merges.txt", CONFIG, "special_tokens_map.json", "added_tokens.json", TEMPLATE, GENERATION)
FURTHER_TEMPLATES = "additional_chat_templates"
PATTERNS = (*NAMES, f"{FURTHER_TEMPLATES}/*.jinja")  # What to fetch from the hub.

Templates: TypeAlias = dict[str, str]  # By name. The usual one is "default", and that for tools "tool_use".


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def by_name(stored: Any) -> Templates:
    """From any of the forms that transformers has: nothing, one text, a list of named ones, or a dict."""
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if stored and isinstance(stored, str) else dict(stored or {})


def _templates_inside(folder: Path) -> Templates:
    try:
        return by_name(hub.settings_in(folder, CONFIG).get("chat_template"))
    except (TypeError, KeyError, ValueError):
        raise BadInput(f'{folder / CONFIG} has a "chat_template" that is neither a text nor a list of them.') from None


def templates_in(folder: Path) -> Templates:
    """As in transformers, those in files of their own hide all that are inside the config."""
    paths = {path.stem: path for path in sorted(folder.glob(f"{FURTHER_TEMPLATES}/*.jinja"))}
    if (folder / TEMPLATE).is_file():
        paths = {"default": folder / TEMPLATE} | paths
    try:
        return {name: path.read_text("utf-8") for name, path in paths.items()} or _templates_inside(folder)
    except UnicodeError:
        raise BadInput(f"{folder} has a chat template that is not UTF-8 text. Save it as UTF-8.") from None


def write_templates(folder: Path, templates: Templates) -> None:
    """Some programs read only the file, and others only the config, so the two must agree. Several templates go into
    the config alone, as a list, which all of them read."""
    inside, is_single = _templates_inside(folder), templates.keys() == {"default"}
    if templates_in(folder) == templates and inside in ({}, templates):
        return
    (folder / TEMPLATE).unlink(missing_ok=True)
    if is_single:
        (folder / TEMPLATE).write_text(templates["default"], "utf-8")
    if inside or not is_single:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        stored = templates["default"] if is_single else listed or None
        hub.write_settings(folder, CONFIG, hub.settings_in(folder, CONFIG) | {"chat_template": stored})


def write_added_tokens(folder: Path, added: list[dict[str, Any]]) -> None:
    """transformers also takes added tokens from the config. Other programs read only tokenizer.json."""
    rules = hub.settings_in(folder, "tokenizer.json")
    known = {token["id"] for token in rules.get("added_tokens", [])} | set(vocabulary_in(folder).values())
    if rules and (missing := [token for token in added if token["id"] not in known]):
        rules["added_tokens"] = sorted(rules.get("added_tokens", []) + missing, key=lambda token: token["id"])
        (folder / "tokenizer.json").write_text(json.dumps(rules, ensure_ascii=False), "utf-8")


def vocabulary_in(folder: Path) -> dict[str, int]:
    """Without the added tokens. It is empty if only SentencePiece's file has it."""
    vocab = hub.settings_in(folder, "tokenizer.json").get("model", {}).get("vocab")
    return vocab if isinstance(vocab, dict) else hub.settings_in(folder, "vocab.json")


def copy_tokenizer(source: Path, target: Path) -> None:
    hub.copy_files(source, target, NAMES)
    write_templates(target, templates_in(source))


def stops_in(folder: Path) -> list[int]:
    """The tokens that the model stops on. As in transformers, its generation settings win over its config."""
    in_settings, in_config = (hub.settings_in(folder, name).get("eos_token_id") for name in (GENERATION, "config.json"))
    return hub.token_ids(in_settings) or hub.token_ids(in_config)


def write_stops(folder: Path, stops: list[int], model_config: dict[str, Any]) -> None:
    """An export's config.json takes the first of them."""
    keys = ("bos_token_id", "pad_token_id")
    settings = hub.settings_in(folder, GENERATION)
    settings = settings or {key: model_config[key] for key in keys if model_config.get(key) is not None}
    settings.pop("_from_model_config", None)  # It would let config.json's token win again.
    hub.write_settings(folder, GENERATION, settings | {"eos_token_id": stops})
