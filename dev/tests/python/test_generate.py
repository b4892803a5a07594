"""scripts/generate.py on small random models, against greedy decoding that is written out here."""

import json
import sys

import torch
from tokenizers import Tokenizer

from train_gpt_tools.command import printable

GENERATE = "scripts/generate.py"


def greedy(model, folder, text, count):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt, new = tokenizer.encode(text).ids, []
    while len(new) < count and model.config.eos_token_id not in new:
        with torch.no_grad():
            new.append(model(torch.tensor([prompt + new])).logits[0, -1].argmax().item())
    return new, tokenizer.decode(new)


def asked(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def lines(*texts):
    """A random model writes control characters too."""
    return "".join(f"{printable(text)}\n" for text in texts)


def test_a_model_that_learned_escapes_cannot_drive_the_terminal(commands, tmp_path):
    (tmp_path / "red.txt").write_text("a\x1b[31m" * 200)
    sizes = ("--layers", 1, "--width", 16, "--context", 16, "-d", 64, "-x", 60, "-l", 0.02, "-g", 0)
    commands.train(*sizes, "-i", "red.txt", "--export", "red")
    assert commands.output(GENERATE, "red", "--prompt", "a", "--max-tokens", 5) == "a\\x1b[31m\n"


def test_a_model_without_a_template_continues_the_prompt(commands, model_folder, small_model):
    output, errors = commands.finish(GENERATE, model_folder, "--prompt", "The king", "--max-tokens", 8)
    assert (output, errors) == (lines("The king" + greedy(small_model, model_folder, "The king", 8)[1]), "")


def test_a_chat_remembers_its_turns(commands, chat_folder, make_llama):
    model = make_llama()
    opening = "<|im_start|>system\nBe brief.<|im_end|>\n" + asked("Hi")
    first = greedy(model, chat_folder, opening, 6)[1]
    second = greedy(model, chat_folder, f"{opening}{first.strip()}<|im_end|>\n{asked('More')}", 6)[1]
    words = (GENERATE, chat_folder, "--system", "Be brief.", "--max-tokens", 6)
    assert commands.finish(*words, typed="Hi\n\nMore\n")[0] == lines(first, second)
    assert commands.output(*words, "--prompt", "Hi") == lines(first)
    continued = commands.output(GENERATE, chat_folder, "--no-chat", "--prompt", "Hi", "--max-tokens", 6)
    assert continued == lines("Hi" + greedy(model, chat_folder, "Hi", 6)[1])


def test_the_models_settings_say_where_to_stop(commands, chat_folder, make_llama):
    model = make_llama()
    tokens = greedy(model, chat_folder, asked("Hi"), 3)[0]
    (chat_folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [501, tokens[2]]}))
    expected = greedy(model, chat_folder, asked("Hi"), tokens.index(tokens[2]) + 1)[1]
    assert commands.output(GENERATE, chat_folder, "--prompt", "Hi") == lines(expected)


def test_sampling_follows_the_seed(commands, model_folder):
    words = (GENERATE, model_folder, "--prompt", "The", "--temperature", 2, "--seed")
    assert commands.output(*words, 1) == commands.output(*words, 1) != commands.output(*words, 2)


def test_refusals(commands, tmp_path, model_folder):
    assert "is a run. Name its export: model" in commands.refusal(GENERATE, ".")
    assert "could not be fetched" in commands.refusal(GENERATE, "no/such")
    assert "the model's context is 32" in commands.refusal(GENERATE, model_folder, "--prompt", "~" * 40)
    assert "--system goes with a chat" in commands.refusal(GENERATE, model_folder, "--system", "a")
    (model_folder / "model.safetensors").write_text("damaged")
    assert "could not be loaded" in commands.refusal(GENERATE, model_folder)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None")
    commands.environment["PYTHONPATH"] = str(tmp_path)
    assert f"{sys.executable} -m pip install torch" in commands.refusal(GENERATE, model_folder)
