"""Scores a model on conversations or on text, and another model beside it. It runs on transformers.

  loss             the mean over the answers' tokens, as in train_gpt; on text, over all tokens
  token accuracy   the share of those tokens that the model ranks first
  exact match      the share of conversations whose last answer it writes exactly, when it writes greedily
  stop rate        the share of those answers that it ends by itself

examples:
  %(prog)s runs/tuned/model test.jsonl --against HuggingFaceTB/SmolLM2-135M-Instruct
  %(prog)s runs/tuned/adapter faq.csv --prompt-field q --answer-field a --json
"""

import argparse
import json
import tempfile
from pathlib import Path

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import inputs, reading_flags
from train_gpt_tools.models import loading, scoring
from train_gpt_tools.models.evaluate_inputs import Contender, Test, make_tests, open_contender
from train_gpt_tools.runs.launch import run_verb

ROWS = {"loss": ".4f", "token_accuracy": ".1%", "exact_match": ".1%", "stop_rate": ".1%"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face folder, a name on the hub, an llm.c model or a PEFT adapter")
    add("data", metavar="DATA", nargs="+", help="a file, a folder or a glob that finetune reads, or token files")
    add("--against", metavar="OTHER", help="another model to score beside it, such as the one that it was tuned from")
    add("--adapter", metavar="NAME|FOLDER", help="a PEFT adapter to lay over MODEL")
    add("--against-adapter", metavar="NAME|FOLDER", help="one to lay over OTHER")
    add("--out", "-o", metavar="FILE", type=Path, default=Path("runs/answers.jsonl"), help="(runs/answers.jsonl)")
    add("--json", action="store_true", help="print only the figures, as JSON")
    add("--limit", metavar="N", type=int, help="score only the first N conversations, or windows of text")
    add("--max-tokens", metavar="N", type=int, help="the most in one answer (200, or twice the expected one's)")
    add("--seq-len", metavar="T", type=int, help="the longest sequence (the context; on text at most 1024)")
    add("--chat-template", metavar="SOURCE", help="for both models: chatml, plain, a Jinja file, or a model's")
    add("--tokenizer", metavar="NAME|FOLDER", help="for a model that has none of its own")
    reading_flags.add_to(parser)
    arguments = parser.parse_intermixed_args()
    for flag in ("limit", "max_tokens", "seq_len"):
        if (value := getattr(arguments, flag)) is not None and not 0 < value < 2**31:
            raise BadInput(f"--{flag.replace('_', '-')} must be from 1 to {2**31 - 1}.")
    if arguments.against_adapter and not arguments.against:
        raise BadInput("--against-adapter goes with its base as --against.")
    reading_flags.settle(arguments)
    return arguments


def open_contenders(arguments: argparse.Namespace, scratch: Path) -> list[Contender]:
    contenders: list[Contender] = []
    lender: tuple[str, str | None] | None = (arguments.tokenizer, None) if arguments.tokenizer else None
    for name, adapter in ((arguments.model, arguments.adapter), (arguments.against, arguments.against_adapter)):
        if name is None:
            continue
        model = name
        if Path(name).is_file():  # transformers cannot read an llm.c model file.
            model = str(scratch / str(len(contenders)))
            run_verb("convert", ["--", name, model])
        contenders.append(open_contender(adapter or name, model, adapter, lender))
        loading.require_model(contenders[-1].named)
        lender = lender or contenders[0].tokenizer_from
    return contenders


def check_out(out: Path) -> None:
    """Only earlier answers are replaced, so that a slip of the hand costs no data."""
    if out.is_dir():
        raise BadInput(f"--out {out} is a folder. Name a file for the answers.")
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(start := b'{"record": ')) not in (start, b""):
                raise BadInput(f"--out {out} exists, and does not hold earlier answers. Name another file.")
    out.parent.mkdir(parents=True, exist_ok=True)


def score(contender: Contender, test: Test, most_tokens: int | None) -> scoring.Score:
    """The model's memory is free again when this returns."""
    model = loading.load_model(contender.named)
    result = scoring.score_tokens(model, test.records)
    if test.end_of_turn is not None:
        result.replies = scoring.replies_to(model, test.records, test.vocabulary, test.end_of_turn, most_tokens)
    return result


def write_answers(out: Path, places: list[str], scores: list[scoring.Score]) -> None:
    def written(reply: scoring.Reply) -> dict[str, object]:
        return {"answer": reply.answer, "exact": reply.is_exact(), "stopped": reply.has_stopped}

    with out.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for place, reply, *other in zip(places, *(each.replies for each in scores), strict=True):
            line = {"record": place, "prompt": reply.prompt, "expected": reply.expected, **written(reply)}
            file.write(json.dumps(line | ({"against": written(other[0])} if other else {}), ensure_ascii=False) + "\n")


def print_table(contenders: list[Contender], scores: list[scoring.Score]) -> None:
    has_answers = bool(scores[0].replies)
    rows = {name: form for name, form in ROWS.items() if has_answers or name in ("loss", "token_accuracy")}
    print(f"{'conversations' if has_answers else 'windows of text'}: {scores[0].records:,}\n")
    print(*(f"{name.replace('_', ' '):>11}" for name in rows), "model", sep="  ")
    for contender, result in zip(contenders, scores, strict=True):
        figures = result.figures()
        cells = ("not finite" if figures[name] is None else format(figures[name], rows[name]) for name in rows)
        print(
            *(cell.rjust(max(11, len(name))) for cell, name in zip(cells, rows, strict=True)), contender.label, sep="  "
        )


def main() -> None:
    arguments = parse_arguments()
    files = inputs.files_named(arguments.data, takes_tokens=True)
    with tempfile.TemporaryDirectory(prefix="evaluate-") as scratch:
        contenders = open_contenders(arguments, Path(scratch))
        tests = make_tests(contenders, files, arguments)
        if tests[0].places:
            check_out(arguments.out)
        if len({test.vocabulary.fingerprint() for test in tests}) > 1:
            say("warning: the models have different tokenizers, so their loss and token accuracy cannot be compared.")
        scores = [score(one, test, arguments.max_tokens) for one, test in zip(contenders, tests, strict=True)]

    if arguments.json:
        print(json.dumps(scores[0].figures() | ({"against": scores[1].figures()} if scores[1:] else {})))
    else:
        print_table(contenders, scores)
    if tests[0].places:
        write_answers(arguments.out, tests[0].places, scores)
        if not arguments.json:
            print(f"\nThe prompts and the answers are in {arguments.out}.")
