"""The reference: transformers' GPT2LMHeadModel, behind the same few methods as PlainGPT2."""

from pathlib import Path
from typing import Any

import torch
import transformers
from recipe import Recipe
from torch import nn
from torch.nn import functional


class TransformersGPT2(nn.Module):
    """Tokens and targets to the mean loss."""

    def __init__(self, recipe: Recipe, vocab: int, folder: Path | None) -> None:
        super().__init__()
        library: Any = transformers  # Its annotations are incomplete.
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        if folder:
            self.gpt2 = library.GPT2LMHeadModel.from_pretrained(folder, attn_implementation="sdpa").train()
        else:
            shape = {"n_layer": recipe.layers, "n_head": recipe.heads, "n_embd": recipe.width}
            no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
            config = library.GPT2Config(vocab_size=vocab, n_positions=recipe.context, **shape, **no_dropout)
            self.gpt2 = library.GPT2LMHeadModel(config)

    @property
    def transformer(self) -> Any:
        return self.gpt2.transformer

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # The model's own loss shifts the tokens, and so would leave out each sequence's last target.
        logits = self.gpt2(tokens, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def compile_parts(self) -> None:
        for block in self.transformer.h:
            block.forward = torch.compile(block.forward, dynamic=False)

    @staticmethod
    def swap_layout(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return weights
