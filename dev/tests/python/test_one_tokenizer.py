"""A run has one tokenizer, with its templates and its stop tokens, and every export carries that one, whole.

TOKENIZER_DRAWS sets how many random cases are tried. CI takes the first eight.
"""

import json
import os
import random
import shutil

import pytest
from conftest import CHATML
from prepared import PREPARE, asked, chat, edit_json, json_lines, read_rows, turn
from test_finetune import FINETUNE, ON_CPU
from test_lora import write_adapter
from test_lora_tools import in_hub_cache
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

MERGE, CONVERT = "scripts/merge.py", "scripts/convert.py"
ONE_STEP = ("-b", 1, "-x", 1, "-g", 0)
MERGE_BY_HAND = ("-e", "chat", "--adapter", "adapter", "-x", 0, "-n", 0, "-g", 0, "-t", 16, "--export", "merged")
TOOLS = [{"type": "function", "function": {"name": "f"}}]
RECORDS = [chat("a <|extra|>", "b"), chat("c", "d") | {"tools": TOOLS}]
STORAGES = ("inside", "file", "stale", "list", "folder")


def templates(mark):
    """Each prints the tools, and a mark by which it can be told from the others."""
    start = "{{ tools | tojson if tools }}"
    return {"default": f"{mark}{start}{CHATML}", "tool_use": f"{mark} with tools{start}{CHATML}"}


def store_templates(folder, mark, storage):
    named = templates(mark)
    listed = [{"name": name, "template": text} for name, text in named.items()]
    inside = {"inside": named["default"], "stale": templates("stale")["default"], "list": listed}.get(storage)
    edit_json(folder / "tokenizer_config.json", chat_template=inside)
    if storage in ("file", "stale", "folder"):
        (folder / "chat_template.jinja").write_text(named["default"])
    if storage == "folder":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])


def give_tokenizer(adapter, base, adds_token=False, end="<|im_end|>"):
    """As another trainer saves it: without generation settings."""
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|extra|>"] * adds_token)
    tokenizer.save(str(adapter / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "chat_template": CHATML}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))


def tokens_by(tokenizer, record, template=None):
    return tokenizer.apply_chat_template(record["messages"], record.get("tools"), chat_template=template)["input_ids"]


def stops_of(folder):
    """What the generation settings say, or else the config."""
    kind = GenerationConfig if (folder / "generation_config.json").exists() else AutoConfig
    stops = kind.from_pretrained(folder).eos_token_id
    return stops if isinstance(stops, list) else [stops]


def assert_gives(export, expected, stop):
    """From transformers, from each place that holds a template, and from tokenizer.json alone."""
    tokenizer, rules = AutoTokenizer.from_pretrained(export), Tokenizer.from_file(str(export / "tokenizer.json"))
    inside = json.loads((export / "tokenizer_config.json").read_text()).get("chat_template")
    file = export / "chat_template.jinja"
    for record, tokens in zip(RECORDS, expected, strict=True):
        stored = [None, file.read_text() if file.exists() else None, inside]
        if isinstance(inside, list):
            stored[2] = {each["name"]: each["template"] for each in inside}[
                "tool_use" if "tools" in record else "default"
            ]
        assert [tokens_by(tokenizer, record, template) for template in stored] == [tokens] * 3
        assert (
            rules.encode(tokenizer.apply_chat_template(record["messages"], record.get("tools"), tokenize=False)).ids
            == tokens
        )
    assert stop in stops_of(export)
    if (export / "config.json").exists():
        in_config = AutoConfig.from_pretrained(export).eos_token_id
        assert stop in (in_config if isinstance(in_config, list) else [in_config])


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOKENIZER_DRAWS", 8))))
def test_any_route_exports_the_tokenizer_that_it_trained_with(commands, tmp_path, chat_folder, make_llama, seed):
    draw, route = random.Random(seed), ("finetune", "merge", "by hand", "convert")[seed % 4]
    base_stop = draw.choice([0, 501])
    make_llama(config={"vocab_size": 512, "eos_token_id": base_stop})
    store_templates(chat_folder, "base", draw.choice(STORAGES))
    kinds = ["bare", "template", "whole", "whole"] + [None, None] * (route != "merge")
    kind, adapter, source = None if route == "convert" else draw.choice(kinds), tmp_path / "adapter", chat_folder
    if kind:
        write_adapter(chat_folder, adapter)
    if kind == "template":
        (adapter / "chat_template.jinja").write_text(templates("adapter")["default"])
    if kind == "whole":
        give_tokenizer(adapter, chat_folder, adds_token=draw.random() < 0.7)
        store_templates(source := adapter, "adapter", draw.choice(STORAGES))

    (tmp_path / "chat.jsonl").write_text(json_lines(RECORDS))
    (tmp_path / "new.jinja").write_text(templates("new")["default"])
    changed = ("--chat-template", "new.jinja") * (draw.random() < 0.4)
    lora = ("--adapter", "adapter") if kind else ("--lora-rank", 2) * (draw.random() < 0.5)
    exports = [tmp_path / "run" / name for name in ("model", "adapter")[: 1 + bool(lora and seed % 2 == 0)]]
    if route == "finetune":
        commands.output(FINETUNE, "chat", "chat.jsonl", *ON_CPU, *lora, *changed, "--no-pack", "-x", 1, "-o", "run")
    elif route == "by hand":
        for_lora = lora if kind else ("--lora",) * bool(lora)
        commands.output(PREPARE, "chat.jsonl", "--tokenizer", "chat", *for_lora, *changed, "--out", "run/tokens")
        flags = [
            word for flag, path in zip(("--export", "--export-adapter"), exports, strict=False) for word in (flag, path)
        ]
        commands.train("-e", "chat", *lora, "-i", "run/tokens/train*.bin", *ONE_STEP, *flags)
    else:
        commands.output(*((MERGE, "adapter") if route == "merge" else (CONVERT, "chat")), "run/model")

    if route in ("merge", "convert"):
        template = templates("adapter")["default"] if kind == "template" else None
        expected = [tokens_by(AutoTokenizer.from_pretrained(source), record, template) for record in RECORDS]
        stop = 501 if kind == "whole" else base_stop
    else:
        rows = [
            row[: max(i for i, (_, counts) in enumerate(row) if counts) + 1]
            for row in read_rows(tmp_path / "run/tokens", "train")
        ]
        expected = [[token for token, _ in row] for row in rows]
        stop = expected[0][-2]  # A line end follows it.
        assert stop in (0, 501)
    for export in exports:
        assert_gives(export, expected, stop)


