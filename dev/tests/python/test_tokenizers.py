"""A model's tokenizer, from its folder through the token files to the export. transformers says what is right."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from prepared import PREPARE, json_lines, read_split
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

T = 16
SCORE = ("-i", "tokens/train*.bin", "-j", "tokens/val*.bin", "-b", 2, "-t", T, "--val-batches", 1, "-g", 0, "-x", 0)
SCORE += ("--val-from-start",)
QUESTION = [{"role": "user", "content": "Who is the king?"}]


@pytest.fixture(params=["gpt2", "llama"])
def source(request, chat_folder, make_llama):
    """A chat model with all that a folder can say about tokenising and generating."""
    if request.param == "llama":
        make_llama()
    else:
        torch.manual_seed(1)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 64, "vocab_size": 502}
        config = AutoConfig.for_model("gpt2", **sizes, bos_token_id=0, eos_token_id=501, initializer_range=0.5)
        AutoModelForCausalLM.from_config(config).save_pretrained(chat_folder)
    AutoTokenizer.from_pretrained(chat_folder, pad_token="<|im_start|>").save_pretrained(chat_folder)
    AutoConfig.from_pretrained(chat_folder, pad_token_id=500).save_pretrained(chat_folder)
    settings = GenerationConfig(eos_token_id=[501, 0], pad_token_id=500, repetition_penalty=1.7, max_new_tokens=9)
    settings.save_pretrained(chat_folder)
    return chat_folder


def chat(folder):
    """The prompt's tokens, and then the answer's."""
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    return AutoModelForCausalLM.from_pretrained(folder).generate(**prompt)[0].tolist()


def test_an_export_tokenises_and_generates_like_its_source(commands, tmp_path, source):
    commands.output("train_gpt", "-e", source, "-t", T, "-x", 0, "-g", 0, "-o", "run", "--export", "direct", ranks=2)
    commands.train("-e", "run", "-t", T, "-x", 0, "-g", 0, "--export", "from_checkpoint")
    expected = chat(source)
    for export in (tmp_path / "direct", tmp_path / "from_checkpoint"):
        for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            assert (export / name).read_bytes() == (source / name).read_bytes()
        config = json.loads((export / "config.json").read_text())
        assert [config[f"{kind}_token_id"] for kind in ("bos", "eos", "pad")] == [0, 501, 500]
        assert config.get("n_ctx") == (64 if config["model_type"] == "gpt2" else None)
        assert chat(export) == expected


def test_a_sentencepiece_file_alone_reaches_the_export(commands, tmp_path, chat_folder, make_llama):
    make_llama()
    (chat_folder / "tokenizer.json").unlink()
    (chat_folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    commands.train("-e", chat_folder, "-t", T, "-x", 0, "--export", "export")
    for name in ("tokenizer.model", "tokenizer_config.json"):
        assert (tmp_path / "export" / name).read_bytes() == (chat_folder / name).read_bytes()


@pytest.mark.parametrize("model", ["tiny", "llama:tiny"])
def test_a_byte_level_export_gives_each_byte_its_own_value(commands, tmp_path, model):
    flags = ("--layers", 1, "-t", 32, "-x", 2, "-v", 0, "--prompt", "Thé", "--temperature", 0, "-g", 5)
    events = commands.train("-e", model, *flags, "--export", "export")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    # This has every byte that UTF-8 can have.
    text = "".join(map(chr, [*range(0x801), *range(0x1000, 0x10000, 0x1000), *range(0x10000, 0x110000, 0x30000)]))
    text += "  it 's <|endoftext|> ."
    assert len(set(text.encode())) == 256 - 13
    assert (len(tokenizer), tokenizer.encode(text)) == (256, list(text.encode()))
    assert tokenizer.decode(list(text.encode())) == text

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    written = model.generate(**tokenizer("Thé", return_tensors="pt"), max_new_tokens=5)[0].tolist()
    assert written == [*"Thé".encode(), *events["sample"][-1]["tokens"]]


def test_following_the_advice_gives_the_right_loss(commands, tmp_path, source, sample_file):
    folder = source.rename(tmp_path / "my model")
    advice = commands.refusal("train_gpt", "-e", folder, "-i", sample_file)
    words = shlex.split(re.search("run: (.*)", advice)[1].replace("FOLDER", "tokens"))
    commands.output(*words)
    assert commands.finish("train_gpt", "-e", folder, *SCORE, "-o", "run", "-n", 0)[1] == ""

    held_out = read_split(tmp_path / "tokens", "val")[: 2 * T + 1]
    text_tokens = AutoTokenizer.from_pretrained(folder).encode(sample_file.read_text())
    assert any(text_tokens[i : i + len(held_out)] == held_out for i in range(len(text_tokens)))
    tokens = torch.tensor(held_out)
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[:-1].view(2, T)).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), tokens[1:]).item()
    assert commands.events("run")["val"][0]["loss"] == pytest.approx(expected, abs=2e-5, rel=0)


def test_a_llama_without_tokenizer_files_is_not_given_bytes(commands, chat_folder, make_llama, sample_file):
    make_llama()
    (chat_folder / "tokenizer.json").unlink()
    assert "--tokenizer ITS_TOKENIZER" in commands.refusal("train_gpt", "-e", chat_folder, "-i", sample_file)


def test_only_another_tokenizer_is_refused(commands, tmp_path, chat_folder, make_llama, sample_file):
    score = ("train_gpt", "-e", chat_folder, *SCORE, "-n", 0)
    make_llama()
    # The model's own, as a vocab.json and without the chat's two tokens.
    (tmp_path / "base").mkdir()
    AutoTokenizer.from_pretrained(chat_folder).backend_tokenizer.model.save(str(tmp_path / "base"))
    commands.output(PREPARE, sample_file, "--out", "tokens", "--tokenizer", "base")
    commands.output(*score, ranks=2)

    # Another of the same size, which no check of the ids' range could tell from it.
    other = ByteLevelBPETokenizer()
    other.train_from_iterator([sample_file.read_text().upper()], 500, special_tokens=["<|endoftext|>"])
    other.save_model(str(tmp_path / "base"))
    shutil.rmtree(tmp_path / "tokens")
    commands.output(PREPARE, sample_file, "--out", "tokens", "--tokenizer", "base")
    refusal = commands.refusal(*score, ranks=2)
    assert "val_000000.bin was made with another tokenizer" in refusal
    assert refusal.endswith(f"--tokenizer {chat_folder}")
    commands.output(*score, "--trust-data")

    # Old files, and llm.c's, record none.
    for path in (tmp_path / "tokens").glob("*.bin"):
        np.memmap(path, "<i4", shape=256)[4:6] = 0
    commands.output(*score, ranks=2)


def test_a_template_given_to_prepare_reaches_the_export(commands, tmp_path, chat_folder, make_llama):
    make_llama()
    records = [{"prompt": f"Say {number}.", "completion": str(number)} for number in range(4)]
    (tmp_path / "chat.jsonl").write_text(json_lines(records))
    commands.output(PREPARE, "chat.jsonl", "--out", "rows", "--tokenizer", chat_folder, "--chat-template", "plain")
    flags = ("-e", chat_folder, "-i", "rows/train*.bin", "-b", 1, "-x", 2, "-g", 0)
    commands.output("train_gpt", *flags, "-o", "run", "--stop-after", 1)
    commands.output("train_gpt", "-o", "run", "--resume", "--export", "export", ranks=2)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert prompt == "User: Who is the king?\n\nAssistant:"
    # That template ends a turn with <|endoftext|>, which is token 0, and the model stopped only at 501.
    assert GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id == [0, 501]
