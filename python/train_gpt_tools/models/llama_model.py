"""Hugging Face folders of the Llama family. Their config and the types of their weights are kept as they are."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.models.weight_files import TYPES, Stored, bare_name, open_weights, write_weights

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3")


@dataclass(frozen=True)
class LlamaModel:
    config: dict[str, Any]
    tensors: dict[str, Stored]

    def __str__(self) -> str:
        return f"{self.config['model_type']}, {sum(prod(t.shape) for t in self.tensors.values()):,} stored parameters"


def open_model(source: str, config: dict[str, Any]) -> LlamaModel:
    """train_gpt checks the rest of the config, and the tensors' names and shapes."""
    if config.get("quantization_config"):  # Before any weights are fetched.
        raise BadInput(f'{source}: config.json has a "quantization_config". Name the model that it was made from.')
    # Old files hold the rotary frequencies, which follow from the config.
    tensors = {name: tensor for name, tensor in open_weights(source).items() if not name.endswith(".inv_freq")}
    if "layers.0.input_layernorm.weight" not in map(bare_name, tensors):
        raise BadInput(f"{source} has no tensor named model.layers.0.input_layernorm.weight, as its type implies.")
    for name, tensor in tensors.items():
        if tensor.type not in TYPES:
            raise BadInput(f"{source} stores {name} as {tensor.type}. Only F32, F16 and BF16 can be read.")
    return LlamaModel(config, tensors)


def write_model(model: LlamaModel, folder: Path) -> None:
    write_weights(model.tensors, model.config, folder)
