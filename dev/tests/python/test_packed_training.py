"""Training on packed rows, against transformers on the same conversations one by one."""

import json
import random
import struct
from itertools import chain

import numpy as np
import pytest
import torch
from prepared import PREPARE, chat, json_lines, read_packed

RATE = 1e-4
PLAIN_STEPS = ("-k", "constant", "-l", RATE, "-c", 0, "--clip", 0, "-g", 0)


@pytest.fixture(params=["llama", "gpt2"])
def model(request, chat_folder, make_llama):
    """It is saved in the chat folder. GPT-2's learned positions show whether each conversation's start again."""
    from transformers import GPT2Config, GPT2LMHeadModel

    if request.param == "llama":
        return make_llama()
    torch.manual_seed(1)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 256, "vocab_size": 502}
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=501, initializer_range=0.5)).eval()
    gpt2.save_pretrained(chat_folder)
    return gpt2


def prepared_rows(commands, count, *words):
    """Prepares conversations with a long tail of lengths into `rows`, and returns T and the rows."""
    rng, vocabulary = random.Random(0), "the king and queen are not here"
    records = []
    for number in range(count):
        answer = " ".join(rng.choices(vocabulary.split(), k=min(1 + int(rng.lognormvariate(2.3, 1)), 120)))
        records.append(chat(f"Say {number}.", answer, *(("Again", "No") if number % 3 == 0 else ())))
    (commands.folder / "chat.jsonl").write_text(json_lines(records))
    commands.output(PREPARE, "chat.jsonl", "--tokenizer", "chat", "--val-tokens", 0, "--out", "rows", *words)
    seq_len = json.loads((commands.folder / "rows" / "prepared.json").read_text())["seq_len"]
    return seq_len, read_packed(commands.folder / "rows", "train")


def counted(sequences):
    return sum(counts for sequence in sequences for _, counts in sequence)


def mean_loss(model, sequences):
    """Each sequence goes through the model alone."""
    total = 0
    for sequence in sequences:
        ids, counts = torch.tensor(sequence).T
        logits = model(ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], ids.where(counts == 1, -100)[1:], reduction="sum")
    return total / counted(sequences)


def assert_steps_agree(model, events, sequences_of_each_step):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, betas=(0.9, 0.95), weight_decay=0)
    for step, sequences in zip(events, sequences_of_each_step, strict=True):
        optimizer.zero_grad()
        loss = mean_loss(model, sequences)
        loss.backward()
        norm = sum(parameter.grad.double().square().sum().item() for parameter in trained) ** 0.5
        optimizer.step()
        assert step["counted_tokens"] == counted(sequences)
        assert step["loss"] == pytest.approx(loss.item(), abs=2e-5, rel=0)
        assert step["grad_norm"] == pytest.approx(norm, abs=1e-4, rel=0)


def joined(row):
    return list(chain.from_iterable(row))


def test_a_packed_step_is_that_of_its_conversations_one_by_one(commands, model):
    seq_len, rows = prepared_rows(commands, 44, "--row-conversations", 4, "--val-tokens", 500)
    steps = [list(chain.from_iterable(rows[first : first + 4])) for first in (0, 4)]
    leaking = mean_loss(model, [joined(row) for row in rows[:4]])
    assert abs(leaking - mean_loss(model, steps[0])) > 1e-2  # So a leak would be seen.

    flags = ("-e", "chat", "-i", "rows/train*", "-j", "rows/val*", "--no-shuffle", "-b", 2, "-d", 4 * seq_len)
    events = commands.train(*flags, "-x", 2, "--val-batches", 9, *PLAIN_STEPS)
    assert_steps_agree(model, events["step"], steps)
    held_out = list(chain.from_iterable(read_packed(commands.folder / "rows", "val")))
    assert events["val"][-1]["loss"] == pytest.approx(mean_loss(model, held_out).item(), abs=2e-5, rel=0)

    # Each micro-batch of two rows is as long as the inputs of its longer one.
    passes = [2 * (max(len(joined(row)) for row in rows[first : first + 2]) - 1) for first in (0, 2, 4, 6)]
    assert [step["computed_tokens"] for step in events["step"]] == [sum(passes[:2]), sum(passes[2:])]


def test_the_same_bits_in_every_stage_on_any_ranks_and_across_a_resume(commands, model):
    seq_len, rows = prepared_rows(commands, 24, "--row-conversations", 3, "--shard-tokens", 400)
    assert len(rows) < 4 * 3  # So the run goes on into a second epoch.
    flags = ("-e", "chat", "-i", "rows/*.bin", "-b", 1, "-d", 4 * seq_len, "-x", 3, "-g", 0)

    def figures(events):
        steps = [(step["loss"], step["grad_norm"], step["computed_tokens"]) for step in events["step"]]
        return steps, events["end"][-1]["state_hash"]

    straight = figures(commands.train(*flags, "--stage", 0))
    assert figures(commands.train(*flags, "--stage", 1, "--recompute", "block", ranks=2)) == straight
    commands.output("train_gpt", *flags, "--out", "resumed", "--stage", 2, "--stop-after", 1, ranks=2)
    commands.output("train_gpt", *flags, "--out", "resumed", "--stage", 3, "--resume", ranks=3)
    assert figures(commands.events("resumed")) == straight


def test_under_a_tenth_of_an_epoch_is_padding(commands, make_llama):
    """With the defaults of both programs, so a micro-batch has four rows."""
    make_llama()
    seq_len, rows = prepared_rows(commands, 200, "--pack")
    steps = -(-len(rows) // 4)
    flags = ("-e", "chat", "-i", "rows/*.bin", "--no-shuffle", "-d", 4 * seq_len, "-x", steps, "-g", 0)
    computed = sum(step["computed_tokens"] for step in commands.train(*flags)["step"])
    inputs = sum(len(joined(row)) - 1 for row in (rows + rows)[: 4 * steps])
    assert 0.9 * computed < inputs <= computed


@pytest.mark.parametrize("conversations_a_row", [1, 3])
def test_rows_of_format_1_train_as_whole_sequences(commands, model, conversations_a_row):
    """They have no boundaries, so in a packed one each conversation sees those before it."""
    seq_len, rows = prepared_rows(commands, 15, "--row-conversations", conversations_a_row)
    sequences = [joined(row) for row in rows[:4]]
    values = np.zeros((4, seq_len + 1), "<u4")
    for row, sequence in zip(values, sequences, strict=True):
        row[: len(sequence)] = [token + counts * 2**31 for token, counts in sequence]
    header = struct.pack("<4i", 20261226, 1, values.size, seq_len).ljust(1024, b"\0")
    (commands.folder / "old.bin").write_bytes(header + values.tobytes())

    flags = ("-e", "chat", "-i", "old.bin", "--no-shuffle", "-b", 1, "-d", 2 * seq_len, "-x", 2, *PLAIN_STEPS)
    events = commands.train(*flags)["step"]
    assert_steps_agree(model, events, [sequences[:2], sequences[2:]])
    assert sum(step["computed_tokens"] for step in events) == sum(len(sequence) - 1 for sequence in sequences)
