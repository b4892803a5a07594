"""Loads a model, or an adapter over its base, in transformers. This is for the verbs that run a model themselves."""

import logging
import os
import textwrap
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, gist, shell_words

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
import transformers

from train_gpt_tools.models import adapters, hub, plain_adapter, tokenizer_files


def _with_adapter(model: Any, adapter: Path, named: adapters.Named) -> Any:
    """PEFT alone would keep the base's generation settings, and only warn about tensors that it has no place for."""
    # PEFT imports bitsandbytes wherever that is installed, which then complains of a kernel that we never use.
    for noisy in ("bitsandbytes", "kernels"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    import peft

    if (named.folder / tokenizer_files.GENERATION).is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(named.folder)
    # Only the adapter's own tables say how large they are. Rows for its tokenizer's added tokens would be random.
    rows = plain_adapter.table_rows(plain_adapter.open_tensors(adapter))
    if rows not in (None, model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(rows, mean_resizing=False)
    warnings.filterwarnings("ignore", "Unexpected keyword arguments")  # Other trainers add keys of their own.
    try:
        config = peft.PeftConfig.from_peft_type(**hub.settings_in(adapter, hub.ADAPTER_CONFIG))
        adapted = peft.PeftModelForCausalLM(model, config)
        loaded = adapted.load_adapter(adapter, "default", strict_adapter_check="ignore")
    except Exception as error:  # It passes on the errors of the libraries under it.
        reason = textwrap.shorten(str(error), 300).rstrip(".")
        raise BadInput(f"{adapter} is damaged, or is no adapter of {named.base}: {reason}.") from None
    # PEFT saves a resized table that was trained twice, and reads one of the two.
    strays = [name for name in loaded.unexpected_keys if ".modules_to_save." not in name]
    for fault, names in (("has no place for its", strays), ("also needs", loaded.missing_keys)):
        if names:
            raise BadInput(f"{adapter} is no adapter of {named.base}, which {fault} {names[0]}.")
    return adapted.eval()


def require_model(named: adapters.Named) -> None:
    """What can be known before any weights are fetched."""
    name = named.base
    if not (named.folder / "config.json").is_file():
        for config in (Path(name, "model", "config.json"), Path(name, "adapter", hub.ADAPTER_CONFIG)):
            if config.is_file():
                raise BadInput(f"{name} is a run. Name its export: {shell_words(config.parent)}")
        raise BadInput(f"{name} has no config.json. Name a folder that train_gpt's --export wrote, or another model.")
    needed = ("torch", "peft") if named.adapter else ("torch",)
    if missing := [library for library in needed if not find_spec(library)]:
        raise BadInput(f"running a model needs {' and '.join(missing)}. Run: {command.pip_install(*missing)}")


def load_model(named: adapters.Named) -> Any:
    import torch

    logging: Any = transformers.logging
    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "auto" if device == "cuda" else torch.float32  # Most CPUs are slow in 16 bits.
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(named.base, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # It passes on the errors of the libraries under it.
        adapters.refuse_quantised_base(named, lambda base: f"{shell_words(base, '--adapter', named.adapter)} as MODEL")
        raise BadInput(f"{named.base} could not be loaded: {gist(error)}.") from None
    if named.adapter:
        model = _with_adapter(model, named.adapter, named)
    return model.to(device)


def load(named: adapters.Named) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    if (named.folder / "config.json").is_file() and not tokenizer_files.has_tokenizer(named.folder):
        convert = command.spelled("convert")
        raise BadInput(f"{named.base} has no tokenizer. {convert} --tokenizer NAME makes a copy that has one.")
    require_model(named)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(named.folder, trust_remote_code=False)
    except Exception as error:  # It passes on the errors of the libraries under it.
        raise BadInput(f"{named.base} could not be loaded: {gist(error)}.") from None
    return load_model(named), tokenizer
