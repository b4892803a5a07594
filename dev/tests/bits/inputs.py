"""The files that the table's runs read. They are made from data/sample.txt and integers, with no library."""

import hashlib
import json
import struct
from itertools import accumulate
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[3] / "data" / "sample.txt"
ROW_LENGTH = 45
COUNTS, BEGINS = 1 << 31, 1 << 30  # docs/data.md describes the files.


def conversations() -> list[list[int]]:
    """Pieces of the sample of 5 to 27 bytes. Only the last two thirds of each count."""
    text, pieces = SAMPLE.read_bytes(), []
    for index in range(120):
        piece = text[30 * index : 30 * index + 5 + 7 * index % 23]
        pieces.append([byte | COUNTS * (at >= len(piece) // 3) for at, byte in enumerate(piece)])
    return pieces


def write_rows(path: Path, version: int, values: list[int], offsets: list[int]) -> None:
    header = [20261226, version, len(values), ROW_LENGTH, 0, 0, max(len(offsets) - 1, 0)]
    words = header + [0] * (256 - len(header)) + values + offsets
    path.write_bytes(struct.pack(f"<{len(words)}I", *words))


def write_padded_rows(path: Path) -> None:
    values = [value for piece in conversations() for value in piece + [0] * (ROW_LENGTH + 1 - len(piece))]
    write_rows(path, 1, values, [])


def write_packed_rows(path: Path) -> None:
    rows: list[list[int]] = [[]]
    for first, *rest in conversations():
        if len(rows[-1]) + len(rest) > ROW_LENGTH:
            rows.append([])
        rows[-1] += [first | BEGINS, *rest]
    write_rows(path, 2, [value for row in rows for value in row], [0, *accumulate(map(len, rows))])


def write_qwen3(folder: Path, first_norm_scale: float = 1) -> None:
    """One block with what the named sizes lack: norms on the heads, biases, and stretched rotary positions."""
    width, mlp, heads, head = 36, 70, 3, 14
    rope = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    config = {
        "model_type": "qwen3",
        "vocab_size": 256,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "head_dim": head,
        "max_position_embeddings": 512,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500_000, **rope},
    }
    block = {"input_layernorm.weight": [width], "post_attention_layernorm.weight": [width]}
    block |= {"self_attn.q_norm.weight": [head], "self_attn.k_norm.weight": [head]}
    block |= {f"mlp.{name}_proj.weight": [mlp, width] for name in ("gate", "up")}
    block["mlp.down_proj.weight"] = [width, mlp]
    attention = {"q": [heads * head, width], "k": [head, width], "v": [head, width], "o": [width, heads * head]}
    for name, shape in attention.items():
        block |= {f"self_attn.{name}_proj.weight": shape, f"self_attn.{name}_proj.bias": shape[:1]}
    shapes = {"model.embed_tokens.weight": [256, width], "model.norm.weight": [width]}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in block.items()}

    entries, data = {}, b""
    for name, shape in shapes.items():
        count = shape[0] * (shape[1] if len(shape) > 1 else 1)
        values = [("norm" in name) + (byte - 128) / 1024 for byte in hashlib.shake_128(name.encode()).digest(count)]
        values = [value * first_norm_scale for value in values] if "input_layernorm" in name else values
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * count]}
        data += struct.pack(f"<{count}f", *values)
    header = json.dumps(entries).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)


def write_all(folder: Path) -> None:
    (folder / "text.txt").write_bytes(SAMPLE.read_bytes())
    write_padded_rows(folder / "rows.bin")
    write_packed_rows(folder / "packed.bin")
    write_qwen3(folder / "qwen3")
    write_qwen3(folder / "faint", 2.0**-56)
