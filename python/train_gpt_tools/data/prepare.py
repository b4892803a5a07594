"""Turns text, records or token ids into the files that train_gpt trains on.

It reads plain text, JSON Lines, JSON arrays, CSV, TSV, Parquet, .npy files and Hugging Face data sets. Records may be
documents or conversations.

examples:
  train-gpt-tools prepare book.txt --out runs/data/book
  train-gpt-tools prepare 'crawl/*.jsonl.zst' --field content --out runs/data/crawl
  train-gpt-tools prepare chat.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out runs/data/chat
  train-gpt-tools prepare faq.csv --prompt-field q --answer-field a --chat-template plain --out runs/data/faq
  train-gpt-tools prepare plays/ code/ --weights 70,30 --out runs/data/mixed
  train-gpt-tools prepare train.bin --format uint16 --out runs/data/from_nanogpt
  train-gpt-tools prepare --dataset roneneldan/TinyStories --out runs/data/stories
  train-gpt-tools prepare --preset fineweb --out runs/data/fineweb
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.data import columns, inputs, layouts, mixture, reading_flags, remote, row_output, stream_output
from train_gpt_tools.data.job import Job, Result, Source, no_text
from train_gpt_tools.data.presets import PRESETS, Preset
from train_gpt_tools.data.reading_flags import reading_of
from train_gpt_tools.data.shards import MOST_SEQ_LEN, MOST_TOKENS, Shard
from train_gpt_tools.data.sources import Item, Reading, file_items
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.models import hub
from train_gpt_tools.staging import staged

CONVERSATIONS, DOCUMENTS, IDS = "conversations", "documents", "token ids"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="*", help="a file, a glob or a folder; in gzip, zstd, xz, bzip2 or zip too")
    add("--out", metavar="FOLDER", type=Path, required=True, help="for the token files and the tokenizer")
    add("--tokenizer", metavar="NAME|FOLDER", help=f"the model whose tokenizer to use ({hub.GPT2})")
    add("--adapter", metavar="NAME|FOLDER", help="a PEFT adapter of that model, whose template and stop tokens win")
    add("--val-tokens", metavar="N", type=int, help="about N validate (a tenth, at most 1048576); 0 is none")
    add("--val-data", metavar="INPUT", action="append", default=[], help="validate on this, and hold nothing out")
    add("--trust-data", action="store_true", help="train on a file even if --val-data holds a copy of it")
    add("--refuse-labels", action="store_true", help="as finetune does: stop if a label beside a text would go unused")
    add("--weights", metavar="A,B", help="write a mixture.json, in which each INPUT has this share; or size")
    add("--shard-tokens", metavar="N", type=int, default=10**8, help="the most in one file (100000000)")

    add = parser.add_argument_group("data sets").add_argument
    add("--preset", choices=PRESETS, help="a data set of llm.c's; with an INPUT, that takes the download's place")
    add("--dataset", metavar="NAME|FOLDER", help="a Hugging Face data set, in place of an INPUT")
    add("--config", metavar="NAME", help="of the data set, such as sample-100BT")
    add("--split", metavar="NAME", help="of the data set (train)")

    reading_flags.add_to(parser)

    add = parser.add_argument_group("conversations").add_argument
    add(
        "--seq-len", metavar="T", type=int, help="the length of a row (the longest conversation's that the model takes)"
    )
    add("--pack", action="store_true", help="put several in a row, where they cannot see each other")
    add("--row-conversations", metavar="N", type=int, help="pack them, about N in a row; no effect on text")
    add("--pack-for", choices=("cpu", "cuda"), help="pack them for finetune's steps there; no effect on text")
    add("--micro-batch", metavar="B", type=int, help="with --pack-for: the rows in a pass (1)")
    add("--batch-tokens", metavar="N", type=int, help="with --pack-for: the tokens in a step (as finetune chooses)")
    add("--chat-template", metavar="SOURCE", help="chatml, plain, a Jinja file, or a model to take it from")
    add("--lora", action="store_true", help="for LoRA: end answers with a token that the model already stops on")
    add("--replay", metavar="FILE", type=Path, help="more to train on, as the verb replay writes; none is held out")
    add("--keep-held-out", action="store_true", help=f"write those that validate to {inputs.HELD_OUT}, for evaluate")
    add(
        "--general", action="store_true", help=f"for a chat model: write {inputs.GENERAL}, for train_gpt's --watch-data"
    )
    return parser


def parse_arguments() -> argparse.Namespace:
    arguments = make_parser().parse_intermixed_args()
    if not 0 < arguments.shard_tokens <= MOST_TOKENS:
        raise BadInput(f"--shard-tokens must be from 1 to {MOST_TOKENS}.")
    if (arguments.val_tokens or 0) < 0:
        raise BadInput("--val-tokens must be 0 or more.")
    if arguments.val_data and arguments.val_tokens is not None:
        raise BadInput("--val-data is validated on whole. Leave out --val-tokens.")
    if arguments.seq_len is not None and not 0 < arguments.seq_len <= MOST_SEQ_LEN:
        raise BadInput(f"--seq-len must be from 1 to {MOST_SEQ_LEN}.")
    if arguments.row_conversations is not None and arguments.row_conversations < 1:
        raise BadInput("--row-conversations must be 1 or more.")
    if arguments.adapter and not arguments.tokenizer:
        raise BadInput("--adapter goes with its base as --tokenizer. Or name the adapter itself as --tokenizer.")
    for size in (arguments.micro_batch, arguments.batch_tokens):
        if size is not None and (size < 1 or not arguments.pack_for):
            raise BadInput("--micro-batch and --batch-tokens go with --pack-for, and must be 1 or more.")
    if arguments.weights is not None and (arguments.preset or arguments.dataset):
        raise BadInput("--weights goes with INPUTs. Prepare a data set by itself, and name it in a mixture.json.")
    reading_flags.settle(arguments)
    arguments.paragraphs |= PRESETS.get(arguments.preset, Preset()).paragraphs
    return arguments


def open_items(arguments: argparse.Namespace, preset: Preset, files: list[Path]) -> Iterator[Item]:
    how = reading_of(arguments)
    if arguments.inputs and arguments.dataset:
        raise BadInput("name either an INPUT or a --dataset, not both.")
    if not arguments.inputs and (dataset := arguments.dataset or preset.dataset):
        config = arguments.config or (None if arguments.dataset else preset.config)
        return remote.dataset_records(dataset, config, arguments.split or "train")
    if arguments.config or arguments.split:
        raise BadInput("--config and --split go with a Hugging Face data set.")
    if arguments.inputs:
        return file_items(files, how)
    if preset.url:
        return remote.download_items(preset.url, how)
    raise BadInput("there is nothing to read. Name an INPUT, a --dataset or a --preset. See --help.")


def write_conversations(job: Job) -> Result:
    prompt, answer = job.arguments.prompt_field, job.arguments.answer_field
    left_out = columns.LeftOut((lambda _: (prompt, answer)) if prompt else layouts.fields_read)
    job = job.through(left_out.watch)
    if prompt:
        job = job.through(lambda records: columns.as_conversations(records, prompt, answer))
    result = row_output.write_conversations(job)
    return replace(result, notes=result.notes + left_out.notes())


def write_documents(job: Job) -> Result:
    named = job.arguments.fields
    left_out = columns.LeftOut(lambda _: named or ("text",), job.arguments.refuse_labels and not named)
    result = stream_output.write_documents(job.through(left_out.watch))
    return replace(result, notes=result.notes + left_out.notes())


def _kind_of(source: Source, arguments: argparse.Namespace) -> tuple[str, Source]:
    """The first item tells. The source that is returned still has it."""
    items = iter(source.items)
    if (first := next(items, None)) is None:
        raise no_text(source.label)
    kind = IDS if isinstance(first, Ids) else DOCUMENTS
    if reading_flags.starts_conversations(first, arguments):
        kind = CONVERSATIONS
    return kind, replace(source, items=chain([first], items))


def write_files(job: Job, files: list[Path]) -> Result:
    """`files` are all that the job reads, validation included."""
    arguments = job.arguments
    kinds, sources = zip(*(_kind_of(source, arguments) for source in job.sources), strict=True)
    for kind, source in zip(kinds, sources, strict=True):
        if kind != kinds[0]:
            raise BadInput(
                f"{sources[0].label} holds {kinds[0]}, and {source.label} holds {kind}. "
                "The sources of a mixture must be of one kind."
            )
    job = replace(job, sources=list(sources))
    if kinds[0] == CONVERSATIONS:
        return write_conversations(job)
    if arguments.replay:
        raise BadInput(f"--replay adds conversations, and {sources[0].label} holds {kinds[0]}. Leave it out.")
    if arguments.pack or arguments.chat_template:
        command.say("warning: --pack and --chat-template go with conversations, and the input is not read as such.")
    if kinds[0] == DOCUMENTS:
        return write_documents(job)
    # Without a tokenizer, a pass of its own finds how wide the ids are. A pipe can be read only once.
    if not arguments.tokenizer and not all(path.is_file() for path in files):
        raise BadInput("token ids from a pipe need --tokenizer, which tells how large they can be.")
    return stream_output.write_ids(job, lambda: file_items(files, reading_of(arguments)))


def amount_in(shards: list[Shard], result: Result) -> str:
    size = f"{sum(shard.tokens for shard in shards):,} tokens"
    if result.seq_len:
        rows = sum(shard.rows for shard in shards)
        size = f"{rows:,} row{'s' * (rows > 1)} of {'up to ' * result.is_packed}{result.seq_len:,} tokens"
    return f"{size} in {len(shards)} file{'s' * (len(shards) > 1)}"


def report(job: Job, folder: Path, result: Result) -> None:
    for note in result.notes:
        print(note)
    names = [source.name for source in job.sources if source.name]
    flags: list[object] = ["--train-data", folder / inputs.MIXTURE] if names else []
    for name, split in product([*names, ""], ("train", "val")):
        if not (own := [shard for shard in result.shards if (shard.source, shard.split) == (name, split)]):
            continue
        print(f"{name} {split}: {amount_in(own, result)}".lstrip())
        if not name:
            several = re.sub(r"[][*?\\]", r"\\\g<0>", str(folder / (job.preset.prefix + split))) + "*.bin"
            flags += [f"--{split}-data", several if len(own) > 1 else folder / own[0].name]
    if job.arguments.general and (folder / inputs.GENERAL).exists():
        flags += ["--watch-data", folder / inputs.GENERAL]
    print(f"Give train_gpt: {shell_words(*flags)}" + " --trust-data" * job.arguments.trust_data)


def open_sources(
    arguments: argparse.Namespace, preset: Preset, val_files: list[Path]
) -> tuple[list[Source], list[Path]]:
    """Returns their files too."""
    is_mixture = arguments.weights is not None
    groups = [[pattern] for pattern in arguments.inputs] if is_mixture else [arguments.inputs]
    files = [inputs.files_named(group, but_not=val_files, keeps_copies=arguments.trust_data) for group in groups]
    if is_mixture:
        mixture.require_apart(arguments.inputs, files)
    names = mixture.source_names(arguments.inputs) if is_mixture else [""]
    sources = [
        Source(
            open_items(arguments, preset, its_files), ", ".join(group) or arguments.dataset or arguments.preset, name
        )
        for group, its_files, name in zip(groups, files, names, strict=True)
    ]
    return sources, list(chain.from_iterable(files))


def main() -> None:
    arguments = parse_arguments()
    is_mixture = arguments.weights is not None
    weights = mixture.parse_weights(arguments.weights, len(arguments.inputs)) if is_mixture else None
    preset = PRESETS.get(arguments.preset, Preset())
    val_files = inputs.files_named(arguments.val_data)
    sources, files = open_sources(arguments, preset, val_files)
    val_items = file_items(val_files, reading_of(arguments)) if val_files else None
    replay_items = file_items([arguments.replay], Reading()) if arguments.replay else None

    extras = {inputs.MIXTURE: is_mixture, inputs.HELD_OUT: arguments.keep_held_out, inputs.GENERAL: arguments.general}
    earlier = inputs.earlier_result(arguments.out, [name for name, is_written in extras.items() if is_written])
    with staged(arguments.out, replaces=earlier) as stage:
        job = Job(sources, val_items, replay_items, arguments, preset, stage)
        result = write_files(job, files + val_files)
        if is_mixture:
            mixture.write_file(stage, [source.name for source in sources], weights, result)
        record: dict[str, object] = {"command": sys.argv[1:], "files": sorted(path.name for path in stage.iterdir())}
        if result.seq_len:  # finetune chooses its batch from these.
            record |= {"seq_len": result.seq_len, "train_rows": result.rows("train"), "val_rows": result.rows("val")}
            record |= result.facts
        (stage / inputs.RECORD).write_text(json.dumps(record, indent=2) + "\n")
    report(job, arguments.out, result)
