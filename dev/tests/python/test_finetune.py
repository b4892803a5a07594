"""finetune, run as a user runs it, on tiny random models. A model of bytes needs no preparing, and is the quickest."""

import json
import random
import signal
import time

import pytest
from prepared import json_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

FINETUNE = "scripts/finetune.sh"
ON_CPU = ("--device", "cpu", "--threads", 1, "--precision", "fp32")


@pytest.fixture
def text(tmp_path, sample_file):
    path = tmp_path / "my text [1].txt"
    path.write_text(sample_file.read_text()[:6000], encoding="utf-16")
    return path


@pytest.fixture
def on_bytes(commands, tmp_path, sample_file):
    """The start of a command whose epoch has 8 steps."""
    sizes = ("--layers", 1, "--heads", 1, "--width", 16, "--context", 16)
    commands.train(*sizes, "--steps", 0, "--generate", 0, "--export", "bytes")
    (tmp_path / "story.txt").write_text(sample_file.read_text()[:2200])
    return (FINETUNE, "bytes", "story.txt", *ON_CPU, "--generate", 0, "--out", "run")


def val_losses(commands, out="run"):
    return {event["step"]: event["loss"] for event in commands.events(out)["val"]}


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir())


def hash_of(commands, model):
    return commands.train("--model", model, "--steps", 0, "--generate", 0)["end"][0]["weights_hash"]


def write_conversations(path, lengths):
    generator = random.Random(len(lengths))
    answers = (" ".join(generator.choices(["the", "and", "she", "was"], k=length)) for length in lengths)
    path.write_text(json_lines({"prompt": f"Say {n}.", "completion": answer} for n, answer in enumerate(answers)))


def test_it_trains_on_all_of_a_text_and_transformers_opens_the_result(commands, tmp_path, model_folder, text):
    output = commands.output(FINETUNE, model_folder, text, *ON_CPU, "-t", 8)
    (run,) = (tmp_path / "runs").iterdir()
    events = commands.events(run)
    steps = len(events["step"])
    train_tokens = ((run / "tokens" / "train_000001.bin").stat().st_size - 1024) / 2
    assert steps > 50
    assert 3 * (train_tokens - 8) <= steps * 128 < 3 * (train_tokens + 128)
    assert f"Fine-tuning for 3 epochs: {steps} steps of 128 tokens" in output
    assert [event["step"] for event in events["val"]] == [0, steps // 3, 2 * steps // 3, steps]
    assert events["val"][-1]["loss"] < events["val"][0]["loss"]
    assert "holds epoch 3" in output
    assert "No epoch beat" not in output
    assert saved_steps(run) == [steps]

    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.decode(tokenizer.encode("the end")) == "the end"
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.n_embd == 24


def test_the_best_epoch_is_exported_and_a_useless_run_says_so(commands, tmp_path, on_bytes):
    (tmp_path / "other.txt").write_text("e0123t4567" * 20)  # Learning the story makes this less likely.
    words = (*on_bytes, "--val-data", "other.txt", "--lr", "1e-2", "--epochs", 4, "--export", "kept")
    output = commands.output(*words)
    losses = val_losses(commands)
    assert list(losses) == [0, 9, 18, 27, 36]
    assert list(losses.values()) == sorted(losses.values())
    assert "kept holds epoch 1" in output
    assert "No epoch beat the model that the run started from" in output
    assert saved_steps(tmp_path / "run") == [9, 36]
    best = hash_of(commands, "run/checkpoints/step_00000009")
    end = commands.events("run")["end"][-1]
    assert hash_of(commands, "kept") == best != end["weights_hash"]

    assert len(commands.events("run")["start"]) == 1

    # Neither a stop at once nor a stop a little later puts the last epoch in its place.
    kept = (tmp_path / "kept" / "config.json").read_text()
    for stop in (36, 37):
        commands.output(*words, "--resume", "--epochs", 5, "--stop-after", stop)
        assert (tmp_path / "kept" / "config.json").read_text() == kept

    # A run that has not helped replaces no other run's model.
    errors = commands.finish(*words, "--out", "worse", "--seed", 1, status=1)[1]
    assert "better than its start" in errors
    assert (tmp_path / "kept" / "config.json").read_text() == kept

    # Without checkpoints, a run has only its last epoch to export.
    output = commands.output(*words, "--out", "whole", "-n", 0, "--export", "last")
    assert commands.events("whole")["end"][-1]["state_hash"] == end["state_hash"]
    assert "last holds epoch 4" in output
    assert "At epoch 1 it was" in output


def test_a_run_that_diverges_exports_nothing(commands, tmp_path, on_bytes):
    assert "diverged" in commands.finish(*on_bytes, "--lr", 100, status=1)[1]
    assert not (tmp_path / "run" / "model" / "config.json").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_live_run_says_its_time_keeps_its_folder_and_saves_on_a_signal(commands, tmp_path, on_bytes, stop):
    run = tmp_path / "run"
    with commands.start(*on_bytes, "--steps", 10**8, "--keep-every", 0, "-n", 10**8, "-v", 0) as first:
        try:
            assert any("steps to go will take" in line for line in first.stdout)
            record = (run / "finetune.json").stat().st_mtime_ns
            assert "is in use" in commands.refusal(*on_bytes)
            assert (run / "finetune.json").stat().st_mtime_ns == record
        finally:
            first.send_signal(stop)
        output = first.stdout.read()  # It ends once the ranks have gone too.
    assert saved_steps(run) == [commands.events("run")["end"][0]["step"]]
    if stop == signal.SIGTERM:
        assert first.returncode == 0
        assert "repeat this command with --out run --resume" in output


def test_a_folder_that_train_gpt_is_using_is_refused_before_any_preparing(commands, tmp_path, model_folder, text):
    with commands.start("train_gpt", "--out", "run", "--steps", 10**8, "-n", 0, "--threads", 1) as first:
        try:
            while not (tmp_path / "run" / "metrics.jsonl").exists() and first.poll() is None:
                time.sleep(0.05)
            assert "is in use" in commands.refusal(FINETUNE, model_folder, text, *ON_CPU, "--out", "run")
        finally:
            first.terminate()
            first.communicate()
    assert not (tmp_path / "run" / "tokens").exists()


def test_a_resume_applies_other_epochs_and_refuses_other_data(commands, tmp_path, on_bytes):
    commands.output(*on_bytes, "--epochs", 1, "--stop-after", 2)
    assert "Add --resume" in commands.refusal(*on_bytes)
    (tmp_path / "new.txt").write_text("Another story. " * 100)
    assert "new.txt does not hold the data" in commands.refusal(FINETUNE, "bytes", "new.txt", *on_bytes[3:], "--resume")
    assert "it started from" in commands.refusal(FINETUNE, "other", *on_bytes[2:], "--resume")

    commands.output(*on_bytes, "--resume", "--epochs", 2, "--keep", 2)
    assert saved_steps(tmp_path / "run") == [8, 16]
    assert [event["step"] for event in commands.events("run")["step"]] == list(range(1, 17))
    assert "already past --epochs 1" in commands.refusal(*on_bytes, "--resume", "--epochs", 1)
    assert not (tmp_path / "run" / "tokens").exists()

    (tmp_path / "run" / "finetune.json").unlink()  # The release wrote none.
    assert "--steps must take the place of --epochs" in commands.refusal(*on_bytes, "--resume", "--epochs", 3)
    assert "run/model holds step 20" in commands.output(*on_bytes, "--resume", "--steps", 20)


def test_weights_in_parts_are_converted_and_two_ranks_resume(commands, tmp_path, model_folder, text):
    commands.environment["RANKS"] = "2"
    (model_folder / "model.safetensors").rename(model_folder / "part.safetensors")
    (model_folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "part.safetensors"}}')

    words = (FINETUNE, model_folder, text, *ON_CPU, "--out=my [run]")
    commands.output(*words, "--steps", 4, "-t", 16, "--stop-after", 2)
    text.unlink()
    commands.output(*words, "--resume", "--export", "tuned")
    events = commands.events("my [run]")
    assert [event["step"] for event in events["step"]] == [1, 2, 3, 4]
    assert events["start"][0]["ranks"] == 2
    assert (tmp_path / "tuned" / "merges.txt").is_file()


