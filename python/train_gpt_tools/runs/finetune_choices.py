"""The rate that finetune chooses, and its batch on text. data/batches.py has the batch on conversations.

They follow from the data, the model and the kind of device. They never depend on the number of ranks, so neither do
the bits of the result.
"""

from train_gpt_tools.data.batches import MICRO_BATCHES, Batch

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
