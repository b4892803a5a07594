"""data/prepare.py on each layout of a conversation, in each container: all that mean the same give the same row."""

import csv
import io
import json
import random

import pytest
from prepared import PREPARE, asked, chat, json_lines, parquet, read_rows, turn

WORDS = ["the", "king", "21.5", "café", "🙂", '"so"', "a,b;c", "\n", "\t", "\\n", "{x}", "null", "007"]
MARKS = [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True}]


def uncounted(text):
    return text.replace("«", "").replace("»", "")


def random_conversation(rng, kind):
    """A "plain" one has only text, and all its answers count. In a "last" one, only the last answer counts."""

    def text():
        return " ".join(["So", *rng.choices(WORDS, k=rng.randrange(4)), "on."])

    def call():
        # The keys keep one order and one type each, as a column of Parquet needs.
        values = {"port": text(), "celsius": rng.randrange(99) + 0.5, "days": [1, 2], "how": {"fast": True}}
        return {"name": rng.choice(["tide", "heat"]), "arguments": dict(list(values.items())[: rng.randint(1, 4)])}

    def answer(**more):
        reasoning = text() if kind != "plain" and rng.random() < 0.3 else ""
        counts = kind == "plain" or (kind == "any" and rng.random() < 0.7)
        return {"role": "assistant", "text": "", "reasoning": reasoning, "calls": [], "counts": counts} | more

    turns = []
    for _ in range(rng.choice([1, 1, 2, 3, 12])):
        turns.append({"role": "user", "text": text()})
        if kind != "plain" and rng.random() < 0.4:
            turns += [answer(calls=[call() for _ in range(rng.randint(1, 2))]), {"role": "tool", "text": text()}]
        turns.append(answer(text=text()))
    turns[-1]["counts"] = True
    functions = [{"name": "tide", "description": text()}] if kind != "plain" and rng.random() < 0.5 else []
    return {"system": text() if rng.random() < 0.5 else "", "functions": functions, "turns": turns}


def thinking(turn):
    return f"<think>\n{turn['reasoning']}\n</think>\n\n" if turn.get("reasoning") else ""


def expected_row(conversation):
    """What our chatml should make of it."""

    def dumps(value):
        return json.dumps(value, ensure_ascii=False)

    tools = "".join("\n" + dumps(tool) for tool in tools_of(conversation))
    systems = filter(None, [tools and "Tools:" + tools, conversation["system"]])
    row = "".join(f"<|im_start|>system\n{system}<|im_end|>\n" for system in systems)
    for each in conversation["turns"]:
        calls = "\n".join(f"<tool_call>\n{dumps(call)}\n</tool_call>" for call in each.get("calls", []))
        body = f"{thinking(each)}{each['text']}{calls}<|im_end|>\n"
        row += f"<|im_start|>{each['role']}\n" + (f"«{body}»" if each.get("counts") else body)
    return row


def tools_of(conversation):
    return [{"type": "function", "function": function} for function in conversation["functions"]]


def messages_of(conversation, mark=None, arguments=dict):
    messages = [{"role": "system", "content": conversation["system"]}] if conversation["system"] else []
    for each in conversation["turns"]:
        message = {"role": each["role"], "content": each["text"] or None}
        if each["role"] == "assistant":
            functions = [call | {"arguments": arguments(call["arguments"])} for call in each["calls"]]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
            message |= {"reasoning_content": each["reasoning"]} | (mark if mark and not each["counts"] else {})
        messages.append(message)
    return messages


def as_messages(conversation, rng):
    return {"messages": messages_of(conversation, rng.choice(MARKS)), "tools": tools_of(conversation)}


def as_openai(conversation, rng):
    return {"messages": messages_of(conversation, MARKS[0], json.dumps), "functions": conversation["functions"]}