@pytest.fixture
def foreign(tmp_path, chat_folder, make_llama):
    """An adapter for a base model that stops on token 0, and has spare rows in its table."""
    make_llama(config={"vocab_size": 512, "eos_token_id": 0})
    write_adapter(chat_folder, tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapters_added_tokens_reach_every_export(commands, tmp_path, chat_folder, foreign, sample_file):
    give_tokenizer(foreign, chat_folder, adds_token=True, end="<|endoftext|>")
    commands.output("train_gpt", *MERGE_BY_HAND)
    (tmp_path / "story.txt").write_text(sample_file.read_text()[:2000])
    commands.output(FINETUNE, "adapter", "story.txt", *ON_CPU, "-t", 16, "-x", 1, "-g", 0, "-o", "run")
    # Without the adapter, only the text's folder knows of the token.
    commands.train("-e", "chat", "-i", "run/tokens/train*.bin", "-t", 16, *ONE_STEP, "--export", "full")
    commands.train("-e", "run", "-x", 0, "-t", 16, "-g", 0, "--export", "later")
    for export in ("merged", "run/model", "run/adapter", "full", "later"):
        assert AutoTokenizer.from_pretrained(tmp_path / export).encode("<|extra|>") == [502]


def test_added_tokens_that_only_the_settings_list_reach_tokenizer_json(commands, tmp_path, chat_folder, foreign):
    shutil.copy(chat_folder / "tokenizer_config.json", foreign)
    edit_json(
        foreign / "tokenizer_config.json", added_tokens_decoder={"502": {"content": "<|extra|>", "special": True}}
    )
    assert "has a tokenizer_config.json of its own, but not the rest" in commands.refusal("train_gpt", *MERGE_BY_HAND)
    commands.output(MERGE, "adapter", "merged")
    assert Tokenizer.from_file(str(tmp_path / "merged" / "tokenizer.json")).encode("<|extra|>").ids == [502]


def test_text_with_more_tokens_does_not_cost_a_model_its_template(
    commands, tmp_path, chat_folder, foreign, sample_file
):
    give_tokenizer(foreign, chat_folder, adds_token=True)
    edit_json(foreign / "tokenizer_config.json", chat_template="Another")
    commands.output(PREPARE, sample_file, "--tokenizer", "adapter", "--out", "text")
    words = ("train_gpt", "-e", "chat", "-i", "text/train*.bin", "-t", 8, *ONE_STEP, "--export", "export")
    assert "but not its chat template" in commands.refusal(*words)
    commands.output(*words, "--trust-data")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == CHATML


def test_an_adapter_without_a_template_keeps_that_of_its_base(commands, tmp_path, chat_folder, foreign):
    give_tokenizer(foreign, chat_folder, end="<|endoftext|>")
    edit_json(foreign / "tokenizer_config.json", chat_template=None)
    assert "lacks the model's chat template" in commands.refusal("train_gpt", *MERGE_BY_HAND)
    (foreign / "train_gpt_export.json").write_text("{}")  # Even one of ours may have lost files.
    commands.output(MERGE, "adapter", "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == CHATML


def test_nothing_is_written_beside_templates_that_would_hide_its_own(commands, tmp_path, foreign, sample_file):
    (tmp_path / "merged" / "additional_chat_templates").mkdir(parents=True)
    prepare = (PREPARE, sample_file, "--tokenizer", "chat", "--out", "merged")
    for words in (("train_gpt", *MERGE_BY_HAND), (CONVERT, "chat", "merged"), prepare):
        assert "additional_chat_templates" in commands.refusal(*words)


def test_a_merged_model_stops_where_its_adapter_does(commands, tmp_path, chat_folder, foreign):
    edit_json(chat_folder / "tokenizer_config.json", eos_token="<|im_end|>")  # Though the base does not stop there.
    give_tokenizer(foreign, chat_folder)
    refusal = commands.refusal("train_gpt", *MERGE_BY_HAND)
    assert 'ends its answers with "<|im_end|>", but has no generation_config.json' in refusal
    script, source, _, flag = refusal.split()[-4:]
    commands.output(script, source, "plain", flag)
    commands.output("train_gpt", *MERGE_BY_HAND, "--adapter", "plain")
    commands.output(MERGE, "adapter", "by_verb")
    assert stops_of(tmp_path / "merged") == stops_of(tmp_path / "by_verb") == [501, 0]


@pytest.mark.parametrize("storage", ["stale", "folder"])
def test_train_gpt_alone_exports_the_templates_that_transformers_reads(
    commands, tmp_path, chat_folder, make_llama, storage
):
    make_llama()
    store_templates(chat_folder, "base", storage)
    commands.train("-e", "chat", "-x", 0, "-g", 0, "--export", "export")
    tokenizer = AutoTokenizer.from_pretrained(chat_folder)
    assert_gives(tmp_path / "export", [tokens_by(tokenizer, record) for record in RECORDS], 501)


def test_a_new_template_replaces_the_one_inside_the_settings(run):
    run.rows([chat("a", "b")], "--chat-template", "plain")
    inside = json.loads((run.out / "tokenizer_config.json").read_text())["chat_template"]
    assert inside == (run.out / "chat_template.jinja").read_text() != CHATML


@pytest.mark.parametrize("storage", ["list", "folder"])
def test_every_template_is_kept_and_ends_answers_alike(commands, tmp_path, chat_folder, make_llama, run, storage):
    make_llama(config={"eos_token_id": 0})
    store_templates(chat_folder, "base", storage)
    expected = AutoTokenizer.from_pretrained(chat_folder).chat_template
    commands.output(CONVERT, "chat", "copy")
    assert AutoTokenizer.from_pretrained(tmp_path / "copy").chat_template == expected == templates("base")
    plain, with_tools = run.rows(RECORDS, "--lora")
    assert (plain[:6], with_tools[:16]) == ("base<|", "base with tools[")
    assert plain.endswith("<|endoftext|>\n»") and with_tools.endswith("<|endoftext|>\n»")
    assert AutoTokenizer.from_pretrained(run.out).chat_template.keys() == expected.keys()


def test_a_records_variables_reach_the_template(run):
    run.use_template("{{ 'think' if enable_thinking is not defined or enable_thinking else 'quick' }}" + CHATML)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert run.rows([chat("a", "b"), chat("a", "b") | off]) == [f"think{turn('a', 'b')}", f"quick{turn('a', 'b')}"]
    table = 'prompt,completion,chat_template_kwargs\na,b,"{""enable_thinking"": false}"\n'
    assert run.rows(table, name="chat.csv") == [f"quick{turn('a', 'b')}"]
    assert "left out" not in run.output
    assert "is not an object" in run.refusal([chat("a", "b") | {"chat_template_kwargs": "off"}])


def test_rows_whose_end_an_adapter_could_not_stop_on_are_refused(commands, run, foreign):
    words = ("train_gpt", "-e", "chat", "--lora-rank", 2, "-i", "out/train*.bin", *ONE_STEP)
    assert run.rows([chat("a", "b")]) == [turn("a", "b")]
    assert "data/prepare.py --lora --tokenizer" in commands.refusal(*words)
    assert run.rows([chat("a", "b")], "--lora") == [f"{asked('a')}«b<|endoftext|>\n»"]
    commands.output(*words, "-o", "run")

    # The same holds for new rows in a resume, where the advice names the checkpoint's tokenizer.
    run.rows([chat("a", "b")])
    words = ("train_gpt", "-o", "run", "--resume", "-x", 2, "--trust-data")
    advice = commands.refusal(*words).partition("data/prepare.py ")[2].split()[:-1]
    run.rows([chat("a", "b")], *advice, "--chat-template", "chat")
    commands.output(*words)


def test_the_tokens_do_not_depend_on_what_the_hubs_cache_holds(commands, tmp_path, chat_folder, make_llama):
    make_llama(config={"eos_token_id": 0})
    cached = in_hub_cache(commands, chat_folder, "some/model", "1" * 40)
    (tmp_path / "chat.jsonl").write_text(json_lines([chat("a", "b")]))
    words = (FINETUNE, "some/model", "chat.jsonl", *ON_CPU, "--plan")
    with_weights = commands.output(*words)
    (cached / "model.safetensors").unlink()
    assert with_weights.partition("records:")[0] == commands.output(*words).partition("records:")[0]
