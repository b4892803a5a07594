"""data/prepare.py with the chat templates of published models, which the trl package ships."""

import json
import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
from prepared import Chat, chat, edit_json, parquet
from tokenizers import Tokenizer
from transformers import AutoTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = r"qwen|llama\d|mistral|deepseek|smollm|phi|cohere|olmo3_instruct|gemma3?$|gptoss"
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if re.match(FAMILIES, p.stem) and "_training" not in p.stem)
DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"
ENDS = ["<|eot_id|>", "<|end|>", "<|return|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>", DEEPSEEK_END]
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Its height.", "parameters": {"properties": {}}}}
]


class RealChat(Chat):
    def use(self, name):
        self.use_template((FOLDER / f"{name}.jinja").read_text())
        return self

    def counted(self, records, **options):
        """For each row, its stretches of text that count."""
        return [re.findall("«(.*?)»", row, re.DOTALL) for row in self.rows(records, **options)]

    def theirs(self, messages, **options):
        """transformers' text. The folder is the one that an export takes its tokenizer from."""
        tokenizer = AutoTokenizer.from_pretrained(self.out)
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.fixture
def real(commands, chat_folder, monkeypatch):
    tokenizer = Tokenizer.from_file(str(chat_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>", *ENDS])
    tokenizer.save(str(chat_folder / "tokenizer.json"))
    edit_json(chat_folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2024, 7, 26)))
    return RealChat(commands, chat_folder)


def calling(arguments, name="tide", content=""):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": content, "tool_calls": [call]}]