def as_sharegpt(conversation, rng):
    speakers = {"user": "human", "assistant": "gpt", "tool": "observation"}
    messages = []
    for each in conversation["turns"]:
        message = {"from": speakers[each["role"]], "value": thinking(each) + each["text"]}
        if calls := each.get("calls"):
            message = {"from": "function_call", "value": thinking(each) + json.dumps(calls if calls[1:] else calls[0])}
        messages.append(message | (rng.choice(MARKS) if each.get("counts") is False else {}))
    return {"conversations": messages, "system": conversation["system"], "tools": json.dumps(conversation["functions"])}


def as_completion(conversation, rng):
    *prompt, answer = messages_of(conversation)
    return {"prompt": prompt, "completion": [answer], "tools": tools_of(conversation), "label": True}


def as_pair(conversation, rng):
    record = as_completion(conversation, rng)
    record["chosen"], record["rejected"] = record.pop("completion"), [{"role": "assistant", "content": "Wrong."}]
    return record


def as_whole_pair(conversation, rng):
    record = as_pair(conversation, rng)
    prompt = record.pop("prompt")
    return record | {side: prompt + record[side] for side in ("chosen", "rejected")}


def as_alpaca(conversation, rng):
    *earlier, question, answer = (each["text"] for each in conversation["turns"])
    history = list(zip(earlier[::2], earlier[1::2], strict=True))
    return {"system": conversation["system"], "history": history, "instruction": question, "output": answer}


def as_csv(records):
    file = io.StringIO()
    writer = csv.DictWriter(file, records[0])
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in records)
    return file.getvalue()


LAYOUTS = {
    "any": [as_messages, as_openai, as_sharegpt],
    "last": [as_messages, as_sharegpt, as_completion, as_pair, as_whole_pair],
    "plain": [as_messages, as_alpaca],
}
CONTAINERS = {
    "a.jsonl": json_lines,
    "a.json": lambda records: json.dumps(records, indent=1),
    "a.parquet": lambda records: parquet(**{key: [record[key] for record in records] for key in records[0]}),
    "a.csv": as_csv,
}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_random_conversations_give_the_same_tokens_mask_and_split_in_every_form(run, kind):
    rng = random.Random(kind)
    conversations = [random_conversation(rng, kind) for _ in range(20)]
    first = None
    for layout in LAYOUTS[kind]:
        for name, container in CONTAINERS.items():
            records = [layout(conversation, rng) for conversation in conversations]
            rows = run.rows(container(records), "--chat-template", "chatml", name=name)
            assert sorted(rows + run.split("val")) == sorted(map(expected_row, conversations)), (layout, name)
            files = [read_rows(run.out, split) for split in ("train", "val")]
            first = first or files
            assert files == first, (layout, name)


def test_plain_prints_all_of_a_conversation(run):
    call = {"function": {"name": "tide", "arguments": {"port": "Oban"}}}
    messages = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "Wait.", "thinking": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": {"metres": 2}},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, {"type": "text", "value": "Two."}]},
    ]
    assert run.rows([{"messages": messages, "tools": [{"name": "tide"}]}], "--chat-template", "plain") == [
        'Tools:\n{"type": "function", "function": {"name": "tide"}}\n\nUser: Tide?\n\n'
        'Assistant:« <think>\nAsk.\n</think>\n\nWait.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n'
        '</tool_call><|endoftext|>»Tool: {"metres": 2}\n\nAssistant:« <think>\nSo.\n</think>\n\nTwo.<|endoftext|>»'
    ]


