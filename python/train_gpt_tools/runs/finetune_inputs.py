"""The model and the token files with which a new fine-tuning run begins."""

import glob
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput, shell_words, spelled
from train_gpt_tools.data import batches, inputs
from train_gpt_tools.models import adapters, hub, hugging_face_model, tokenizer_files, weight_files
from train_gpt_tools.runs import start_weights
from train_gpt_tools.runs.finetune_arguments import Arguments
from train_gpt_tools.runs.finetune_folder import own_folder
from train_gpt_tools.runs.launch import run_verb


@dataclass(frozen=True)
class Model:
    """Its folder has the config and the tokenizer, which are all that a plan needs, but perhaps not yet the weights."""

    name: str  # A folder, or a name on the hub.
    folder: Path
    config: dict[str, Any]
    adapter: Path | None

    def adapter_flags(self) -> list[object]:
        return [f"--adapter={self.adapter}"] if self.adapter else []

    def flags(self) -> list[object]:
        return ["--model", self.folder, *self.adapter_flags()]

    def is_on_hub(self) -> bool:
        return not Path(self.name).is_dir()

    def is_gpt2(self) -> bool:
        return bool(self.config.get("model_type", "gpt2") == "gpt2")


@dataclass(frozen=True)
class Data:
    flags: list[object]  # For train_gpt.
    report: str = ""  # What prepare has to say.
    conversations: batches.Conversations | None = None
    longest_record: str = ""
    folder_name: str = "tokens"


def _convert(source: str, out: Path) -> Path:
    return start_weights.converted(source, lambda: own_folder(out, "base"))


def open_model(arguments: Arguments, out: Path) -> Model:
    """Fetches no weights but an adapter's, unless that has tables to check against the base's. An llm.c model file has
    no config, so it is converted at once."""
    if arguments.model.endswith(".json"):
        raise BadInput(
            f"{arguments.model} has no weights to fine-tune. Name the model's folder. To pretrain its architecture, "
            f"run: train_gpt --model {shell_words(arguments.model)}"
        )
    source = str(_convert(arguments.model, out)) if Path(arguments.model).is_file() else arguments.model
    named = adapters.open_named(source, arguments.adapter)

    def command_with(base: str) -> str:
        adapter = [] if arguments.adapter else ["--adapter", arguments.model]
        return f"{spelled('finetune')} {shell_words(base, *sys.argv[2:], *adapter)}"

    adapters.refuse_quantised_base(named, command_with)
    if hub.settings_in(named.folder, "config.json").get("quantization_config"):
        lora = [] if arguments.given.lora_rank else ["--lora-rank", 16]
        words = shell_words(adapters.original_of(named.base), *sys.argv[2:], *lora, "--quantize", "nf4")
        raise BadInput(
            f"{named.base} is quantised already. Name the model that it was made from, which is then quantised as it "
            f"is loaded: {spelled('finetune')} {words}"
        )
    config = hugging_face_model.read_config(named.base)
    adapter = start_weights.readable_adapter(named, lambda: own_folder(out, "first_adapter"), not arguments.plan)
    return Model(named.base, hub.folder_with(named.base, adapters.SETTINGS_FILES), config, adapter)


def with_weights(model: Model, out: Path, is_lora: bool) -> Path:
    """A local folder that train_gpt can read is used where it is, which saves a copy of a large model.

    With LoRA, so is the folder in the hub's cache. A copy would be far larger than all of the run's checkpoints.
    """
    may_stay = is_lora or not model.is_on_hub()
    if is_lora:
        weight_files.fetch_weights(model.name)
    return model.folder if may_stay and start_weights.is_readable(model.folder) else _convert(model.name, out)


def is_whole(folder: Path) -> bool:
    """Does a base still have all of its files? A download may have been cut short, or a cache cleared."""
    with suppress(BadInput):
        return (folder / "manifest.json").is_file() or (
            (folder / "config.json").is_file() and all(map(Path.is_file, weight_files.fetch_weights(str(folder))))
        )
    return False


def _bytes_as_they_are(arguments: Arguments) -> Data:
    if arguments.prepare_flags or arguments.pack or arguments.replay:
        flag = (arguments.prepare_flags or ["--pack" if arguments.pack else "--replay"])[0].partition("=")[0]
        raise BadInput(f"{arguments.model} was trained on bytes, and takes the file as it is. Leave out {flag}.")
    for what, names in (("DATA", arguments.data), ("--val-data", arguments.val_data)):
        if len(names) > 1:
            raise BadInput(f"{arguments.model} was trained on bytes, and takes one {what}, which may be a glob.")
    return Data(["--train-data", *arguments.data, *(["--val-data", *arguments.val_data] if arguments.val_data else [])])


