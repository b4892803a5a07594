#!/usr/bin/env python3
"""Converts a GPT-2 model to the folder that train_gpt and transformers read, or to llm.c's model file.

examples:
  scripts/convert.py openai-community/gpt2 runs/gpt2        fetch a model by name
  scripts/convert.py gpt2_124M_bf16.bin runs/gpt2           from llm.c
  scripts/convert.py old_folder runs/model                  from pickles, or from weights in several files
  scripts/convert.py runs/model model.bin --precision bf16  to llm.c
"""

import argparse
import shlex
from pathlib import Path

import command
from command import BadInput

with command.libraries():
    import hub
    import hugging_face_model
    import llmc_model
    from gpt2 import Model

MODEL_FILES = ("config.json", "model.safetensors", *hub.TOKENIZER_FILES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a name on the Hugging Face hub, a Hugging Face folder or an llm.c model file")
    add("target", metavar="FOLDER", type=Path, help="where to write; a name that ends in .bin is an llm.c model file")
    add("--precision", choices=llmc_model.VERSIONS, help="of a .bin; llm.c's default build needs bf16 (fp32)")
    add("--tokenizer", metavar="NAME|FOLDER", help="whose tokenizer goes into FOLDER (the source's, or else GPT-2's)")
    add("--force", action="store_true", help="replace a model that is already there")
    return parser.parse_args()


def find_tokenizer(source: str, chosen: str | None, vocab: int) -> Path | None:
    if chosen or not Path(source).is_file():
        folder = hub.folder_with(chosen or source, hub.TOKENIZER_FILES)
        if (folder / "vocab.json").is_file() or (folder / "tokenizer.json").is_file():
            return folder
        if chosen:
            raise BadInput(f"--tokenizer {chosen} has neither a vocab.json nor a tokenizer.json.")
    if vocab != 50257:
        return None
    try:
        return hub.folder_with(hub.GPT2, hub.TOKENIZER_FILES)
    except BadInput:
        command.say("GPT-2's tokenizer could not be fetched, so the folder has none. --tokenizer FOLDER adds one.")
        return None


def write_folder(model: Model, folder: Path, tokenizer: Path | None) -> None:
    with command.staged(folder, replaces=MODEL_FILES) as stage:
        hugging_face_model.write_model(model, stage)
        if tokenizer:
            hub.copy_tokenizer(tokenizer, stage)
    print(f"Wrote {folder}: {model.sizes}. Give train_gpt: --model {shlex.quote(str(folder))}")


def write_llmc(model: Model, path: Path, precision: str) -> None:
    with command.staged(path.parent) as stage:
        llmc_model.write_model(model, stage / path.name, precision)
    print(f"Wrote {path}: {model.sizes}. It is for llm.c built with PRECISION={precision.upper()}.")


def main() -> None:
    arguments = parse_arguments()
    source, target = arguments.source, arguments.target
    to_llmc = target.suffix == ".bin" and not target.is_dir()
    if arguments.precision and not to_llmc:
        raise BadInput("--precision goes with a target that ends in .bin. A folder is always fp32.")
    if arguments.tokenizer and to_llmc:
        raise BadInput("--tokenizer goes with a folder. An llm.c model file holds no tokenizer.")
    if target.exists() and Path(source).exists() and target.samefile(source):
        raise BadInput(f"{target} is the source. Name another place to write to.")
    for path in [target] if to_llmc else [target / name for name in MODEL_FILES]:
        if path.exists() and not arguments.force:
            raise BadInput(f"{path} already exists. Name another place to write to, or add --force.")

    model = llmc_model.open_model(Path(source)) if Path(source).is_file() else hugging_face_model.open_model(source)
    if to_llmc:
        write_llmc(model, target, arguments.precision or "fp32")
    else:
        write_folder(model, target, find_tokenizer(source, arguments.tokenizer, model.sizes.vocab))


if __name__ == "__main__":
    command.run(main)
