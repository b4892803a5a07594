"""From a file of conversations to a step's loss and gradient, against transformers with masked labels."""

import pytest
import torch
from prepared import PREPARE, json_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

T, RATE = 96, 1e-4


def conversation(number):
    """The answers differ in length, so a mean of the micro-batches' means would be far from the right one."""
    turns = [("user", f"Count to {number}."), ("assistant", "and " * 3 * number + "done")]
    turns = [("system", "Be brief.")] * (number % 2) + turns + [("user", "Again"), ("assistant", "No")] * (number < 3)
    return [{"role": role, "content": content} for role, content in turns]


def labelled(tokenizer, conversations, seq_len=T):
    """What a user of transformers would give its model: padded rows, with the label -100 where no loss is wanted."""

    def render(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    ids = torch.zeros(len(conversations), seq_len + 1, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, messages in enumerate(conversations):
        whole = render(messages)
        ids[row, : len(whole)] = torch.tensor(whole)
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            answer = slice(len(render(messages[:i], add_generation_prompt=True)), len(render(messages[: i + 1])))
            labels[row, answer] = ids[row, answer]
    return {"input_ids": ids, "labels": labels}


def loss_and_norm(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), sum(parameter.grad.double().square().sum().item() for parameter in model.parameters()) ** 0.5


@pytest.mark.parametrize(("model_type", "micro_batch", "ranks"), [("llama", 1, 3), ("qwen3", 2, 2)])
def test_steps_on_conversations_agree_with_transformers(
    commands, tmp_path, chat_folder, make_llama, model_type, micro_batch, ranks
):
    make_llama(model_type)
    conversations = [conversation(number) for number in range(8)]
    for name, part in (("train", conversations), ("val", conversations[1:4])):
        (tmp_path / "chat.jsonl").write_text(json_lines({"messages": messages} for messages in part))
        commands.output(PREPARE, "chat.jsonl", "--tokenizer", "chat", "--seq-len", T, "--val-tokens", 0, "--out", name)
    flags = ("-e", "chat", "-i", "train/*.bin", "-j", "val/*.bin", "--no-shuffle", "-b", micro_batch, "-d", 4 * T)
    flags += ("-x", 2, "-k", "constant", "-l", RATE, "-c", 0, "--clip", 0, "-g", 0)
    events = commands.train(*flags, ranks=ranks)
    assert events["end"][0]["state_hash"] == commands.train(*flags, "--stage", 0)["end"][0]["state_hash"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(chat_folder), AutoTokenizer.from_pretrained(chat_folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.95), weight_decay=0)
    for step, first in zip(events["step"], (0, 4), strict=True):
        batch = labelled(tokenizer, conversations[first : first + 4])
        loss, norm = loss_and_norm(model, batch)
        optimizer.step()
        assert step["counted_tokens"] == (batch["labels"] != -100).sum()
        assert step["loss"] == pytest.approx(loss, abs=2e-5, rel=0)
        assert step["grad_norm"] == pytest.approx(norm, abs=1e-4, rel=0)
    held_out = model(**labelled(tokenizer, conversations[1:4])).loss
    assert events["val"][-1]["loss"] == pytest.approx(held_out.item(), abs=2e-5, rel=0)
