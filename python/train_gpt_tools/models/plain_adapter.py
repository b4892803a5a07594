"""Other trainers' adapters as they come, and the one form in which train_gpt reads them.

That form is a folder with a config of only the keys that matter, an A and a B for each adapted matrix in a safetensors
file, and a whole tokenizer. Nothing here needs PEFT.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from train_gpt_tools.command import BadInput, say, shell_words, spelled
from train_gpt_tools.models import adapters, hub, weight_files
from train_gpt_tools.models.weight_files import Stored

# Every key of PEFT's LoraConfig is in one of these three. A test holds them to that class.
PASSED_ON = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
)
# These say how the adapter was started or run. Whether the start changed the base is told by "init_lora_weights".
HARMLESS = (
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
)
# These change the arithmetic unless they are empty, or have one of the values in PLAIN.
VARIANTS = (
    *("bias", "init_lora_weights", "use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices", "target_parameters", "layer_replication"),
    *("alora_invocation_tokens", "megatron_config", "velora_config", "monteclora_config"),
    *("arrow_config", "kasa_config"),
)
PLAIN = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
TABLE = re.compile(r"\.(embed_tokens|wte|lm_head)\.")  # The two tensors that have a row for each token.


def open_tensors(adapter: Path) -> dict[str, Stored]:
    path = next(adapter / name for name in adapters.WEIGHT_FILES if (adapter / name).is_file())
    tensors = weight_files.tensors_in(path)
    if not tensors or any(math.prod(tensor.shape) == 0 for tensor in tensors.values()):
        raise BadInput(
            f"{path} has {'tensors of size 0' if tensors else 'no tensors'}. A trainer with ZeRO-3 or FSDP saves that "
            "if it has not gathered the weights. Save the adapter again from that run's checkpoint."
        )
    return tensors


def table_rows(tensors: dict[str, Stored]) -> int | None:
    """The size of the vocabulary that the adapter was trained with, if it holds a token table or a head."""
    names = (name for name in tensors if TABLE.search(name) and name.endswith(".weight") and ".lora_A." not in name)
    return next((tensors[name].shape[0] for name in names), None)


def _not_plain(named: adapters.Named, fault: str) -> BadInput:
    merge = f"{spelled('merge')} {shell_words(named.adapter, 'FOLDER', '--model', named.base)} --with-peft"
    return BadInput(
        f"{fault}, and train_gpt computes only plain LoRA on the blocks. To make a model of it, run: {merge}"
    )


def _plain_config(named: adapters.Named, adapter: Path) -> dict[str, Any]:
    config, path = hub.settings_in(adapter, hub.ADAPTER_CONFIG), adapter / hub.ADAPTER_CONFIG
    if "peft_type" not in config:
        raise BadInput(f'{path} has no "peft_type", so PEFT did not write it.')
    if "num_virtual_tokens" in config:
        kind = json.dumps(config["peft_type"])
        raise BadInput(f'{path} has "peft_type": {kind}. A learned prompt is no LoRA, and cannot be merged.')
    for key in (*PLAIN, *VARIANTS):
        if config.get(key) and config[key] not in PLAIN.get(key, ()):
            raise _not_plain(named, f'{path} has "{key}": {json.dumps(config[key])[:80]}')
    if unknown := [key for key, value in config.items() if value and key not in (*PASSED_ON, *HARMLESS, *VARIANTS)]:
        say(f"{path} has keys that are no part of LoRA as we know it. They are ignored: {', '.join(unknown)}.")
    return {key: config[key] for key in PASSED_ON if key in config}


def _is_copy(tensor: Stored, original: Stored) -> bool:
    """It may be rounded, and lack the spare rows at the table's end."""
    if len(tensor.shape) != 2 or tensor.shape[1:] != original.shape[1:]:
        return False
    values, base = tensor.read(), original.read()
    bands = [slice(row, min(row + 4096, len(values))) for row in range(0, len(values), 4096)]

    def is_rounded_to(kind: str) -> bool:
        rounded = (base[band].astype(np.float32).astype(weight_files.dtype_of(kind)) for band in bands)
        pairs = zip(bands, rounded, strict=True)
        return all(np.array_equal(values[band].astype(np.float32), rows.astype(np.float32)) for band, rows in pairs)

    return any(map(is_rounded_to, weight_files.TYPES))


def _require_copies(named: adapters.Named, tables: dict[str, Stored]) -> None:
    """PEFT saves the token table and the head whenever the vocabulary's size differs, even if they were frozen."""
    base = {
        found[1]: one
        for name, one in weight_files.open_weights(named.base).items()
        if (found := TABLE.search(f".{name}"))
    }
    if not base:
        raise BadInput(f"{named.base} has no token table, so it is no model that train_gpt reads.")
    for name, tensor in tables.items():
        # A tied model stores only one of the two.
        original = base.get(name.split(".")[-2]) or next(iter(base.values()))
        if tensor.shape[:1] > original.shape[:1]:
            rows = f"{tensor.shape[0]:,} rows, where {named.base} has {original.shape[0]:,}"
            raise _not_plain(named, f"{named.adapter} has its own {name}, with {rows}")
        if not _is_copy(tensor, original):
            raise _not_plain(named, f"{named.adapter} has its own {name}, which differs from that of {named.base}")


def write_lora(named: adapters.Named, folder: Path, checks_tables: bool) -> None:
    """The config and the tensors. Checking a copy of the base's tables needs the base's weights."""
    assert named.adapter
    config, tensors = _plain_config(named, named.adapter), open_tensors(named.adapter)
    lora = {
        name: one
        for name, one in tensors.items()
        if re.search(r"\.lora_[AB]\.weight$", name) and not TABLE.search(name)
    }
    tables = {name: one for name, one in tensors.items() if re.search(TABLE.pattern + "weight$", name)}
    if others := [name for name in tensors if name not in lora and name not in tables]:
        first = min(others, key=lambda name: ".lora_" not in name)
        raise _not_plain(named, f"{named.adapter} has the tensor {first}")
    if tables and checks_tables:
        _require_copies(named, tables)
    for name, tensor in lora.items():
        if tensor.type not in weight_files.TYPES:
            raise BadInput(f"{named.adapter} stores {name} as {tensor.type}. Only F32, F16 and BF16 can be read.")
    hub.write_settings(folder, hub.ADAPTER_CONFIG, config)
    hub.copy_files(named.adapter, folder, [adapters.OUR_RECORD])  # Whether its run finished, and over which base.
    weight_files.write_tensors(lora, folder / adapters.WEIGHT_FILES[0])
