"""Hugging Face GPT-2 folders. They are checked as they are read, and written in fp32."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.models import hub
from train_gpt_tools.models.gpt2 import Model, Sizes, Tensor
from train_gpt_tools.models.weight_files import Stored, bare_name, open_weights, write_weights

# The key in config.json, and what transformers assumes without it.
SIZE_KEYS = {
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "context": ("n_positions", 1024),
    "vocab": ("vocab_size", 50257),
}
# Other names for those keys. As in transformers, the other name wins if a config has both.
ALIASES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}


def _without_aliases(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in ALIASES}
    return plain | {key: config[alias] for alias, key in ALIASES.items() if alias in config}


def _sizes_of(config: dict[str, Any], where: str) -> Sizes:
    """Refuses what train_gpt refuses, without needing it: llm.c would not notice. A test holds the two together."""

    def require(key: str, *accepted: object) -> None:
        if config.get(key, accepted[0]) not in accepted:
            raise BadInput(
                f'{where} has "{key}": {json.dumps(config[key])}, '
                f"but train_gpt and llm.c compute only the GPT-2 where that is {json.dumps(accepted[0])}."
            )

    def size(key: str, usual: int) -> int:
        value = config.get(key, usual)
        if type(value) is not int or not 0 < value < 2**31:
            raise BadInput(f'{where} has "{key}": {json.dumps(value)}, which is not a size.')
        return value

    require("model_type", "gpt2")
    sizes = Sizes(**{field: size(key, usual) for field, (key, usual) in SIZE_KEYS.items()})
    if sizes.width % sizes.heads:
        raise BadInput(f"{where} has an n_embd of {sizes.width}, which its {sizes.heads} heads do not divide.")
    require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    require("n_inner", 4 * sizes.width, None)
    require("layer_norm_epsilon", 1e-5)
    require("tie_word_embeddings", True)
    require("scale_attn_weights", True)
    require("scale_attn_by_inverse_layer_idx", False)
    require("add_cross_attention", False)
    require("pruned_heads", {})
    require("is_causal", True)
    return sizes


def read_config(source: str) -> dict[str, Any]:
    folder = hub.folder_with(source, ["config.json", hub.ADAPTER_CONFIG])
    hub.refuse_adapter(source, folder)
    if not (folder / "config.json").is_file():
        if (folder / "manifest.json").exists() or (folder / "checkpoints").exists():
            raise BadInput(
                f"{source} holds a train_gpt checkpoint. Export it first: "
                f"train_gpt --model {shell_words(source)} --steps 0 --export FOLDER"
            )
        raise BadInput(f"{source} has no config.json. Name a Hugging Face model, or an llm.c model file.")
    return hub.settings_in(folder, "config.json")


def open_model(source: str) -> Model:
    config = _without_aliases(read_config(source))
    sizes = _sizes_of(config, f"{source}: config.json")  # Before any weights are fetched.

    readers = {bare_name(name): tensor.read for name, tensor in open_weights(source).items()}
    if "lm_head.weight" in readers:
        head, table = readers["lm_head.weight"], readers.setdefault("wte.weight", readers["lm_head.weight"])
        if not np.array_equal(np.asarray(head(), np.float32), np.asarray(table(), np.float32), equal_nan=True):
            raise BadInput(f"{source} has an untied head: lm_head.weight differs from wte.weight.")
    if f"h.{sizes.layers}.ln_1.weight" in readers:
        raise BadInput(f"{source} has more layers than the {sizes.layers} in config.json.")
    if f"h.{sizes.layers - 1}.ln_1.weight" not in readers:
        raise BadInput(f"{source} has no tensor named h.{sizes.layers - 1}.ln_1.weight, which config.json implies.")
    shapes = sizes.tensors()

    def read(name: str) -> Tensor:
        if name not in readers:
            raise BadInput(f"{source} has no tensor named {name}.")
        tensor = np.asarray(readers[name](), np.float32)
        if tensor.shape != shapes[name]:
            raise BadInput(f"{source} has {name} of shape {tensor.shape}, but config.json implies {shapes[name]}.")
        return tensor

    return Model(sizes, read, config)


def _new_config(sizes: Sizes) -> dict[str, Any]:
    end_of_text = 50256 if sizes.vocab > 50256 else None
    return {
        "model_type": "gpt2",
        **{key: getattr(sizes, field) for field, (key, _) in SIZE_KEYS.items()},
        "n_ctx": sizes.context,  # Older tools read the context from this key.
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end_of_text),
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),  # llm.c trains without dropout.
    }


def write_model(model: Model, folder: Path) -> None:
    config = (model.config or _new_config(model.sizes)) | {"architectures": ["GPT2LMHeadModel"]}
    config |= dict.fromkeys(("dtype", "torch_dtype"), "float32")  # The key of transformers 5, and that of 4.
    tensors = {
        f"transformer.{name}": Stored("F32", shape, partial(model.read, name))
        for name, shape in model.sizes.tensors().items()
    }
    write_weights(tensors, config, folder)
