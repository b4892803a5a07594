"""The weights in a Hugging Face folder. We read every way of storing them, and write one model.safetensors."""

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from train_gpt_tools.command import BadInput, gist, pip_install
from train_gpt_tools.models import hub

# In order of preference. Each is one file, or several that are listed in NAME.index.json.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
NAMED_WEIGHTS = "transformers_weights"  # This key of config.json names another file, which transformers then reads.
TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
# train_gpt ignores these parts of a tensor's name, and so do we. The first are what torch.compile, DDP and FSDP put
# there. They may wrap each other, or each block. A model that was saved without its head lacks the second.
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
BODIES = ("transformer", "model")


@dataclass(frozen=True)
class Stored:
    """A tensor that is read only when it is needed, so that a model need not fit in memory."""

    type: str  # As safetensors names it.
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def dtype_of(stored_type: str) -> np.dtype[Any]:
    if stored_type == "BF16":
        import ml_dtypes  # noqa: F401  It teaches NumPy that type. Importing it takes most of a second.
    return np.dtype(TYPES[stored_type])


def _safetensors_in(path: Path) -> dict[str, Stored]:
    def read(name: str) -> NDArray[Any]:
        # Opened anew each time, or the pages of the whole file would stay mapped.
        with safetensors.safe_open(path, "np") as file:
            if (stored_type := file.get_slice(name).get_dtype()) not in TYPES:
                raise BadInput(f"{path} stores {name} as {stored_type}. Only F32, F16 and BF16 can be read.")
            dtype = dtype_of(stored_type)
            return np.asarray(file.get_tensor(name), dtype)

    try:
        with safetensors.safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in list(file.keys())}
            return {name: Stored(p.get_dtype(), tuple(p.get_shape()), partial(read, name)) for name, p in parts.items()}
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is cut short or damaged: {gist(error)}. Fetch it again.") from None


def _pickled_in(path: Path) -> dict[str, Stored]:
    try:
        import torch
    except ModuleNotFoundError:
        raise BadInput(f"{path} is a pickle, which only PyTorch reads. Run: {pip_install('torch')}") from None
    types = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

    def read(name: str) -> NDArray[Any]:
        if state[name].dtype not in types:
            raise BadInput(f"{path} stores {name} as {state[name].dtype}. Only fp32, fp16 and bf16 can be read.")
        return np.asarray(state[name].detach().float().numpy(), dtype_of(types[state[name].dtype]))

    try:
        # weights_only keeps the file from running code. Only the newer, zipped form can be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: Stored(types.get(value.dtype, str(value.dtype)), tuple(value.shape), partial(read, name))
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
        }
    except Exception:  # Damage surfaces as any type, and torch's message advises loading it unsafely.
        if not zipfile.is_zipfile(path):
            raise BadInput(
                f"{path} is damaged, or in the format from before PyTorch 1.6, which newer versions refuse to load. "
                "Fetch it again. Or, if you trust its source, open it with torch.load and write it with torch.save."
            ) from None
        raise BadInput(f"{path} is damaged, or holds more than tensors, and so is not loaded.") from None


def _without(parts: tuple[str, ...], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def bare_name(name: str) -> str:
    return _without(WRAPPERS + BODIES, name)


def fetch_weights(source: str) -> list[Path]:
    """Returns their files. Only those that the index lists are fetched, since some models keep a second copy."""
    named = hub.settings_in(hub.folder_with(source, ["config.json"]), "config.json").get(NAMED_WEIGHTS)
    choices = [str(named).removesuffix(".index.json")] if named else WEIGHT_FILES
    for name in choices:
        index = f"{name}.index.json"
        folder = hub.folder_with(source, [name, index])
        if (folder / name).is_file():
            return [folder / name]
        if (folder / index).is_file():
            places = hub.settings_in(folder, index).get("weight_map")
            if not isinstance(places, dict) or not places:
                raise BadInput(f'{folder / index} has no "weight_map".')
            parts = sorted(set(map(str, places.values())))
            folder = hub.folder_with(source, parts)
            return [folder / part for part in parts]
    raise BadInput(f"{source} has no weights: no {' or '.join(choices)}, whole or in parts.")


def tensors_in(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    tensors = _safetensors_in(path) if path.suffix == ".safetensors" else _pickled_in(path)
    return {_without(WRAPPERS, name): tensor for name, tensor in tensors.items()}


def open_weights(source: str) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in fetch_weights(source):
        tensors |= tensors_in(path)
    return tensors


def write_weights(tensors: dict[str, Stored], config: dict[str, Any], folder: Path) -> None:
    hub.write_settings(folder, "config.json", {key: value for key, value in config.items() if key != NAMED_WEIGHTS})
    write_tensors(tensors, folder / "model.safetensors")


def write_tensors(tensors: dict[str, Stored], path: Path) -> None:
    """The safetensors library writes only from a whole model in memory, so we lay the file out ourselves."""
    # The widest types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda entry: -dtype_of(entry[1].type).itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        begin, end = end, end + dtype_of(tensor.type).itemsize * math.prod(tensor.shape)
        header[name] = {"dtype": tensor.type, "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(tensor.read().tobytes())
