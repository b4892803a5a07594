"""Columns that become a question and its answer, and columns that are left out."""

import pytest
from prepared import PREPARE, json_lines, parquet, turn
from test_finetune import FINETUNE, ON_CPU

PAIR = ("--prompt-field", "request", "--answer-field", "code")
RECORDS = [{"id": "a", "request": "Where is it, then?", "code": 3}, {"id": "b", "request": "Stop.", "code": 0}]
FORMS = {
    "plain.csv": 'id,request,code\na,"Where is it, then?",3\nb,Stop.,0\n',
    "excel.txt": "Our requests\r\n\r\nid;Request; Code \r\na;Where is it, then?;3\r\n;;\r\nb;Stop.;0\r\n",
    "lines.jsonl": json_lines(RECORDS),
    "columns.parquet": parquet(**{key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_two_columns_are_a_question_and_its_answer(run, name):
    assert run.rows(FORMS[name], *PAIR, name=name) == [turn("Where is it, then?", "3"), turn("Stop.", "0")]
    assert 'columns left out: "id"\n' in run.output


def test_an_answer_may_be_any_json_and_other_columns_mean_nothing(run):
    records = [
        {"request": "One", "code": {"ok": True, "from": "café"}, "label": False, "prompt": "Not this."},
        {"request": "Two", "code": None},
        {"request": "Three", "code": False},
    ]
    assert run.rows(records, *PAIR) == [turn("One", '{"ok": true, "from": "café"}'), turn("Three", "false")]
    assert "3 read" in run.output
    assert 'columns left out: "label", "prompt"\n' in run.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (PAIR[:2], "go together"),
        ((*PAIR[:3], "Request"), "a column of its own"),
        ((*PAIR, "--field", "id"), "Leave out --field"),
        ((*PAIR[:3], "answer"), 'line 1 has no "answer", only ["id", "request", "code"]'),
        ((), "--prompt-field and --answer-field"),
    ],
)
def test_columns_that_cannot_be_used_are_refused(run, words, message):
    assert message in run.refusal(RECORDS, *words)


def test_a_column_of_another_layout_is_left_out(run):
    run.rows([{"prompt": "Hi", "completion": "Hello", "context": "Unused", "system": "Used"}])
    assert 'columns left out: "context"\n' in run.output


def test_a_document_is_shown_and_any_records_other_columns_are_named(commands, tmp_path, flags):
    records = [{"id": 1, "Text": "Once\x1b[2J more."}, {"Text": "Twice.", "category": "count", "": 1}]
    (tmp_path / "a.jsonl").write_text(json_lines(records))
    output = commands.output(PREPARE, "a.jsonl", *flags, "--val-tokens", 0)
    assert output.startswith("The first document:\n<|endoftext|>Once\\x1b[2J more.\n\n")
    assert 'columns left out: "id", "category"\n' in output

    (tmp_path / "a.jsonl").write_text(json_lines({"text": "word " * 9999, str(number): 0} for number in range(30)))
    output = commands.output(PREPARE, "a.jsonl", *flags)
    assert " [...]\n" in output
    assert '"11", and more\n' in output
    assert len(output) < 600


def test_finetune_does_not_drop_a_label_unasked(commands, tmp_path, make_llama):
    make_llama()
    rows = "".join(f"Request number {number} is here.,{number % 3}\n" for number in range(20))
    (tmp_path / "requests.csv").write_text("text,Category\n" + rows)
    words = (FINETUNE, "chat", "requests.csv", *ON_CPU, "--plan")
    refusal = commands.refusal(*words)
    assert "--prompt-field text --answer-field Category." in refusal
    assert "--field text" in refusal
    assert "[[0<|im_end|>" in commands.output(*words, "--prompt-field", "text", "--answer-field", "Category")
    assert 'columns left out: "Category"' in commands.output(*words, "--field", "text", "-t", 16)

    (tmp_path / "requests.csv").write_text("text,url\n" + rows)
    assert 'columns left out: "url"' in commands.output(*words, "-t", 16)


def test_a_text_that_spells_out_a_conversation_has_its_answer_already(prepare, tokens_of):
    record = {"instruction": "Add", "output": "3", "text": "Add: 3"}
    assert prepare(json_lines([record]), "--refuse-labels") == tokens_of("Add: 3")
