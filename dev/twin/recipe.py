"""What to train: the flags that train_gpt and the twin share, and the learning rate that follows from them."""

import argparse
import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from failure import Failure

SCHEDULES = ("cosine", "linear", "constant", "wsd")

# The key in config.json of each size.
GPT2_KEYS = {"layers": "n_layer", "heads": "n_head", "width": "n_embd", "context": "n_positions", "vocab": "vocab_size"}
LLAMA_KEYS = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "vocab": "vocab_size",
}

# What each --model changes in Recipe's defaults. train_gpt is given every size too, so it takes only the rest from
# the name: the family, the rotary positions, and whether the head is tied.
MODELS: dict[str, dict[str, Any]] = {
    "tiny": {},
    "llama:tiny": dict(kv_heads=2, mlp_width=384),
    "llama:135m": dict(layers=30, heads=9, kv_heads=3, width=576, mlp_width=1536, context=2048, vocab=49152),
    "llama:1b": dict(layers=16, heads=32, kv_heads=8, width=2048, mlp_width=8192, context=2048, vocab=128256),
}


@dataclass(frozen=True)
class Recipe:
    """By default, 20 steps of `tiny` on the built-in text."""

    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 128
    vocab: int = 256
    train_data: str = ""
    seq_len: int = 128
    micro_batch: int = 4
    batch_tokens: int = 4096
    steps: int = 20
    lr: float = 1e-3
    warmup: int = 2
    schedule: str = "cosine"
    final_lr_fraction: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip: float = 1.0
    model: str = "tiny"
    kv_heads: int = 0  # This and the next are 0 for GPT-2, which has no choice in them.
    mlp_width: int = 0

    def __post_init__(self) -> None:
        may_be_zero = ("steps", "warmup", "final_lr_fraction", "weight_decay", "beta1", "beta2", "clip")
        for name, value in self.given().items():
            if not isinstance(value, str) and not (0 < value < math.inf or (value == 0 and name in may_be_zero)):
                raise Failure(f"{flag_of(name)} cannot be {value}.")
        if max(self.beta1, self.beta2) >= 1:
            raise Failure("--beta1 and --beta2 must be below 1.")
        if self.schedule not in SCHEDULES:
            raise Failure(f"--schedule {self.schedule} is not one of {', '.join(SCHEDULES)}.")
        if self.width % self.heads:
            raise Failure(f"--width {self.width} is not a multiple of --heads {self.heads}.")
        if not self.is_llama and (self.kv_heads or self.mlp_width):
            raise Failure("--kv-heads and --mlp-width are for the Llama family. Add --model llama:tiny.")
        if self.is_llama and self.heads % self.kv_heads:
            raise Failure(f"--heads {self.heads} is not a multiple of --kv-heads {self.kv_heads}.")
        if self.is_llama and self.width // self.heads % 2:
            raise Failure("rotary positions turn pairs of values, so --width over --heads must be even.")
        if self.seq_len > self.context:
            raise Failure(f"--seq-len {self.seq_len} is longer than --context {self.context}.")
        if self.batch_tokens % (self.micro_batch * self.seq_len):
            raise Failure(f"--batch-tokens {self.batch_tokens} is not a multiple of --micro-batch x --seq-len.")

    @property
    def is_llama(self) -> bool:
        return self.model.startswith("llama:")

    @property
    def kv_width(self) -> int:
        """Of a Llama's keys, and of its values."""
        return self.kv_heads * (self.width // self.heads)

    @property
    def micro_batches(self) -> int:
        """In a step, over all ranks."""
        return self.batch_tokens // (self.micro_batch * self.seq_len)

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // 128) * 128

    @property
    def flops_per_token(self) -> float:
        """llm.c's formula, which counts padding and half of the usual attention term."""
        if self.is_llama:
            block = self.width * (2 * self.width + 2 * self.kv_width + 3 * self.mlp_width + 2)
            parameters = self.layers * block + (self.padded_vocab + 1) * self.width
        else:
            block = 12 * self.width**2 + 13 * self.width
            parameters = self.layers * block + (self.padded_vocab + self.context + 2) * self.width
        return 6.0 * parameters + 6.0 * self.layers * self.width * self.seq_len

    def learning_rate(self, step: int) -> float:
        """llm.c's schedules. Steps count from 0."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "wsd":
            decay_start = self.steps * 4 // 5
            left = 1 - math.sqrt(max(0, step - decay_start) / (self.steps - decay_start))
        else:
            done = (step - self.warmup) / (self.steps - self.warmup)
            left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        lowest = self.lr * self.final_lr_fraction
        return lowest + (self.lr - lowest) * left

    def config(self) -> dict[str, int]:
        """The sizes, as transformers names them."""
        return {key: getattr(self, name) for name, key in (LLAMA_KEYS if self.is_llama else GPT2_KEYS).items()}

    def given(self) -> dict[str, Any]:
        """The fields that apply to this family."""
        unused = () if self.is_llama else ("model", "kv_heads", "mlp_width")
        return {name: value for name, value in asdict(self).items() if name not in unused and value != ""}

    def flags(self) -> list[str]:
        """For either program. Nothing is left to a default, so the two cannot differ in one."""
        return [word for name, value in self.given().items() for word in (flag_of(name), str(value))]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def named_recipe(model: str, **changes: Any) -> Recipe:
    if model not in MODELS:
        raise Failure(
            f"--model {model} is not one of {', '.join(MODELS)}. Give other sizes with --layers and the like."
        )
    return Recipe(model=model, **MODELS[model] | changes)


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in train_gpt, with these defaults for tiny")
    notes = {"train_data": "(the built-in text)", "model": f"{', '.join(MODELS)} (tiny)"}
    notes |= dict.fromkeys(("kv_heads", "mlp_width"), "for the Llama family")
    for name, default in asdict(Recipe()).items():
        group.add_argument(flag_of(name), type=type(default), metavar="X", help=notes.get(name, f"({default})"))


def recipe_from(arguments: argparse.Namespace) -> Recipe:
    given = {field.name: value for field in fields(Recipe) if (value := getattr(arguments, field.name)) is not None}
    if given.get("schedule") == "constant":
        given.setdefault("warmup", 0)
    return named_recipe(given.pop("model", "tiny"), **given)
