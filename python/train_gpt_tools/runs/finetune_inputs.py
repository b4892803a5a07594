"""The model and the token files with which a new fine-tuning run begins."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.data import inputs
from train_gpt_tools.models import hub, hugging_face_model
from train_gpt_tools.runs import finetune_choices as choices
from train_gpt_tools.runs.finetune_arguments import Arguments
from train_gpt_tools.runs.finetune_jobs import run_verb


@dataclass(frozen=True)
class Model:
    """Its folder has the config and the tokenizer, which are all that a plan needs, but perhaps not yet the weights."""

    folder: Path
    config: dict[str, Any]

    def is_gpt2(self) -> bool:
        return bool(self.config.get("model_type", "gpt2") == "gpt2")


@dataclass(frozen=True)
class Data:
    flags: list[object]  # For train_gpt.
    report: str = ""  # What prepare has to say.
    conversations: choices.Conversations | None = None
    longest_record: str = ""


def _convert(source: str, out: Path) -> Path:
    run_verb("convert", ["--force", "--", source, out / "base"])
    return out / "base"


def open_model(source: str, out: Path) -> Model:
    """Fetches no weights. An llm.c model file has no config, so it is converted at once."""
    if Path(source).is_file():
        source = str(_convert(source, out))
    config = hugging_face_model.read_config(source)
    return Model(hub.folder_with(source, ["config.json", *hub.TOKENIZER_FILES]), config)


def with_weights(source: str, model: Model, out: Path) -> Path:
    """A local folder that train_gpt can read is used where it is, which saves a copy of a large model."""
    in_one_file = (model.folder / "model.safetensors").is_file()
    in_parts = (model.folder / "model.safetensors.index.json").is_file() and not model.is_gpt2()
    return model.folder if Path(source).exists() and (in_one_file or in_parts) else _convert(source, out)


def _bytes_as_they_are(arguments: Arguments) -> Data:
    if arguments.prepare_flags or arguments.pack:
        flag = (arguments.prepare_flags or ["--pack"])[0].partition("=")[0]
        raise BadInput(f"{arguments.model} was trained on bytes, and takes the file as it is. Leave out {flag}.")
    if len(arguments.val_data) > 1:
        raise BadInput(f"{arguments.model} was trained on bytes, and takes one --val-data, which may be a glob.")
    return Data(["--train-data", arguments.data, *(["--val-data", *arguments.val_data] if arguments.val_data else [])])


def _prepare_flags(arguments: Arguments, model: Model) -> list[object]:
    flags: list[object] = []
    if hub.has_tokenizer(model.folder):
        flags.append(f"--tokenizer={arguments.model if Path(arguments.model).is_dir() else model.folder}")
    elif not model.is_gpt2() and not any(flag.startswith("--tokenizer=") for flag in arguments.prepare_flags):
        raise BadInput(
            f"{arguments.model} has no tokenizer files. Name the model whose tokenizer it uses with --tokenizer."
        )
    if arguments.given.seq_len:
        flags += ["--seq-len", arguments.given.seq_len]
    return [*flags, *(f"--val-data={pattern}" for pattern in arguments.val_data), *arguments.prepare_flags]


def _prepare(source: str, folder: Path, flags: list[object], row_conversations: int | None, quiet: bool) -> Data:
    packing = ["--row-conversations", row_conversations] if row_conversations else []
    report = run_verb("prepare", [source, f"--out={folder}", *flags, *packing], quiet)
    report = "\n".join(report.splitlines()[:-1])  # Its last line tells the user how to start train_gpt.

    data_flags: list[object] = []
    for split in ("train", "val"):
        if any(folder.glob(f"{split}*.bin")):
            data_flags += [f"--{split}-data", glob.escape(str(folder)).replace("\\", "\\\\") + f"/{split}*.bin"]
    facts = hub.settings_in(folder, inputs.RECORD)
    if "seq_len" not in facts:
        return Data(data_flags, report)
    sizes = (facts[key] for key in ("train_conversations", "train_tokens", "train_rows", "seq_len"))
    count, tokens, rows, seq_len = sizes
    conversations = choices.Conversations(count, tokens, rows, seq_len, is_packed=bool(row_conversations))
    return Data(data_flags, report, conversations, facts["longest_record"])


def make_data(arguments: Arguments, model: Model, device: str, out: Path) -> Data:
    if model.config.get("train_gpt_byte_level"):
        return _bytes_as_they_are(arguments)
    flags, folder = _prepare_flags(arguments, model), out / "tokens"
    if arguments.pack is False:
        return _prepare(arguments.data, folder, flags, None, quiet=False)

    # Only preparing the conversations shows how many and how long they are. If they turn out to be very few or very
    # long, they are packed again, into shorter rows. A pipe cannot be read again, so it gets the shortest at once.
    can_repeat = all(path.is_file() for path in inputs.files_named([arguments.data, *arguments.val_data]))
    first = choices.MOST_ROW_CONVERSATIONS if can_repeat else 1
    data = _prepare(arguments.data, folder, flags, first, quiet=False)
    if not data.conversations:
        return data
    fitting = choices.row_conversations(device, data.conversations, arguments.given.micro_batch or 1)
    if fitting < first:
        data = _prepare(arguments.data, folder, flags, fitting, quiet=True)
    if not can_repeat or not data.conversations:
        return data

    # An epoch's last step is filled up from the next epoch. In a small file that is much, so it gets whole steps.
    given, rows = arguments.given, data.conversations.rows
    step_rows = choices.conversations_batch(device, data.conversations, given.micro_batch, given.batch_tokens).rows
    if -rows % step_rows <= choices.MOST_REPEATED * rows:
        return data
    return _prepare(arguments.data, folder, [*flags, "--step-rows", step_rows], min(fitting, first), quiet=True)
