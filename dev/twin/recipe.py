"""What to train: the flags that train_gpt and the twin share, and the learning rate that follows from them."""

import argparse
import math
from dataclasses import asdict, dataclass, fields

from failure import Failure

SCHEDULES = ("cosine", "linear", "constant", "wsd")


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

    def __post_init__(self) -> None:
        may_be_zero = ("steps", "warmup", "final_lr_fraction", "weight_decay", "beta1", "beta2", "clip")
        for name, value in asdict(self).items():
            if not isinstance(value, str) and not (0 < value < math.inf or (value == 0 and name in may_be_zero)):
                raise Failure(f"{flag_of(name)} cannot be {value}.")
        if max(self.beta1, self.beta2) >= 1:
            raise Failure("--beta1 and --beta2 must be below 1.")
        if self.schedule not in SCHEDULES:
            raise Failure(f"--schedule {self.schedule} is not one of {', '.join(SCHEDULES)}.")
        if self.width % self.heads:
            raise Failure(f"--width {self.width} is not a multiple of --heads {self.heads}.")
        if self.seq_len > self.context:
            raise Failure(f"--seq-len {self.seq_len} is longer than --context {self.context}.")
        if self.batch_tokens % (self.micro_batch * self.seq_len):
            raise Failure(f"--batch-tokens {self.batch_tokens} is not a multiple of --micro-batch x --seq-len.")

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
        block = 12 * self.width**2 + 13 * self.width
        parameters = self.layers * block + (self.padded_vocab + self.context + 2) * self.width
        return 6.0 * parameters + 6.0 * self.layers * self.width * self.seq_len

    def learning_rate(self, step: int) -> float:
        """llm.c's schedules. Steps count from 0."""
        if self.schedule == "constant":
            return self.lr
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        if self.schedule == "wsd":
            decay_start = self.steps * 4 // 5
            left = 1 - math.sqrt(max(0, step - decay_start) / (self.steps - decay_start))
        else:
            done = (step - self.warmup) / (self.steps - self.warmup)
            left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        lowest = self.lr * self.final_lr_fraction
        return lowest + (self.lr - lowest) * left

    def flags(self) -> list[str]:
        """For either program. Nothing is left to a default, so the two cannot differ in one."""
        return [word for name, value in asdict(self).items() if value != "" for word in (flag_of(name), str(value))]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in train_gpt, with these defaults")
    for name, default in asdict(Recipe()).items():
        shown = "the built-in text" if name == "train_data" else default
        group.add_argument(flag_of(name), type=type(default), default=default, metavar="X", help=f"({shown})")


def recipe_from(arguments: argparse.Namespace) -> Recipe:
    return Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