def test_the_families_are_all_there():
    assert {"qwen2_5", "qwen3", "llama3_1", "mistral", "deepseek_r1_distill", "smollm2"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("answers", [2, 10])  # Many answers are found in another way than few.
def test_each_answer_follows_the_prompt_that_transformers_gives(real, name, answers):
    messages = chat(*(f"{kind} {i}." for i in range(answers) for kind in ("Question", "Answer")))["messages"]
    rows = real.use(name).rows([{"messages": messages}])
    found = [(row[: match.start()], match[1]) for row in rows for match in re.finditer("«(.*?)»", row, re.DOTALL)]
    assert len(found) == answers
    tokenizer = AutoTokenizer.from_pretrained(real.out)
    for i, (before, answer) in enumerate(found):
        before = re.sub("[«»]", "", before)
        prompt = tokenizer.apply_chat_template(messages[: 2 * i + 1], add_generation_prompt=True, tokenize=False)
        through = tokenizer.apply_chat_template(messages[: 2 * i + 2], tokenize=False)
        assert before == prompt
        assert f"Answer {i}." in answer
        assert tokenizer.eos_token in answer
        if prompt.endswith("<think>\n") and "<think>" not in through:  # DeepSeek-R1's answer must close this.
            through = prompt + "\n</think>\n\n" + through[len(prompt) - len("<think>\n") :]
        assert before + answer == through


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2", "mistral_medium_3_5"])
def test_tools_are_rendered_as_in_transformers_and_arguments_are_encoded_once(real, name):
    result = [{"role": "tool", "tool_call_id": "abcdefghi", "content": "2 m"}, {"role": "assistant", "content": "Two."}]
    messages = calling({"port": "Oban"}) + result
    as_text = calling('{"port": "Oban"}', content=None) + result
    rows = real.use(name).rows([{"messages": each, "tools": TOOLS} for each in (messages, as_text)])
    assert rows[: len(rows) // 2] == rows[len(rows) // 2 :]
    assert re.sub("[«»]", "", rows[-1]) == real.theirs(messages, tools=TOOLS)
    assert "Oban" in re.search("«(.*?)»", rows[0], re.DOTALL)[1]


def test_deepseek_gets_arguments_as_the_text_that_it_wants(real):
    (row,) = real.use("deepseekv3_v2").rows([{"messages": calling({"port": "Oban"})}])
    assert re.sub("[«»]", "", row) == real.theirs(calling('{"port": "Oban"}'))


def qwen_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call><|im_end|>\n'


def test_a_decimal_number_in_a_json_array(real):
    data = json.dumps([{"messages": calling({"celsius": 21.5}, "heat")}])
    assert real.use("qwen2_5").counted(data, name="a.json") == [[qwen_call("heat", '{"celsius": 21.5}')]]


def test_parquet_rows_keep_only_their_own_keys(real):
    data = parquet(messages=[calling({"celsius": 21}, "heat"), calling({"percent": 40}, "dim")])
    expected = [[qwen_call("heat", '{"celsius": 21}')], [qwen_call("dim", '{"percent": 40}')]]
    assert real.use("qwen2_5").counted(data, name="a.parquet") == expected


def test_older_ways_to_write_a_call(real):
    call = {"name": "tide", "arguments": {"port": "Oban"}}
    turns = {"human": "Tide?", "function_call": json.dumps(call), "observation": "2 m", "gpt": "Two."}
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    openai = chat("Tide?", None, "2 m", "Two.")
    openai["messages"][1]["function_call"] = call | {"arguments": '{"port": "Oban"}'}
    openai["messages"][2] |= {"role": "function", "name": "tide"}
    expected = [qwen_call("tide", '{"port": "Oban"}'), "Two.<|im_end|>\n"]
    assert real.use("qwen2_5").counted([sharegpt, openai]) == [expected] * 2
    assert all("<tool_response>\n2 m\n" in row for row in real.split("train"))


@pytest.mark.parametrize(("name", "end"), [("llama3_1", "<|eot_id|>"), ("mistral_medium_3_5", "</s>")])
def test_an_empty_list_of_calls_is_no_call(real, name, end):
    record = chat("Hi", "Hello")
    record["messages"][1]["tool_calls"] = []
    assert real.use(name).counted([record]) == [["Hello" + end]]


THINKER = {"messages": [*chat("2+2?")["messages"], {"role": "assistant", "content": "4", "reasoning_content": "Add."}]}


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseek_r1_distill_v2", "qwen3"])
def test_reasoning_counts_in_its_own_answer_and_is_left_out_of_later_prompts(real, name):
    tagged = chat("2+2?", "<think>\nAdd.\n</think>\n\n4", "And 3+3?", "<think>\nAgain.\n</think>\n\n6")
    by_key, first, second = real.use(name).rows([THINKER, tagged])
    end = "<|im_end|>\n" if name == "qwen3" else DEEPSEEK_END
    opening = "<think>\n«" if name == "deepseek_r1_distill" else "«<think>\n"
    assert first == by_key
    assert first.endswith(f"{opening}Add.\n</think>\n\n4{end}»")
    assert second.endswith(f"{opening}Again.\n</think>\n\n6{end}»")
    assert second.partition("«")[0] == real.theirs(tagged["messages"][:3], add_generation_prompt=True)


def test_tags_in_an_answer_stay_as_written_where_the_template_prints_them(real):
    assert real.use("qwen2_5").counted([chat("a", "<think>b </think> c")]) == [["<think>b </think> c<|im_end|>\n"]]


@pytest.mark.parametrize(
    ("name", "record", "field"),
    [
        *(
            (name, {"messages": calling({"port": "Oban"})}, '"tool_calls" of message 2')
            for name in ("smollm2", "llama3")
        ),
        *((name, chat("a", "b") | {"tools": TOOLS}, '"tools"') for name in ("smollm2", "llama3", "mistral")),
        *((name, THINKER, '"reasoning_content") of message 2') for name in ("smollm2", "llama3", "qwen2_5")),
        ("llama3_1", {"messages": calling({}, content="Wait.")}, "the text of message 2"),
        (
            "phi4",
            {"messages": [*chat("a", "b")["messages"], {"role": "tool", "content": "c"}, THINKER["messages"][1]]},
            "the text of message 3",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_and_the_advice_works(real, name, record, field):
    refusal = real.use(name).refusal([chat("a", "b"), record])
    assert "chat.jsonl, line 2: the chat template leaves out" in refusal
    assert field in refusal
    assert not real.out.exists()
    assert len(real.rows([record], *re.search(r"--chat-template \w+", refusal)[0].split())) == 1
