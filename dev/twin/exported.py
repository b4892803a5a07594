"""Reads the weights that train_gpt --export wrote, with PyTorch alone: a GPU machine may have nothing else."""

import json
from pathlib import Path

import torch
from failure import Failure
from recipe import Recipe


def require_shape(folder: Path, recipe: Recipe) -> None:
    try:
        config = json.loads((folder / "config.json").read_text())
        found = [config[key] for key in ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size")]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Failure(f"{folder} is not a folder from train_gpt --export ({error}).") from error
    if found != [recipe.layers, recipe.heads, recipe.width, recipe.context, recipe.vocab]:
        raise Failure("{} needs --layers {} --heads {} --width {} --context {} --vocab {}.".format(folder, *found))


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """A safetensors file is the length of a JSON header, that header, and the tensors, which here are all fp32."""
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    weights = {}
    try:
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                flat = torch.frombuffer(data, dtype=torch.float32, offset=start + begin, count=(end - begin) // 4)
                weights[name] = flat.view(entry["shape"])
    except (ValueError, RuntimeError) as error:
        raise Failure(f"{path} is damaged, or is not from train_gpt --export.") from error
    return weights
