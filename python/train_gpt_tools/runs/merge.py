"""Merges a PEFT adapter into its base, and writes a Hugging Face folder with the adapter's tokenizer and templates.

The base is the one that the adapter names, and is fetched if it is on the hub. train_gpt does the merging, so plain
LoRA needs neither PyTorch nor PEFT.

examples:
  %(prog)s runs/tuned/adapter runs/merged
  %(prog)s their/adapter runs/merged --model Qwen/Qwen2.5-0.5B --export-type bf16
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from train_gpt_tools.command import BadInput, libraries, shell_words, spelled
from train_gpt_tools.models import adapters, hub, weight_files
from train_gpt_tools.runs import launch, start_weights

# No step, no validation, no sample and no checkpoint. The merge reads the base's own weights again, so the engine's
# copy can be in bf16, which halves the memory and changes no bit.
ONLY_EXPORT = ("-x", 0, "-v", 0, "-g", 0, "-n", 0, "-t", 1, "-b", 1, "--device", "cpu", "--precision", "bf16")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("adapter", metavar="ADAPTER", help="a folder, or a name on the hub")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add("--model", metavar="BASE", help="the base, as a folder or a name on the hub (the one that the adapter names)")
    add("--export-type", choices=("fp32", "bf16"), default="fp32", help="bf16 rounds small updates away (fp32)")
    add("--with-peft", action="store_true", help="let PEFT merge: for DoRA, trained embeddings and other variants")
    return parser.parse_args()


def merge(named: adapters.Named, out: Path, export_type: str) -> int:
    # What has to be converted may be as large as the result, so it goes on the same disk.
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".merge-", dir=out.absolute().parent) as folder:
        scratch = Path(folder)
        adapter = start_weights.readable_adapter(named, lambda: nullcontext(scratch / "adapter"))
        flags = ["--adapter", adapter, *ONLY_EXPORT, "--out", scratch / "run"]
        base = hub.folder_with(named.base, adapters.SETTINGS_FILES)
        try:
            launch.plan(["--model", base, *flags])  # An adapter that does not fit is refused before the download.
        except BadInput as error:
            raise BadInput(str(error).replace(str(adapter), str(named.adapter))) from None
        weight_files.fetch_weights(named.base)
        if not start_weights.is_readable(base):
            base = start_weights.converted(named.base, lambda: nullcontext(scratch / "base"))
        flags += ["--model", base, "--export", out, "--export-type", export_type]
        return launch.train(launch.ranks(1), flags, stdout=subprocess.DEVNULL)


def main() -> int:
    arguments = parse_arguments()
    named = adapters.open_adapter(arguments.adapter, arguments.model)
    adapters.refuse_quantised_base(
        named, lambda base: f"{spelled('merge')} {shell_words(*sys.argv[1:], '--model', base)}"
    )
    if arguments.out.exists() and not arguments.out.is_dir():
        raise BadInput(f"{arguments.out} is a file. Name a folder to write to.")
    if arguments.with_peft:
        with libraries():
            from train_gpt_tools.models import peft_merge
        peft_merge.merge(named, arguments.out, arguments.export_type)
    elif status := merge(named, arguments.out, arguments.export_type):
        return status
    print(f"Merged {arguments.adapter} into {named.base}, and wrote {arguments.out}.")
    return 0
