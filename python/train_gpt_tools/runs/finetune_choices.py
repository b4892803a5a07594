"""The rate that finetune chooses, its batch on text, and its layout. data/batches.py has the batch on conversations.

The rate and the batch follow from the data, the model and the kind of device. They never depend on the number of
ranks, so neither do the bits of the result. The layout does, and changes no bit.
"""

from collections.abc import Sequence
from itertools import product

from train_gpt_tools.data.batches import MICRO_BATCHES, Batch
from train_gpt_tools.runs import launch

EPOCHS = 3
SHORT_EPOCH_STEPS = 16
TEXT_SEQ_LEN = {"cpu": 128, "cuda": 1024}


def learning_rate(family: str, width: int, epoch_steps: int, is_lora: bool = False) -> str:
    """Few steps need a high rate to learn anything. With more steps or a wider model, that rate only adds forgetting.

    LoRA needs ten times the rate. docs/models.md has the sweeps.
    """
    if family == "gpt2" or (width <= 1024 and epoch_steps <= SHORT_EPOCH_STEPS):
        return "1e-3" if is_lora else "1e-4"
    if width <= 2048:
        return "3e-4" if is_lora else "3e-5"
    return "1e-4" if is_lora else "1e-5"


def text_batch(seq_len: int, micro_batch: int | None, tokens: int | None) -> Batch:
    micro_batch = micro_batch or 2
    return Batch(seq_len, micro_batch, max(1, tokens // seq_len) if tokens else MICRO_BATCHES * micro_batch)


def layout(flags: Sequence[object], ranks: int, stage: str | None, recompute: str | None) -> list[object]:
    """Of the stages and kinds of recomputation that the user has left open, the fastest that fits.

    Stage 2 gathers no frozen weights at all, and the others only once a step. Lower stages send no less than it.
    If nothing fits, this is the smallest, so that the advice begins where these flags end.
    """
    stages = [[]] if stage or ranks == 1 else [["--stage", "2"], ["--stage", "3"]]
    recomputations = [[]] if recompute else [[], ["--recompute", "block"]]
    options: list[list[object]] = [[*first, *second] for second, first in product(recomputations, stages)]
    fitting = []
    for option in options:
        plan = launch.plan([*flags, *option], ranks)
        if plan["fits"] and option is options[0]:
            return option
        if plan["fits"]:
            fitting.append((plan["seconds_per_step"], option))
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else options[-1]