def _prepare_flags(arguments: Arguments, model: Model, is_lora: bool) -> list[object]:
    flags = [
        *model.adapter_flags(),
        "--refuse-labels",
        "--keep-held-out",
        "--general",
        *(["--lora"] if is_lora else []),
    ]
    if arguments.is_mixture():
        # An epoch then reads each file once. The user's own weights come later, and win.
        flags.append("--weights=size")
    borrows_tokenizer = any(flag.startswith("--tokenizer=") for flag in arguments.prepare_flags)
    if is_lora and borrows_tokenizer and tokenizer_files.has_tokenizer(model.folder):
        raise BadInput(
            f"LoRA freezes the embeddings, so {model.name} cannot learn the tokens of another --tokenizer, nor to stop "
            "on them. Leave it out. To borrow a model's chat template, name it as --chat-template."
        )
    if tokenizer_files.has_tokenizer(model.folder) or (model.adapter and tokenizer_files.has_tokenizer(model.adapter)):
        flags.append(f"--tokenizer={model.name}")
    elif not model.is_gpt2() and not borrows_tokenizer:
        raise BadInput(f"{model.name} has no tokenizer files. Name the model whose tokenizer it uses with --tokenizer.")
    if arguments.given.seq_len:
        flags += ["--seq-len", arguments.given.seq_len]
    if arguments.given.trust_data:
        flags.append("--trust-data")
    held_out = ["--val-tokens=0"] if arguments.val_tokens() else [f"--val-data={one}" for one in arguments.val_data]
    return [*flags, *arguments.prepare_flags, *held_out]


def conversations_in(folder: Path, is_packed: bool) -> batches.Conversations | None:
    facts = hub.settings_in(folder, inputs.RECORD)
    if "seq_len" not in facts:
        return None
    count, tokens, rows, seq_len = (
        facts[key] for key in ("train_conversations", "train_tokens", "train_rows", "seq_len")
    )
    return batches.Conversations(count, tokens, rows, seq_len, is_packed)


def _replay_flags(arguments: Arguments, model: Model, flags: list[object], scratch: Path) -> list[object]:
    """A plan fetches no weights, so it goes without the replay. `flags` are prepare's."""
    if not arguments.replay or arguments.plan:
        return []
    # What is wrong with the data is found before the wait for the model, unless a pipe forbids a second reading.
    files = inputs.files_named([*arguments.data, *([] if arguments.val_tokens() else arguments.val_data)])
    if all(map(Path.is_file, files)):
        run_verb("prepare", [*arguments.data, f"--out={scratch / 'trial'}", *flags])
        if conversations_in(scratch / "trial", is_packed=False) is None:
            raise BadInput(f"--replay adds conversations, and {arguments.data_name()} holds none. Leave it out.")
    print(f"The model now answers general prompts, for a replay of {arguments.replay}.", flush=True)
    file = scratch / inputs.REPLAY
    run_verb("replay", [*model.adapter_flags(), f"--out={file}", "--", model.name, arguments.replay])
    return [f"--replay={file}"]


def _data_flags(arguments: Arguments, folder: Path) -> list[object]:
    pattern = glob.escape(str(folder)).replace("\\", "\\\\")
    is_mixture = arguments.is_mixture()
    flags: list[object] = ["--train-data", folder / inputs.MIXTURE if is_mixture else f"{pattern}/train*.bin"]
    # A mixture's file names what each source holds out.
    if any(folder.glob("val*.bin")) and (arguments.val_data or not is_mixture):
        flags += ["--val-data", f"{pattern}/val*.bin"]
    elif val := arguments.val_tokens():
        flags += ["--val-data", val]
    if (folder / inputs.GENERAL).exists():
        flags += ["--watch-data", folder / inputs.GENERAL]
    return flags


def make_data(arguments: Arguments, model: Model, device: str, is_lora: bool, out: Path) -> Data:
    if model.config.get("train_gpt_byte_level"):
        return _bytes_as_they_are(arguments)
    flags, is_packed = _prepare_flags(arguments, model, is_lora), arguments.pack is not False
    if is_packed:
        sizes = {"--micro-batch": arguments.given.micro_batch, "--batch-tokens": arguments.given.batch_tokens}
        flags += ["--pack-for", device, *(f"{flag}={size}" for flag, size in sizes.items() if size)]
    with own_folder(out, "tokens") as folder, tempfile.TemporaryDirectory() as scratch:
        flags += _replay_flags(arguments, model, flags, Path(scratch))
        report = run_verb("prepare", [*arguments.data, f"--out={folder}", *flags])
        hub.copy_files(Path(scratch), folder, [inputs.REPLAY])  # For the user to read.
    report = "\n".join(report.splitlines()[:-1])  # Its last line tells the user how to start train_gpt.
    longest = hub.settings_in(folder, inputs.RECORD).get("longest_record", "")
    return Data(_data_flags(arguments, folder), report, conversations_in(folder, is_packed), longest, folder.name)
