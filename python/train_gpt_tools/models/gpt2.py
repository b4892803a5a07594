"""A GPT-2 model in no particular file format: its sizes, and its tensors under Hugging Face's names and shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = NDArray[np.float32]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    width: int
    context: int
    vocab: int

    def tensors(self) -> dict[str, Shape]:
        """In llm.c's order: all the layers of one tensor, then the next tensor. Block matrices are (in, out)."""
        C = self.width
        block: dict[str, Shape] = {
            "ln_1.weight": (C,),
            "ln_1.bias": (C,),
            "attn.c_attn.weight": (C, 3 * C),
            "attn.c_attn.bias": (3 * C,),
            "attn.c_proj.weight": (C, C),
            "attn.c_proj.bias": (C,),
            "ln_2.weight": (C,),
            "ln_2.bias": (C,),
            "mlp.c_fc.weight": (C, 4 * C),
            "mlp.c_fc.bias": (4 * C,),
            "mlp.c_proj.weight": (4 * C, C),
            "mlp.c_proj.bias": (C,),
        }
        return {
            "wte.weight": (self.vocab, C),
            "wpe.weight": (self.context, C),
            **{f"h.{layer}.{name}": shape for name, shape in block.items() for layer in range(self.layers)},
            "ln_f.weight": (C,),
            "ln_f.bias": (C,),
        }

    def __str__(self) -> str:
        return (
            f"{self.layers} layers, {self.heads} heads, width {self.width}, "
            f"context {self.context}, vocabulary {self.vocab}"
        )


@dataclass(frozen=True)
class Model:
    sizes: Sizes
    read: Callable[[str], Tensor]  # One tensor at a time, so that a model need not fit in memory.
    config: dict[str, Any]  # What its config.json held, if it had one.
