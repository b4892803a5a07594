"""The command line of finetune. Each flag goes to finetune itself, to prepare or to train_gpt."""

import argparse
import re
import sys
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from train_gpt_tools.command import BadInput
from train_gpt_tools.data import general

PREPARE_SWITCHES = ("--paragraphs", "--no-quotes", "--chat")
PREPARE_OPTIONS = (
    *("--field", "--fields", "--prompt-field", "--answer-field", "--format", "--encoding", "--separator"),
    *("--tokenizer", "--val-tokens", "--chat-template", "--weights"),
)

MACHINE_OPTIONS = ("--card", "--hosts", "--network")
RANKS_ON_HOST = 8  # As train_gpt's plan takes it.

HELP = """usage: {program} MODEL DATA... [FLAG...]

Fine-tunes a pretrained model on text or on conversations, and writes its best epoch as a Hugging Face folder.

  MODEL            a name on the Hugging Face hub, a Hugging Face folder, an llm.c model file or a PEFT adapter
  DATA             a file, a folder or a quoted glob, in any form that prepare reads; of several, each validates
  --epochs N       the passes over the data (3)
  --lora-rank R    freeze the model and train adapters, such as of rank 16; leaves `adapter` beside `model`
  --quantize nf4   with LoRA, keep the frozen model in 4 bits, as QLoRA does
  --adapter NAME   go on training this PEFT adapter of MODEL
  --replay N       add N general conversations, answered by MODEL, so that it forgets less; needs PyTorch
  --val-data FILE  validate on this, which is prepared like DATA, and hold nothing out
  --no-pack        give each conversation a row of its own; --pack is the default
  --out FOLDER     for the run and its model (runs/finetune-DATE-TIME)
  --resume         continue the run in --out
  --plan           say what the run would take, and fetch no weights; --card, --ranks, --hosts and --network
                   describe the machines, as for train_gpt

These go to prepare: --field, --fields, --prompt-field, --answer-field, --format, --encoding, --paragraphs,
--separator, --no-quotes, --tokenizer, --val-tokens, --chat, --chat-template and --weights. --seq-len and --trust-data
go to both prepare and train_gpt. Any other flag goes to train_gpt, and overrides the choice made here, as --steps 20
and --lr 3e-5 do.

RANKS sets the number of ranks (one for each GPU, or 1)."""


class Parser(argparse.ArgumentParser):
    """Takes the flags that it knows out of a command line, and leaves the others as they are."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(re.sub(r"^argument (\S+): expected one argument", r"\1 needs a value", message) + ".")


@dataclass(frozen=True)
class Arguments:
    model: str
    adapter: str | None
    data: list[str]
    val_data: list[str]
    epochs: int | None
    replay: int | None
    pack: bool | None  # None unless --pack or --no-pack is given.
    out: str | None
    resume: bool
    plan: bool
    json: bool
    planned_ranks: int | None
    words: list[str]  # The command line, without what only a plan takes.
    prepare_flags: list[str]
    train_flags: list[str]  # They go last, because the last of a repeated flag counts.
    given: argparse.Namespace  # Those of train_flags on which our own choices depend. The others are None.

    def data_name(self) -> str:
        return " ".join(self.data)

    def is_mixture(self) -> bool:
        return len(self.data) > 1 or any(flag.startswith("--weights=") for flag in self.prepare_flags)

    def val_tokens(self) -> str | None:
        """--val-data, if train_gpt can take it as it is. With --format, a .bin holds bare ids, which prepare reads."""
        has_format = any(flag.startswith("--format=") for flag in self.prepare_flags)
        is_ready = len(self.val_data) == 1 and self.val_data[0].endswith(".bin") and not has_format
        return self.val_data[0] if is_ready else None


def _count(flag: str, word: str | None, advice: str = "") -> int | None:
    if word is None:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", word) or int(word) < 1:
        raise BadInput(f"{flag} takes a whole number from 1 up.{advice}")
    return int(word)


def _look_at(train_flags: list[str]) -> argparse.Namespace:
    parser = Parser()
    sizes = {"seq_len": "-t", "micro_batch": "-b", "batch_tokens": "-d"}
    for name, short in sizes.items():
        parser.add_argument("--" + name.replace("_", "-"), short)
    parser.add_argument("--steps", "-x")
    for flag in ("--device", "--card", "--recompute", "--lora-rank", "--export", "--export-adapter", "--base"):
        parser.add_argument(flag)
    parser.add_argument("--stage", "-z")
    parser.add_argument("--trust-data", action="store_true")
    given = parser.parse_known_args(train_flags)[0]
    for name in sizes:
        setattr(given, name, _count("--" + name.replace("_", "-"), getattr(given, name)))
    return given


def with_flags(words: list[str], changed: dict[str, str]) -> list[str]:
    """A command line in which these flags take the place of any that have their names."""
    parser = Parser()
    for flag in changed:
        parser.add_argument(flag)
    return [*parser.parse_known_args(words)[1], *(word for pair in changed.items() for word in pair)]


def _plan_parser() -> Parser:
    parser = Parser()
    for flag in ("--plan", "--json"):
        parser.add_argument(flag, action="store_true")
    for flag in ("--ranks", *MACHINE_OPTIONS):
        parser.add_argument(flag)
    return parser


def _own_parser() -> Parser:
    parser = Parser()
    add = parser.add_argument
    for flag in ("--epochs", "--adapter", "--replay"):
        add(flag)
    for flag in ("--resume", *PREPARE_SWITCHES):
        add(flag, action="store_true")
    for flag in PREPARE_OPTIONS:
        add(flag, action="append", default=[])
    add("--val-data", "-j", action="append", default=[])
    add("--pack", action=argparse.BooleanOptionalAction)
    add("--out", "-o")
    return parser


def parse_arguments(words: list[str]) -> Arguments:
    program = Path(sys.argv[0]).name
    if "--help" in words or "-h" in words:
        print(HELP.format(program=program))
        sys.exit(0)
    names = list(takewhile(lambda word: not word.startswith("-"), words))
    if len(names) < 2:
        raise BadInput(f"name a model and a text, or a file of conversations: {program} MODEL DATA [FLAG...]")
    planned, others = _plan_parser().parse_known_args(words[len(names) :])
    own, train_flags = _own_parser().parse_known_args(others)
    for name, value in vars(planned).items():
        if value not in (None, False) and not planned.plan:
            raise BadInput(f"--{name} goes with --plan.")
        if value is not None and f"--{name}" in MACHINE_OPTIONS:
            train_flags += [f"--{name}", value]
    hosts = _count("--hosts", planned.hosts)
    if own.resume and not own.out:
        raise BadInput("--resume needs the --out of the run that is to continue.")
    if replay := _count("--replay", own.replay):
        general.check_replay_count(replay)

    values = {"--" + name.replace("_", "-"): value for name, value in vars(own).items()}
    prepare_flags = [flag for flag in PREPARE_SWITCHES if values[flag]]
    prepare_flags += [f"{flag}={value}" for flag in PREPARE_OPTIONS for value in values[flag]]
    return Arguments(
        model=names[0],
        adapter=own.adapter,
        data=names[1:],
        val_data=own.val_data,
        epochs=_count("--epochs", own.epochs, advice=" For part of an epoch, use --steps."),
        replay=replay,
        pack=own.pack,
        out=own.out,
        resume=own.resume,
        plan=planned.plan,
        json=planned.json,
        planned_ranks=_count("--ranks", planned.ranks) or (hosts and hosts * RANKS_ON_HOST),
        words=[*names, *others],
        prepare_flags=prepare_flags,
        train_flags=train_flags,
        given=_look_at(train_flags),
    )
