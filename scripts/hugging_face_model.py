"""Hugging Face GPT-2 folders. We read every way of storing the weights, and write the one that train_gpt reads."""

import json
import math
import shlex
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hub
import ml_dtypes  # noqa: F401  It teaches numpy bfloat16, and so safetensors too.
import numpy as np
import safetensors
from command import BadInput, gist, pip_install
from gpt2 import Model, Sizes, Tensor

# In order of preference. Each is one file, or several that are listed in NAME.index.json.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The key in config.json, and what transformers assumes without it.
SIZE_KEYS = {
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "context": ("n_positions", 1024),
    "vocab": ("vocab_size", 50257),
}

Readers = dict[str, Callable[[], Tensor]]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {gist(error)}.") from None
    if not isinstance(value, dict):
        raise BadInput(f"{path} does not hold a JSON object.")
    return value


def _sizes_of(config: dict[str, Any], where: str) -> Sizes:
    """Refuses what src/store/hugging_face_import.cpp refuses: llm.c would not notice."""

    def require(key: str, *accepted: object) -> None:
        if config.get(key, accepted[0]) not in accepted:
            raise BadInput(
                f'{where} has "{key}": {json.dumps(config[key])}, '
                f"but train_gpt and llm.c compute only GPT-2, where that is {json.dumps(accepted[0])}."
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
    return sizes


def _safetensors_readers(path: Path) -> Readers:
    def read(name: str) -> Tensor:
        # Opened anew each time, or the pages of the whole file would stay mapped.
        with safetensors.safe_open(path, "np") as file:
            stored_type = file.get_slice(name).get_dtype()
            if stored_type not in ("F32", "F16", "BF16"):
                raise BadInput(f"{path} stores {name} as {stored_type}. Only F32, F16 and BF16 can be read.")
            return np.asarray(file.get_tensor(name), np.float32)

    try:
        with safetensors.safe_open(path, "np") as file:
            return {name: partial(read, name) for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is cut short or damaged: {gist(error)}. Fetch it again.") from None


def _pickle_readers(path: Path) -> Readers:
    try:
        import torch
    except ModuleNotFoundError:
        raise BadInput(f"{path} is a pickle, which only PyTorch reads. Run: {pip_install('torch')}") from None

    def read(name: str) -> Tensor:
        if state[name].dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadInput(f"{path} stores {name} as {state[name].dtype}. Only fp32, fp16 and bf16 can be read.")
        return np.asarray(state[name].detach().float().numpy(), np.float32)

    try:
        # weights_only keeps the file from running code. Only the newer, zipped form can be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: partial(read, name) for name, value in state.items() if isinstance(value, torch.Tensor)}
    except Exception:  # Damage surfaces as any type, and torch's message advises loading it unsafely.
        raise BadInput(f"{path} is damaged, or holds more than tensors, and so is not loaded.") from None


def _weight_files(source: str) -> list[Path]:
    for name in WEIGHT_FILES:
        index = f"{name}.index.json"
        folder = hub.folder_with(source, [name, index])
        if (folder / name).is_file():
            return [folder / name]
        if (folder / index).is_file():
            places = _read_json(folder / index).get("weight_map")
            if not isinstance(places, dict) or not places:
                raise BadInput(f'{folder / index} has no "weight_map".')
            parts = sorted(set(map(str, places.values())))
            folder = hub.folder_with(source, parts)
            return [folder / part for part in parts]
    raise BadInput(f"{source} has no weights: no {' or '.join(WEIGHT_FILES)}, whole or in parts.")


def _readers_of(source: str) -> Readers:
    readers: Readers = {}
    for path in _weight_files(source):
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise BadInput(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        readers |= _safetensors_readers(path) if path.suffix == ".safetensors" else _pickle_readers(path)
    return {name.removeprefix("transformer."): reader for name, reader in readers.items()}


def open_model(source: str) -> Model:
    folder = hub.folder_with(source, ["config.json"])
    if not (folder / "config.json").is_file():
        if (folder / "manifest.json").exists() or (folder / "checkpoints").exists():
            raise BadInput(
                f"{source} holds a train_gpt checkpoint. Export it first: "
                f"train_gpt --model {shlex.quote(source)} --steps 0 --export FOLDER"
            )
        raise BadInput(f"{source} has no config.json. Name a Hugging Face model, or an llm.c model file.")
    config = _read_json(folder / "config.json")
    sizes = _sizes_of(config, f"{source}: config.json")  # Before any weights are fetched.

    readers = _readers_of(source)
    if "lm_head.weight" in readers:
        head = readers["lm_head.weight"]
        if not np.array_equal(head(), readers.setdefault("wte.weight", head)(), equal_nan=True):
            raise BadInput(f"{source} has an untied head: lm_head.weight differs from wte.weight.")
    if f"h.{sizes.layers}.ln_1.weight" in readers:
        raise BadInput(f"{source} has more layers than the {sizes.layers} in config.json.")
    if f"h.{sizes.layers - 1}.ln_1.weight" not in readers:
        raise BadInput(f"{source} has no tensor named h.{sizes.layers - 1}.ln_1.weight, which config.json implies.")
    shapes = sizes.tensors()

    def read(name: str) -> Tensor:
        if name not in readers:
            raise BadInput(f"{source} has no tensor named {name}.")
        tensor = readers[name]()
        if tensor.shape != shapes[name]:
            raise BadInput(f"{source} has {name} of shape {tensor.shape}, but config.json implies {shapes[name]}.")
        return tensor

    return Model(sizes, read, config)


def _new_config(sizes: Sizes) -> dict[str, Any]:
    end_of_text = 50256 if sizes.vocab > 50256 else None
    return {
        "model_type": "gpt2",
        **{key: getattr(sizes, field) for field, (key, _) in SIZE_KEYS.items()},
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end_of_text),
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),  # llm.c trains without dropout.
    }


def write_model(model: Model, folder: Path) -> None:
    config = (model.config or _new_config(model.sizes)) | {"architectures": ["GPT2LMHeadModel"]}
    config |= dict.fromkeys(("dtype", "torch_dtype"), "float32")  # The key of transformers 5, and that of 4.
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    # The safetensors library writes only from a whole model in memory.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in model.sizes.tensors().items():
        begin, end = end, end + 4 * math.prod(shape)
        header[f"transformer.{name}"] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # So that the tensors are aligned.
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in model.sizes.tensors():
            file.write(model.read(name).tobytes())
