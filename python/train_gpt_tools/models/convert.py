"""Fetches or converts a model to the folder that train_gpt and transformers read, or to llm.c's model file.

The model is a GPT-2, or of the type llama, mistral, qwen2, qwen3, phi3 or smollm3. Only a GPT-2 can become an llm.c
model file.

examples:
  %(prog)s openai-community/gpt2 runs/gpt2        fetch a model by name
  %(prog)s gpt2_124M_bf16.bin runs/gpt2           from llm.c
  %(prog)s old_folder runs/model                  from pickles, or from weights in several files
  %(prog)s runs/model model.bin --precision bf16  to llm.c
  %(prog)s their/adapter runs/lora --plain-adapter  another trainer's adapter, for train_gpt's --adapter
"""

import argparse
import json
from pathlib import Path

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.models import (
    adapters,
    hub,
    hugging_face_model,
    llama_model,
    llmc_model,
    plain_adapter,
    tokenizer_files,
)
from train_gpt_tools.models.gpt2 import Model
from train_gpt_tools.models.llama_model import LlamaModel
from train_gpt_tools.staging import staged

MODEL_FILES = ("config.json", "model.safetensors", "model.safetensors.index.json", *tokenizer_files.NAMES)
ADAPTER_FILES = (hub.ADAPTER_CONFIG, *adapters.WEIGHT_FILES, adapters.OUR_RECORD, *tokenizer_files.NAMES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a name on the Hugging Face hub, a Hugging Face folder or an llm.c model file")
    add("target", metavar="FOLDER", type=Path, help="where to write; a name that ends in .bin is an llm.c model file")
    add("--precision", choices=llmc_model.VERSIONS, help="of a .bin; llm.c's default build needs bf16 (fp32)")
    add("--tokenizer", metavar="NAME|FOLDER", help="whose tokenizer goes into FOLDER (the source's, or else GPT-2's)")
    add("--force", action="store_true", help="replace a model that is already there")
    add = parser.add_argument_group("adapters").add_argument
    add(
        "--plain-adapter",
        action="store_true",
        help="SOURCE is a PEFT adapter: write it in the form that train_gpt reads",
    )
    add("--model", metavar="NAME|FOLDER", help="its base (the one that it names)")
    add(
        "--trust-tables", action="store_true", help="take its token table for the base's, and fetch no weights to check"
    )
    arguments = parser.parse_args()
    if (arguments.model or arguments.trust_tables) and not arguments.plain_adapter:
        raise BadInput("--model and --trust-tables go with --plain-adapter.")
    if arguments.plain_adapter and (arguments.precision or arguments.tokenizer):
        raise BadInput("--plain-adapter keeps the adapter's precision and its tokenizer. Leave out the other flags.")
    return arguments


def open_model(source: str, to_llmc: bool) -> Model | LlamaModel:
    if Path(source).is_file():
        return llmc_model.open_model(Path(source))
    config = hugging_face_model.read_config(source)
    model_type = config.get("model_type", "gpt2")
    if model_type == "gpt2":
        return hugging_face_model.open_model(source)
    fault = f'{source}: config.json has "model_type": {json.dumps(model_type)}'
    if model_type not in llama_model.MODEL_TYPES:
        raise BadInput(f"{fault}. train_gpt reads gpt2, {', '.join(llama_model.MODEL_TYPES)}.")
    if to_llmc:
        raise BadInput(f"{fault}, and an llm.c model file holds only GPT-2. Name a folder to write to.")
    return llama_model.open_model(source, config)


def find_tokenizer(source: str, chosen: str | None, vocab: int | None) -> Path | None:
    if chosen or not Path(source).is_file():
        folder = hub.folder_with(chosen or source, tokenizer_files.PATTERNS)
        if tokenizer_files.has_tokenizer(folder):
            return folder
        if chosen:
            raise BadInput(f"--tokenizer {chosen} has neither a vocab.json, a tokenizer.json nor a tokenizer.model.")
    if vocab != 50257:
        return None
    try:
        return hub.folder_with(hub.GPT2, tokenizer_files.PATTERNS)
    except BadInput:
        command.say("GPT-2's tokenizer could not be fetched, so the folder has none. --tokenizer FOLDER adds one.")
        return None


def write_folder(model: Model | LlamaModel, folder: Path, source: str, chosen_tokenizer: str | None) -> None:
    vocab = model.sizes.vocab if isinstance(model, Model) else model.config.get("vocab_size")
    tokenizer = find_tokenizer(source, chosen_tokenizer, vocab)
    with staged(folder, replaces=MODEL_FILES) as stage:
        if isinstance(model, Model):
            hugging_face_model.write_model(model, stage)
        else:
            llama_model.write_model(model, stage)
        if tokenizer:
            tokenizer_files.copy_tokenizer(tokenizer, stage)
        if not Path(source).is_file():  # How to generate belongs to the model, whoever lends the tokenizer.
            settings = ["generation_config.json"]
            hub.copy_files(hub.folder_with(source, settings), stage, settings)
    summary = model.sizes if isinstance(model, Model) else model
    print(f"Wrote {folder}: {summary}. Give train_gpt: --model {shell_words(folder)}")


def write_adapter(arguments: argparse.Namespace) -> None:
    from train_gpt_tools.data.vocabulary import Vocabulary  # A model's conversion does without its libraries.

    named = adapters.open_adapter(arguments.source, arguments.model)
    with staged(arguments.target, replaces=ADAPTER_FILES) as stage:
        plain_adapter.write_lora(named, stage, checks_tables=not arguments.trust_tables)
        if tokenizer_files.has_tokenizer(named.folder):
            Vocabulary(named.base, str(named.adapter)).save(stage)
    print(f"Wrote {arguments.target}. Give train_gpt: --model BASE --adapter {shell_words(arguments.target)}")


def write_llmc(model: Model, path: Path, precision: str) -> None:
    with staged(path.parent) as stage:
        llmc_model.write_model(model, stage / path.name, precision)
    print(f"Wrote {path}: {model.sizes}. It is for llm.c built with PRECISION={precision.upper()}.")


def main() -> None:
    arguments = parse_arguments()
    source, target = arguments.source, arguments.target
    to_llmc = target.suffix == ".bin" and not target.is_dir() and not arguments.plain_adapter
    if arguments.precision and not to_llmc:
        raise BadInput("--precision goes with a target that ends in .bin. A folder loses no precision.")
    if arguments.tokenizer and to_llmc:
        raise BadInput("--tokenizer goes with a folder. An llm.c model file holds no tokenizer.")
    if target.exists() and Path(source).exists() and target.samefile(source):
        raise BadInput(f"{target} is the source. Name another place to write to.")
    if arguments.plain_adapter and (target / "config.json").exists():
        raise BadInput(f"{target} holds a model. Name another place for the adapter.")
    names = ADAPTER_FILES if arguments.plain_adapter else MODEL_FILES
    if (target / tokenizer_files.FURTHER_TEMPLATES).exists():  # transformers would prefer those to the new ones.
        raise BadInput(f"{target} holds another model's {tokenizer_files.FURTHER_TEMPLATES}. Name another place.")
    for path in [target] if to_llmc else [target / name for name in names]:
        if path.exists() and not arguments.force:
            raise BadInput(f"{path} already exists. Name another place to write to, or add --force.")

    if arguments.plain_adapter:
        return write_adapter(arguments)
    model = open_model(source, to_llmc)
    if to_llmc and isinstance(model, Model):
        write_llmc(model, target, arguments.precision or "fp32")
    else:
        write_folder(model, target, source, arguments.tokenizer)
