"""How many conversations go into a row, a pass and a step. prepare packs by this, and finetune trains by it.

It follows from the data and the kind of device, and never from the number of ranks.
"""

from dataclasses import dataclass

LEAST_EPOCH_STEPS = 8  # A small file of conversations gets a smaller batch, so that an epoch still has this many steps.
MICRO_BATCHES = 8  # In a full step on text or on GPUs, so that eight ranks all have work.
LEAST_GPU_PASS_TOKENS = 1536  # Each pass adds all of its gradients to the sum, which costs as much as 360 tokens do.
MOST_ROW_CONVERSATIONS = 4
MOST_REPEATED = 0.02  # The share of packed rows that an epoch may read twice to fill its last step.
PASS_TOKENS = {"cpu": 1024, "cuda": 4096}  # More conversations in a pass than fill this would only take more memory.


@dataclass(frozen=True)
class Batch:
    seq_len: int
    micro_batch: int
    rows: int  # In a step. A row is one sequence, of text or of conversations.

    def flags(self) -> list[object]:
        return ["--seq-len", self.seq_len, "--micro-batch", self.micro_batch, "--batch-tokens", self.tokens()]

    def tokens(self) -> int:
        return self.rows * self.seq_len


@dataclass(frozen=True)
class Conversations:
    """The training part of what prepare has made."""

    count: int
    tokens: int
    rows: int
    seq_len: int
    is_packed: bool


def clamp(least: int, value: int, most: int) -> int:
    return max(least, min(value, most))


def step_conversations(device: str, data: Conversations) -> int:
    """How many conversations a step should hold, packed or not."""
    if device == "cpu" or data.count < 256:
        return clamp(1, data.count // LEAST_EPOCH_STEPS, 8)
    fit_the_pass = PASS_TOKENS[device] * data.count // data.tokens
    return MICRO_BATCHES * clamp(1, min(data.count // 256, fit_the_pass), MOST_ROW_CONVERSATIONS)


def gpu_passes(data: Conversations) -> int:
    """Into how many micro-batches a step is cut. That aims at about 2,048 tokens each, where the step has that many."""
    count = step_conversations("cuda", data)
    most = clamp(1, count * data.tokens // (data.count * LEAST_GPU_PASS_TOKENS), MICRO_BATCHES)
    return max(passes for passes in (1, 2, 4, 8, count) if passes <= most and count % passes == 0)


def row_conversations(device: str, data: Conversations, micro_batch: int) -> int:
    """How many conversations a packed row should hold. Longer rows make faster matrix products."""
    count = step_conversations(device, data)
    fit_the_pass = PASS_TOKENS[device] * data.count // (data.tokens * micro_batch)
    if device == "cpu":
        return clamp(1, min(count // micro_batch, fit_the_pass), MOST_ROW_CONVERSATIONS)
    return clamp(1, count // (gpu_passes(data) * micro_batch), fit_the_pass)


def conversations_batch(device: str, data: Conversations, micro_batch: int | None, tokens: int | None) -> Batch:
    """`micro_batch` and `tokens` are the user's, if any. With one row in a pass, no row waits for a longer one."""
    wanted = step_conversations(device, data)
    if not micro_batch and not data.is_packed and device != "cpu":
        micro_batch = clamp(1, PASS_TOKENS[device] // data.seq_len, wanted // gpu_passes(data))
    micro_batch = micro_batch or 1

    if tokens and data.is_packed and tokens % (micro_batch * data.seq_len):
        rows = tokens * data.rows / data.tokens  # The user cannot know beforehand how long packed rows will be.
    elif tokens:
        rows = tokens / data.seq_len
    else:
        rows = wanted * data.rows / data.count
    return Batch(data.seq_len, micro_batch, micro_batch * max(1, round(rows / micro_batch)))


def rows_multiple(device: str, data: Conversations, micro_batch: int | None, tokens: int | None) -> int:
    """An epoch's last step is filled up from the next epoch. In a small file that is much, so it gets whole steps."""
    step_rows = conversations_batch(device, data, micro_batch, tokens).rows
    return step_rows if -data.rows % step_rows > MOST_REPEATED * data.rows else 1
