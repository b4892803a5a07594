"""llm.c's model files: 256 int32 words, then every tensor in one type.

Block matrices are stored as (out, in), and the token embedding has zero rows up to a multiple of 128.
"""

import math
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np

from train_gpt_tools.command import BadInput
from train_gpt_tools.models.gpt2 import Model, Shape, Sizes, Tensor

MAGIC = 20240326
HEADER_BYTES = 1024
VERSIONS = {"fp32": 3, "bf16": 5}
TYPES = {3: np.dtype("<f4"), 5: np.dtype(ml_dtypes.bfloat16)}
OTHER_FILES = {
    20240520: "token file, not a model. Give it to train_gpt as --train-data",
    20240801: "file of Llama-3 tokens, not a model",
    20240803: "Llama-3 model, and only GPT-2 can be converted",
    20240327: "debug state, not a model",
    20240328: "tokenizer, not a model",
    20240527: "optimizer state. Name the model_*.bin beside it",
}


def _stored_shapes(sizes: Sizes, padded_vocab: int) -> dict[str, Shape]:
    shapes = {name: shape[::-1] if name.startswith("h.") else shape for name, shape in sizes.tensors().items()}
    return shapes | {"wte.weight": (padded_vocab, sizes.width)}


def _read_header(path: Path) -> list[int]:
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    magic = int.from_bytes(start[:4], "little")
    if magic in OTHER_FILES:
        raise BadInput(f"{path} is an llm.c {OTHER_FILES[magic]}.")
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if magic != MAGIC:
        raise BadInput(f"{path} is not an llm.c model file. For a Hugging Face model, name its folder.")
    if len(start) < HEADER_BYTES:
        raise BadInput(f"{path} is cut short, inside its header. Fetch it again.")
    return [int(word) for word in np.frombuffer(start, "<i4")]


def open_model(path: Path) -> Model:
    _, version, context, vocab, layers, heads, width, padded_vocab, *_ = _read_header(path)
    if version not in TYPES:
        raise BadInput(f"{path} is an llm.c model of version {version}. Only 3 (fp32) and 5 (bf16) can be read.")
    sizes = Sizes(layers, heads, width, context, vocab)
    if min(layers, heads, width, context, vocab) < 1 or width % heads or padded_vocab < vocab:
        raise BadInput(f"{path} has a damaged header: {sizes}, padded to {padded_vocab}.")

    stored_type = TYPES[version]
    parameters = (padded_vocab + context + 2) * width + layers * (12 * width + 13) * width
    expected, actual = HEADER_BYTES + parameters * stored_type.itemsize, path.stat().st_size
    if actual != expected:
        fault = "cut short" if actual < expected else "too long"
        raise BadInput(f"{path} is {fault}: its header implies {expected} bytes, and it has {actual}. Fetch it again.")

    shapes = _stored_shapes(sizes, padded_vocab)
    lengths = (math.prod(shape) * stored_type.itemsize for shape in shapes.values())
    offsets = dict(zip(shapes, accumulate(lengths, initial=HEADER_BYTES), strict=False))

    def read(name: str) -> Tensor:
        stored = np.fromfile(path, stored_type, math.prod(shapes[name]), offset=offsets[name])
        tensor: Tensor = stored.reshape(shapes[name]).astype(np.float32, copy=False)
        if name == "wte.weight":
            tensor = tensor[:vocab]
        return tensor.T if name.startswith("h.") else tensor

    return Model(sizes, read, {})


def write_model(model: Model, path: Path, precision: str) -> None:
    sizes, version = model.sizes, VERSIONS[precision]
    padded_vocab = -(-sizes.vocab // 128) * 128
    words = [MAGIC, version, sizes.context, sizes.vocab, sizes.layers, sizes.heads, sizes.width, padded_vocab]
    with path.open("wb") as file:
        file.write(np.array(words, "<i4").tobytes().ljust(HEADER_BYTES, b"\0"))
        for name in sizes.tensors():
            tensor = model.read(name)
            if name == "wte.weight":
                tensor = np.pad(tensor, ((0, padded_vocab - sizes.vocab), (0, 0)))
            file.write((tensor.T if name.startswith("h.") else tensor).astype(TYPES[version], copy=False).tobytes())