def test_conversations_are_packed_and_all_of_the_validation_file_is_scored(commands, tmp_path, make_llama):
    make_llama()
    generator = random.Random(1)
    write_conversations(tmp_path / "chat.jsonl", [1 + int(generator.lognormvariate(2, 1)) for _ in range(79)] + [200])
    write_conversations(tmp_path / "val.jsonl", [3, 9, 1, 30, 4, 2, 12])
    words = (FINETUNE, "chat", "chat.jsonl", *ON_CPU, "--val-data", "val.jsonl", "--epochs", 1)
    commands.output(*words, "--out", "packed")
    commands.output(*words, "--out", "alone", "--no-pack", "--micro-batch", 2)

    facts = json.loads((tmp_path / "packed" / "tokens" / "prepared.json").read_text())
    assert (facts["train_conversations"], facts["val_conversations"]) == (80, 7)
    assert facts["train_rows"] < 30
    packed, alone = (commands.events(out)["step"] for out in ("packed", "alone"))
    assert len(alone) == 10
    assert len(packed) == pytest.approx(10, abs=2)
    assert sum(step["counted_tokens"] for step in packed) == sum(step["counted_tokens"] for step in alone)
    assert sum(step["computed_tokens"] for step in packed) < 1.1 * facts["train_tokens"]
    # The two group the seven differently, so their losses agree only if neither leaves one out.
    assert val_losses(commands, "packed")[0] == pytest.approx(val_losses(commands, "alone")[0], abs=2e-5)


def test_a_conversation_that_does_not_fit_is_named_and_a_plan_needs_no_weights(commands, tmp_path, chat_folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 502, "max_position_embeddings": 8192, **sizes}
    (chat_folder / "config.json").write_text(json.dumps(config))
    write_conversations(tmp_path / "chat.jsonl", [5] * 5 + [6000] + [5] * 34)
    words = (FINETUNE, "chat", "chat.jsonl", *ON_CPU, "--memory-limit", "8MB")

    refusal = commands.refusal(*words, "--out", "run")
    assert "The longest conversation is chat.jsonl, line 6." in refusal
    seq_len = refusal.split("--seq-len ")[1].split(",")[0]
    plan = json.loads(commands.output(*words, "--seq-len", seq_len, "--plan", "--json"))
    assert plan["fits"]
    assert not (tmp_path / "runs").exists()


def test_it_refuses_in_one_line(commands, tmp_path, model_folder, text):
    assert "name a model and a text" in commands.refusal(FINETUNE, model_folder)
    assert "missing.txt matches no file" in commands.refusal(FINETUNE, model_folder, "missing.txt")
    assert "could not be fetched" in commands.refusal(FINETUNE, "no/such", text)
    assert "--field needs a value" in commands.refusal(FINETUNE, model_folder, text, "--field")
    assert "--epochs takes a whole number" in commands.refusal(FINETUNE, model_folder, text, "--epochs", "0.5")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text('{"model_type": "llama"}')
    assert "with --tokenizer" in commands.refusal(FINETUNE, "bare", text)
    assert not list((tmp_path / "runs").iterdir())
    commands.environment["TRAIN_GPT"] = "./missing"
    assert "Run make first" in commands.refusal(FINETUNE, model_folder, text)
