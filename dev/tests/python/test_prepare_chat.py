"""data/prepare.py on conversations: a row holds the template's text, and only the assistant's part counts."""

import json

import pytest
from conftest import CHATML
from prepared import asked, chat, edit_json, parquet, read_all, read_rows, turn

SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
MESSAGES = chat("Add\n\n1, 2", "3 🙂", system="Be brief.")["messages"]
SHAREGPT = [{"from": who, "value": m["content"]} for who, m in zip(("system", "human", "gpt"), MESSAGES, strict=True)]
ALPACA = {"system": "Be brief.", "instruction": "Add", "input": "1, 2", "output": "3 🙂"}
LAYOUTS = {
    "messages.jsonl": [{"id": 1, "messages": MESSAGES}],
    "sharegpt.jsonl": [{"conversations": SHAREGPT}],
    "strings.jsonl": [{"system": "Be brief.", "prompt": "Add\n\n1, 2", "completion": "3 🙂"}],
    "lists.jsonl": [{"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}],
    "alpaca.jsonl": [ALPACA],
    "parts.jsonl": [{"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]}],
    "capitals.jsonl": [{"Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in MESSAGES]}],
    "alpaca.json": json.dumps([ALPACA], indent=2).encode("utf-16"),
    "messages.parquet": parquet(prompt=["ignored"], messages=[MESSAGES]),
    "excel.csv": 'System;Prompt;Completion\r\nBe brief.;"Add\n\n1, 2";3 🙂\r\n'.encode("utf-8-sig"),
    "json-in-a-cell.csv": 'id,messages\n1,"' + json.dumps(MESSAGES).replace('"', '""') + '"\n',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_row(run, name):
    assert run.rows(LAYOUTS[name], name=name) == [SYSTEM + turn("Add\n\n1, 2", "3 🙂")]


def test_rows_have_transformers_tokens_and_follow_the_span_rule(run, chat_folder):
    from transformers import AutoTokenizer

    def tokens(messages, **options):
        return AutoTokenizer.from_pretrained(chat_folder).apply_chat_template(messages, **options)["input_ids"]

    messages = chat("Who is there?", "The king.", "And?", "The queen.", "Thanks.", system="Be brief.")["messages"]
    expected = [(token, False) for token in tokens(messages)]
    for i in (2, 4):
        for position in range(len(tokens(messages[:i], add_generation_prompt=True)), len(tokens(messages[: i + 1]))):
            expected[position] = (expected[position][0], True)
    run.rows([{"messages": messages}], "--seq-len", 99)
    assert read_rows(run.out, "train") == [expected + [(0, False)] * (100 - len(expected))]


def test_a_token_that_joins_the_prompt_to_the_answer_counts(run):
    run.use_template(
        "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert len(run.tokenizer.encode(" the").ids) == 1
    # The end of the turn is the padding's token too, and counts all the same.
    assert run.rows([chat("Q", "the end")]) == ["user: Q<|endoftext|>assistant:« the end<|endoftext|>»"]


def test_answers_that_do_not_count(run):
    messages = [{"role": "assistant", "content": "Hi"}, *chat("a", "wrong", "b", "right")["messages"]]
    messages[2]["weight"] = 0
    opening = "<|im_start|>assistant\nHi<|im_end|>\n" + asked("a") + "wrong<|im_end|>\n"
    assert run.rows([{"messages": messages}]) == [opening + turn("b", "right")]


def test_alpaca_with_a_history(run):
    record = {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}
    assert run.rows([record]) == [turn("a", "b") + turn("c", "d")]


def test_a_template_that_drops_earlier_thinking_gives_an_example_for_each_answer(run):
    run.use_template(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    rows = run.rows([chat("a", "<think>x</think>b", "c", "<think>y</think>d", "e")])
    assert rows == [turn("a", "<think>x</think>b"), asked("a") + "b<|im_end|>\n" + turn("c", "<think>y</think>d")]
    assert "1 became an example for each answer" in run.output


def test_a_template_that_moves_the_system_text_trains_on_what_a_chat_shows(run):
    run.use_template(
        "{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    assert run.rows([chat("a", "b", "c", "d", system="S"), chat("a", "b", "c", "d")]) == [
        "[INST] S a[/INST]« b<|endoftext|>»",
        "[INST] a[/INST] b<|endoftext|>[INST] S c[/INST]« d<|endoftext|>»",
        "[INST] a[/INST]« b<|endoftext|>»[INST] c[/INST]« d<|endoftext|>»",
    ]


def test_the_date_is_fixed(run):
    turns = "{% for m in messages %} {{ m.content + eos_token }}{% endfor %}"
    run.use_template("{{ date_string }}, {{ strftime_now('%Y-%m-%d') }}" + turns)
    assert run.rows([chat("a", "b")]) == ["26 Jul 2024, 2024-07-26 a<|endoftext|>« b<|endoftext|>»"]


def test_a_model_without_a_template_is_given_one(run, tmp_path, chat_folder):
    template = json.loads((chat_folder / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig")
    run.rows([chat("a", "b")], "--out", "lender")
    run.use_template(None)
    (chat_folder / "generation_config.json").write_text('{"eos_token_id": 0, "top_k": 5, "_from_model_config": true}')
    assert "Add --chat-template chatml" in run.refusal([chat("a", "b")])
    for choice in ("chatml", "mine.jinja", "lender"):
        assert run.rows([chat("a", "b")], "--chat-template", choice) == [turn("a", "b")]
        assert json.loads((run.out / "generation_config.json").read_text()) == {"eos_token_id": [501, 0], "top_k": 5}
        assert choice == "chatml" or (run.out / "chat_template.jinja").read_text() == template

    assert run.rows([chat("a", "b")], "--chat-template", "plain") == ["User: a\n\nAssistant:« b<|endoftext|>»"]
    assert (run.out / "generation_config.json").read_bytes() == (chat_folder / "generation_config.json").read_bytes()


def test_the_report_counts_what_was_cut_and_dropped(run):
    long = "~" * 99
    records = [chat("a", "b\x1b"), chat("a", "c", "d", long), chat("a", long), chat("a"), {"messages": None}]
    assert run.rows(records, "--seq-len", 40) == [turn("a", "b\x1b"), turn("a", "c")]
    assert "records: 5 read, 1 cut, 3 dropped" in run.output
    assert "2 have no answer, and 1 have none within 40 tokens. The first is chat.jsonl, line 3." in run.output
    assert "whole answers that fit in 40 tokens. The first is chat.jsonl, line 2." in run.output
    tokens = 2 * len(run.tokenizer.encode(asked("a")).ids) + 7
    assert f"counted: 7 of {tokens} tokens ({7 / tokens:.1%})" in run.output
    assert asked("a") + "[[b\\x1b<|im_end|>\n]]" in run.output

    run.rows(records, "--seq-len", run.output.split("--seq-len ")[1].split()[0])
    assert "5 read, 0 cut, 2 dropped" in run.output


def test_the_example_is_shown_in_any_locale(run):
    run.commands.environment["PYTHONIOENCODING"] = "ascii"
    assert run.rows([chat("a", "café")]) == [turn("a", "café")]
    assert "[[caf\\xe9<|im_end|>" in run.output


@pytest.mark.parametrize("words", [(), ("--pack",)])
def test_a_long_conversation_is_whole_up_to_the_context(run, chat_folder, words):
    records = [chat("a", "~" * 3000), chat("a", "b", "c", "~" * 3000)]
    edit_json(chat_folder / "config.json", model_type="llama", max_position_embeddings=8192)
    assert run.rows(records, *words) == [turn("a", "~" * 3000), turn("a", "b") + turn("c", "~" * 3000)]
    longest = max(i for i, (_, counts) in enumerate(read_rows(run.out, "train")[1]) if counts)
    assert json.loads((run.out / "prepared.json").read_text())["seq_len"] == -(-longest // 8) * 8

    for limit in ({"max_position_embeddings": 2500}, {"model_type": "mistral", "sliding_window": 2400}):
        edit_json(chat_folder / "config.json", **limit)
        assert run.rows(records, *words) == [turn("a", "b")]
        assert "2 read, 1 cut, 1 dropped" in run.output
    assert "fit in 2,400 tokens" in run.output


def test_examples_for_each_answer_are_cut_at_a_whole_turn_too(run):
    run.use_template(CHATML.replace("m.content", "('!' if loop.last and m.role == 'assistant' else '') + m.content"))
    rows = run.rows([chat(*"ab" * 30)], "--seq-len", 50)
    assert rows == [turn("a", "!b"), asked("a") + "b<|im_end|>\n" + turn("a", "!b")]
    assert len(run.rows([chat(*"ab" * 30)], "--seq-len", run.output.split("--seq-len ")[1].split()[0])) == 30


def test_many_turns_are_not_rendered_once_for_each_answer(run):
    """Only excerpts may be rendered with the generation prompt, which is what keeps the time linear."""
    run.use_template("{{ raise_exception('quadratic') if add_generation_prompt and messages | length > 5 }}" + CHATML)
    texts = [f"text {number}" for number in range(1000)]
    record = chat(*texts, system="Be brief.")
    record["messages"][4]["weight"] = 0
    turns = [turn(question, answer) for question, answer in zip(texts[::2], texts[1::2], strict=True)]
    turns[1] = turns[1].replace("«", "").replace("»", "")
    assert run.rows([record]) == [SYSTEM + "".join(turns)]


def test_a_template_that_numbers_its_turns_gets_the_right_answers(run):
    run.use_template("{% for m in messages %}{{ loop.index }}{{ m.content + eos_token }}{% endfor %}")
    expected = "".join(f"{i}a<|endoftext|>«{i + 1}b<|endoftext|>»" for i in range(1, 24, 2))
    assert run.rows([chat(*"ab" * 12)]) == [expected]


def test_a_conversation_past_the_limit_is_refused_by_its_line(run):
    refusal = run.refusal([chat("a", "b"), chat("a", "é" * 2_500_000)])
    assert "chat.jsonl, line 2 is a conversation of 5,000,0" in refusal
    assert "the limit is 5,000,000" in refusal


def test_records_with_a_text_are_documents_unless_asked(run, commands, tokens_of):
    records = [{"instruction": "a", "output": "b", "text": "c"}]
    assert "add --chat" in commands.finish(*run.words(records, "a.jsonl"))[1]
    assert read_all(run.out) == tokens_of("c")
    commands.finish(*run.words([{"instruction": "a", "output": "b"}], "a.jsonl"), "--field", "output")
    assert read_all(run.out) == tokens_of("b")
    assert run.rows(records, "--chat") == [turn("a", "b")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "line 2 is not a conversation"),
        ({"messages": "Hi"}, 'line 2: "messages" is text, not a JSON list'),
        ({"messages": ["Hi"]}, 'line 2: message 1 of "messages" is not an object'),
        (
            {"messages": [{"role": "narrator", "content": "a"}]},
            'line 2: message 1 of "messages" has the role "narrator"',
        ),
        (chat("a", [{"type": "image_url"}]), 'line 2: message 2 of "messages": its content has a part of type "image'),
        ({"prompt": "a", "completion": "b", "label": 0}, 'line 2 has "label": 0, which may mark a bad answer'),
        ({"chosen": "Human: a Assistant: b", "rejected": "c"}, 'line 2 has "chosen", but no question'),
        (chat("a", None), 'line 2: message 2 of "messages": its content is missing or null'),
        ({"prompt": "a", "completion": 4}, 'line 2: "completion" is of type int'),
        (chat("a", "b", system="S"), "line 2: the chat template fails with: No system role"),
    ],
)
def test_a_bad_record_is_named_by_its_line(run, record, message):
    run.use_template(
        "{% for m in messages %}{{ raise_exception('No system role') if m.role == 'system' }}"
        "{{ m.content + eos_token }}{% endfor %}"
    )
    assert f"chat.jsonl, {message}" in run.refusal([chat("a", "b"), record])
    assert not run.out.exists()


def test_nothing_to_learn_from(run):
    assert "has an assistant's answer" in run.refusal([chat("a")])
    assert "no answer in chat.jsonl ends within 4 tokens" in run.refusal([chat("a", "b")], "--seq-len", 4)
    assert "missing.jinja does not exist" in run.refusal([chat("a", "b")], "--chat-template", "missing.jinja")
    run.use_template("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{{ '?' if add_generation_prompt }}")
    assert "does not continue its generation prompt" in run.refusal([chat("a", "b")])
