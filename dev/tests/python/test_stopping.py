"""Every document and every answer ends with a token that the model can learn, and that its export stops on."""

import json
import shutil

import pytest
import torch
from prepared import PREPARE, asked, chat, edit_json, json_lines, read_all, turn
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

DOCUMENTS = json_lines([{"text": "One."}, {"text": "Two."}])


def end_tokens(folder):
    """What the config, the generation settings and the tokenizer each name first."""
    named = [kind.from_pretrained(folder).eos_token_id for kind in (AutoConfig, GenerationConfig, AutoTokenizer)]
    return [ids[0] if isinstance(ids, list) else ids for ids in named]


@pytest.mark.parametrize(
    ("config", "words", "expected"),
    [
        ({"model_type": "gpt2", "eos_token_id": 0}, (), "<|endoftext|>One.<|endoftext|>Two."),
        ({"model_type": "llama", "eos_token_id": 0}, (), "One.<|endoftext|>Two.<|endoftext|>"),
        ({"model_type": "llama", "eos_token_id": 501}, (), "One.<|im_end|>Two.<|im_end|>"),
        ({"model_type": "llama", "eos_token_id": [501, 0]}, (), "One.<|endoftext|>Two.<|endoftext|>"),
        ({"model_type": "llama", "eos_token_id": 501}, ("--preset", "fineweb"), "<|endoftext|>One.<|endoftext|>Two."),
    ],
)
def test_a_document_ends_with_the_token_that_the_model_stops_on(prepare, run, chat_folder, config, words, expected):
    edit_json(chat_folder / "config.json", **config)
    tokens = prepare(DOCUMENTS, "--tokenizer", chat_folder, *words)
    assert run.tokenizer.decode(tokens, skip_special_tokens=False) == expected


def test_a_new_model_stops_on_the_end_of_its_documents(prepare, commands, tmp_path, chat_folder):
    tokenizer = Tokenizer.from_file(str(chat_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 502)])
    tokenizer.save(str(chat_folder / "tokenizer.json"))
    edit_json(chat_folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    edit_json(chat_folder / "generation_config.json", eos_token_id=503)
    tokens = prepare(DOCUMENTS, "--tokenizer", chat_folder)
    assert tokenizer.decode(tokens, skip_special_tokens=False) == "<s>One.</s><s>Two.</s>"
    commands.train("-e", "llama:tiny", "-i", "out/train*.bin", "-t", 4, "-x", 1, "-g", 0, "--export", "export")
    assert end_tokens(tmp_path / "export") == [503] * 3


@pytest.fixture
def base_model(chat_folder, make_llama):
    """Saves a model that stops only on token 0. If its chat tokens are untrained, they are like ten others."""

    def make(untrained):
        model = make_llama()
        model.config.eos_token_id = model.generation_config.eos_token_id = 0
        if untrained:
            with torch.no_grad():
                model.lm_head.weight[490:] = model.lm_head.weight[490] + 1e-3 * torch.randn(12, 16)
        model.save_pretrained(chat_folder)
        (chat_folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')

    return make


@pytest.mark.parametrize("words", [(), ("--chat-template", "chatml")])
@pytest.mark.parametrize(("untrained", "end", "token"), [(False, "<|im_end|>", 501), (True, "<|endoftext|>", 0)])
def test_answers_end_with_a_token_that_can_be_learned_and_the_export_agrees(
    run, commands, tmp_path, base_model, words, untrained, end, token
):
    base_model(untrained)
    record = chat("a", "b", "c", "d")
    (row,) = run.rows([record], *words)
    assert row == f"{asked('a')}«b{end}\n»{asked('c')}«d{end}\n»"
    assert ("Answers end with <|endoftext|>" in run.output) == untrained

    commands.train("-e", "chat", "-i", "out/train*.bin", "-b", 1, "-x", 1, "-g", 0, "--export", "export")
    assert end_tokens(tmp_path / "export") == [token] * 3
    chatting = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert chatting.apply_chat_template(record["messages"], tokenize=False) == row.replace("«", "").replace("»", "")
    assert run.rows([record], "--tokenizer", "export") == [row]


def test_without_weights_only_a_token_that_the_model_stops_on_is_trusted(run, chat_folder):
    edit_json(chat_folder / "config.json", model_type="llama", eos_token_id=0)
    assert run.rows([chat("a", "b")]) == [f"{asked('a')}«b<|endoftext|>\n»"]
    edit_json(chat_folder / "generation_config.json", eos_token_id=[0, 501])
    assert run.rows([chat("a", "b")]) == [turn("a", "b")]


def test_an_end_of_turn_that_is_no_token_gives_way_to_one(run, tokenizer_folder):
    assert "Add --chat-template plain" in run.refusal([chat("a", "b")], "--tokenizer", tokenizer_folder)
    rows = run.rows([chat("a", "b")], "--tokenizer", tokenizer_folder, "--chat-template", "chatml")
    assert rows == [f"{asked('a')}«b<|endoftext|>\n»"]
    assert json.loads((run.out / "generation_config.json").read_text()) == {"eos_token_id": [0]}


def test_a_template_that_ends_no_turn_is_refused(run):
    run.use_template("{% for m in messages %}{{ m.content + '\\n' }}{% endfor %}")
    assert "no token that the model could stop on. Use --chat-template plain" in run.refusal([chat("a", "b")])


def test_a_call_that_the_template_does_not_end_is_refused(run):
    run.use_template(
        "{% for m in messages %}{{ m.tool_calls | tojson if m.tool_calls else m.content + eos_token }}{% endfor %}"
    )
    record = chat("a", None)
    record["messages"][1]["function_call"] = {"name": "f"}
    assert 'line 1: the chat template ends message 2 of "messages" with no token that' in run.refusal([record])


@pytest.mark.parametrize("settings", [{"tokenizer_class": "GPT2Tokenizer"}, {}])
def test_documents_get_the_tokens_that_the_export_gets_in_transformers(commands, tmp_path, tokenizer_folder, settings):
    """As with SmolLM2's digits, tokenizer.json has a rule that the tokenizer's class does not."""
    folder = shutil.copytree(tokenizer_folder, tmp_path / "own")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("h", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **settings)
    (tmp_path / "a.txt").write_text(text := "the king and the queen")
    commands.output(PREPARE, "a.txt", "--tokenizer", folder, "--val-tokens", 0, "--out", "out")
    commands.train("-i", "out/train*.bin", "--vocab", 500, "-t", 4, "-x", 0, "-g", 0, "--export", "export")
    assert read_all(tmp_path / "out") == [0, *AutoTokenizer.from_pretrained(tmp_path / "export").encode(text)]
    assert (read_all(tmp_path / "out")[1:] == tokenizer.encode(text).ids) == (not settings)