QUESTION, GOOD = chat("2+2?", "four")["messages"]
BAD = GOOD | {"content": "five"}
PAIRS = {
    "texts": {"prompt": "2+2?", "chosen": "four", "rejected": "five"},
    "orca": {"system": "", "question": "2+2?", "chosen": "four", "rejected": "five"},
    "alpaca": {"instruction": "2+2?", "input": "", "output": "five", "chosen": "four", "rejected": "five"},
    "sharegpt": {"conversations": [QUESTION], "chosen": {"from": "gpt", "value": "four"}, "rejected": BAD},
    "repeated": {
        "prompt": "2+2?",
        "messages": [QUESTION, BAD],
        "chosen": [QUESTION, GOOD],
        "rejected": [QUESTION, BAD],
    },
    "openai": {"input": {"messages": [QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


def test_of_a_preference_pair_only_the_chosen_answer_counts(run):
    assert run.rows(PAIRS.values()) == [turn("2+2?", "four")] * len(PAIRS)
    assert "6 with a preference pair: only the chosen answer counts" in run.output


def test_a_chosen_side_of_several_turns_follows_its_prompt(run):
    record = {"prompt": "2+2?", "chosen": [GOOD, QUESTION, GOOD], "rejected": [BAD]}
    assert run.rows([record]) == [turn("2+2?", "four") * 2]


def test_half_a_surrogate_pair_is_mended_in_json_within_a_text_too(run):
    assert run.rows([{"messages": json.dumps(chat("a", "b\ud83d")["messages"])}]) == [turn("a", "b\ufffd")]


def test_an_answer_that_is_labelled_false_is_dropped(run):
    records = [{"prompt": "2+2?", "completion": text, "label": text == "four"} for text in ("five", "four")]
    for name, data in {"a.jsonl": records, "a.csv": "prompt,completion,label\n2+2?,five,FALSE\n2+2?,four,TRUE"}.items():
        assert run.rows(data, name=name) == [turn("2+2?", "four")]
        assert "1 dropped for the label false" in run.output
    records = [chat("a", "b") | {"label": False}, chat("a", "c") | {"label": 0}, chat("a", "d") | {"label": "sport"}]
    assert run.rows(records) == [turn("a", "c"), turn("a", "d")]


def test_answers_within_a_prompt_do_not_count(run):
    record = {"prompt": chat("2+2?", "five", "Again")["messages"], "completion": [GOOD]}
    assert run.rows([record]) == [uncounted(turn("2+2?", "five")) + turn("Again", "four")]


def test_a_greeting_after_a_system_message_does_not_count(run):
    system, *rest = chat("Hi", "Hello", system="Be kind.")["messages"]
    opening = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>assistant\nWelcome<|im_end|>\n"
    record = {"messages": [system, {"role": "assistant", "content": "Welcome"}, *rest]}
    assert run.rows([record]) == [opening + turn("Hi", "Hello")]


def test_each_way_to_leave_an_answer_out(run):
    kept = [{"weight": 1}, {"train": True}, {"masked": False}]
    records = [{"messages": [QUESTION, BAD | mark, QUESTION, GOOD]} for mark in MARKS + kept]
    five, four = turn("2+2?", "five"), turn("2+2?", "four")
    assert run.rows(records) == [uncounted(five) + four] * len(MARKS) + [five + four] * len(kept)
    assert 'has a "train" that is neither' in run.refusal([{"messages": [QUESTION, BAD | {"train": "no"}]}])


def test_an_empty_answer_is_not_learned(run):
    assert run.rows([chat("a", " "), chat("a", "", "b", "c")]) == [asked("a") + "<|im_end|>\n" + turn("b", "c")]
    assert "1 have no answer" in run.output


def test_every_text_of_a_record_is_read(run):
    records = [
        {"instruction": "Sum up", "context": "A tale.", "output": "Short."},
        {"instruction": "Sum up", "context": "A tale.", "response": "Short."},
        chat([{"type": "text", "value": "Sum up\n\n"}, {"type": "text", "text": "A tale."}], "Short."),
    ]
    assert run.rows(records) == [turn("Sum up\n\nA tale.", "Short.")] * 3
    both = chat("a", "b", system="Two.") | {"system": "One."}
    assert run.rows([both]) == ["<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n" + turn("a", "b")]


def test_a_data_set_fills_no_gaps_with_nulls(run, tmp_path):
    def record(arguments):
        return [QUESTION, {"role": "assistant", "function_call": {"name": "f", "arguments": arguments}}]

    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.parquet").write_bytes(parquet(messages=[record({"a": 1}), record({"b": 2})]))
    run.commands.output(PREPARE, "--dataset", "set", "--tokenizer", "chat", "--chat-template", "chatml", "--out", "out")
    calls = [f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>' for text in ('{"a": 1}', '{"b": 2}')]
    assert run.split("train") == [turn("2+2?", call) for call in calls]
