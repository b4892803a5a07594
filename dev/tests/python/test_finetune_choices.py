"""The batch and the rate that finetune chooses, on GPUs too."""

import pytest

from train_gpt_tools.data import batches
from train_gpt_tools.data.batches import Batch, Conversations
from train_gpt_tools.runs import finetune_choices as choices
from train_gpt_tools.runs.finetune_arguments import parse_arguments


def unpacked(count, length):
    return Conversations(count, count * length, count, length, is_packed=False)


@pytest.mark.parametrize(
    ("device", "count", "length", "micro_batch", "rows", "in_a_row"),
    [
        ("cpu", 1, 64, 1, 1, 1),
        ("cpu", 18, 64, 1, 2, 2),
        ("cpu", 540, 64, 1, 8, 4),
        ("cpu", 540, 2000, 1, 8, 1),
        ("cuda", 18, 64, 2, 2, 2),
        ("cuda", 540, 64, 16, 16, 16),
        ("cuda", 5000, 64, 32, 32, 32),
        ("cuda", 5000, 256, 8, 32, 8),
        ("cuda", 60, 2000, 1, 7, 1),
        ("cuda", 5000, 2000, 2, 16, 2),
    ],
)
def test_a_step_holds_as_many_conversations_packed_as_not(device, count, length, micro_batch, rows, in_a_row):
    data = unpacked(count, length)
    assert batches.conversations_batch(device, data, None, None) == Batch(length, micro_batch, rows)
    assert batches.row_conversations(device, data, 1) == in_a_row
    packed = Conversations(count, data.tokens, count // in_a_row, length * in_a_row, is_packed=True)
    assert batches.conversations_batch(device, packed, None, None) == Batch(packed.seq_len, 1, rows // in_a_row)


def test_a_batch_that_the_user_gives_is_kept():
    packed = Conversations(400, 20_000, 100, 1000, is_packed=True)
    assert batches.conversations_batch("cpu", packed, 2, 4000) == Batch(1000, 2, 4)
    assert batches.conversations_batch("cpu", packed, None, 1024).rows == 5  # They have 200 tokens on average.
    assert batches.row_conversations("cpu", unpacked(400, 50), micro_batch=4) == 2
    assert choices.text_batch(128, None, 512) == Batch(128, 2, 4)
    assert choices.text_batch(128, 4, None) == Batch(128, 4, 32)


def test_wider_models_and_larger_files_get_lower_rates():
    assert [choices.learning_rate("llama", width, 10) for width in (576, 2048, 4096)] == ["1e-4", "3e-5", "1e-5"]
    assert [choices.learning_rate("llama", width, 22) for width in (576, 2048, 4096)] == ["3e-5", "3e-5", "1e-5"]
    assert [choices.learning_rate("llama", width, 10, True) for width in (576, 2048, 4096)] == ["1e-3", "3e-4", "1e-4"]


def test_each_flag_reaches_its_program():
    ours = ["--epochs=5", "--no-pack", "-o", "run", "--val-data", "val.jsonl"]
    for_train = ["-t", "256", "-x", "-1", "--lr=1e-3", "--keep-every", "7", "--val-every", "3", "-b2"]
    arguments = parse_arguments(["model", "data", *for_train, "--field", "my body", *ours, "--chat"])
    assert (arguments.epochs, arguments.pack, arguments.out) == (5, False, "run")
    assert (arguments.prepare_flags, arguments.val_data) == (["--chat", "--field=my body"], ["val.jsonl"])
    assert arguments.train_flags == for_train
    assert (arguments.given.seq_len, arguments.given.micro_batch) == (256, 2)
    assert parse_arguments(["model", "data", "-j", "val.bin"]).val_tokens() == "val.bin"
