"""Fine-tunes a pretrained model on text or on conversations, and writes its best epoch as a Hugging Face folder.
With LoRA it writes that epoch's adapter too.

A new run claims its folder, prepares the data, chooses a batch, checks that it fits, fetches the weights and starts
one job of train_gpt, which keeps the best checkpoint and exports it.
The modules named finetune_* beside this one each do one of those jobs.
"""

import json
import math
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput, shell_words, spelled
from train_gpt_tools.data import batches, inputs
from train_gpt_tools.runs import finetune_choices as choices
from train_gpt_tools.runs import finetune_folder as folder
from train_gpt_tools.runs import finetune_report as report
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.finetune_arguments import Arguments, parse_arguments, with_flags
from train_gpt_tools.runs.finetune_inputs import (
    Data,
    Model,
    conversations_in,
    is_whole,
    make_data,
    open_model,
    with_weights,
)
from train_gpt_tools.runs.finetune_report import counted

ALL = 2**31 - 1  # As --val-batches. train_gpt stops at the end of the validation data.


@dataclass(frozen=True)
class NewRun:
    model: Model
    data: Data
    batch: batches.Batch
    epoch_steps: int
    flags: list[object]  # For train_gpt, the data's first. They lack the model, the adapter, --out and the exports.
    plan: launch.Plan


@dataclass(frozen=True)
class Job:
    flags: list[object]  # They lack --out and the exports.
    is_lora: bool
    epoch_steps: int | None


def is_lora(settings: dict[str, Any]) -> bool:
    return bool(settings.get("lora_rank"))


def choose_batch(arguments: Arguments, model: Model, data: Data, device: str, ranks: int) -> tuple[batches.Batch, int]:
    """Returns the rows of an epoch too."""
    given = arguments.given
    if data.conversations:
        batch = batches.conversations_batch(device, data.conversations, given.micro_batch, given.batch_tokens)
        return batch, data.conversations.rows
    context = model.config.get("max_position_embeddings") or model.config.get("n_positions") or 1024
    seq_len = given.seq_len or min(choices.TEXT_SEQ_LEN[device], context)
    # With one row in a step, train_gpt's "one epoch" counts the rows.
    one_by_one = [*batches.Batch(seq_len, 1, 1).flags(), "--steps", -1, "--replicas", 1, "--shard-ranks", ranks]
    rows = launch.plan([*model.flags(), *data.flags, *arguments.train_flags, *one_by_one], ranks)["settings"]["steps"]
    return choices.text_batch(seq_len, given.micro_batch, given.batch_tokens), rows


def users_flags(arguments: Arguments, device: str, chats: batches.Conversations | None) -> list[object]:
    """Those for train_gpt, in a new run and in a resume alike. A batch of packed rows is rounded to whole rows."""
    given = arguments.given
    if not (chats and chats.is_packed and given.batch_tokens):
        return [*arguments.train_flags]
    batch = batches.conversations_batch(device, chats, given.micro_batch, given.batch_tokens)
    return [*arguments.train_flags, "--batch-tokens", batch.tokens()]


def set_up(arguments: Arguments, device: str, ranks: int, out: Path) -> NewRun:
    """Prepares the data in `out`, and settles every flag. It needs no weights."""
    model = open_model(arguments, out)
    rank = ["--lora-rank", arguments.given.lora_rank] if arguments.given.lora_rank else []
    first_plan = launch.plan([*model.flags(), *rank, "--device", device, "--seq-len", 1])
    shape = first_plan["settings"]
    data = make_data(arguments, model, device, is_lora(shape), out)
    batch, rows = choose_batch(arguments, model, data, device, ranks)
    epoch_steps = math.ceil(rows / batch.rows)
    steps = (arguments.epochs or choices.EPOCHS) * epoch_steps

    rate = choices.learning_rate(shape["family"], shape["width"], epoch_steps, is_lora(shape))
    flags = [*data.flags, *batch.flags(), "--steps", steps, "--lr", rate]
    flags += ["--val-every", epoch_steps, "--val-batches", ALL, "--keep", 1, "--export-best"]
    if first_plan.get("cpu_has_fast_bf16"):
        flags += ["--precision", "bf16"]  # It is faster there, and learns as well: docs/models.md has the runs.
    if data.conversations:
        flags += ["--generate", 0]  # A sample without a question says nothing about a chat model.
    elif (asked := arguments.given.steps or "").isdecimal():
        # A few steps on a long text should not spend most of their time on validation.
        flags += ["--val-batches", max(8, int(asked) * batch.rows // batch.micro_batch)]
    flags += users_flags(arguments, device, data.conversations)
    flags += choices.layout([*model.flags(), *flags], ranks, arguments.given.stage, arguments.given.recompute)
    return NewRun(model, data, batch, epoch_steps, flags, launch.plan([*model.flags(), *flags], ranks))


def announce(run: NewRun) -> str:
    steps, rate = run.plan["settings"]["steps"], run.plan["settings"]["lr"]
    epochs, rest = divmod(steps, run.epoch_steps)
    length = f"{steps / run.epoch_steps:.3g} epochs" if rest else counted(epochs, "epoch")
    step = counted(run.batch.tokens(), "token")
    if chats := run.data.conversations:
        step = "about " + counted(round(run.batch.rows * chats.count / chats.rows), "conversation")
    how = f" with LoRA of rank {run.plan['settings']['lora_rank']}" if is_lora(run.plan["settings"]) else ""
    how += " over a base in 4 bits" if run.plan["settings"]["quantize"] == "nf4" else ""
    sentence = f"Fine-tuning{how} for {length}: {counted(steps, 'step')} of {step}, at a rate of {rate:g}."
    return f"{run.data.report}\n\n{sentence}".lstrip()


def advice_on_longest(run: NewRun, ranks: int) -> str | None:
    """Memory is planned for the longest row. If another layout fits it, or shorter rows would not fit either,
    train_gpt says what to do."""
    if run.plan["fits"] or run.plan["fastest"] or not run.data.conversations:
        return None
    longest = run.batch.seq_len
    without_data = run.flags[len(run.data.flags) :]  # The files would insist on their own length of a row.

    def fits(seq_len: int) -> bool:
        batch = batches.Batch(seq_len, run.batch.micro_batch, run.batch.rows)
        flags = [*run.model.flags(), *without_data, *batch.flags()]
        return bool(launch.plan(flags, ranks)["fits"])

    typical = run.data.conversations.tokens // run.data.conversations.count
    shorter = (1 << power for power in reversed(range(longest.bit_length())) if typical // 2 < 1 << power < longest)
    seq_len = next(filter(fits, shorter), None)
    if seq_len is None:
        return None
    return (
        f"rows of {longest:,} tokens do not fit in memory. The longest conversation is {run.data.longest_record}. "
        f"Add --seq-len {seq_len}, which cuts longer ones at a whole turn or drops them."
    )


def print_plan(arguments: Arguments, flags: list[object], ranks: int) -> None:
    """train_gpt's plan ends with a command of its own, which would bypass finetune. Ours takes its place."""
    text, fastest = launch.plan_in_words(flags, ranks), launch.plan(flags, ranks)["fastest"]
    if fastest:
        changed = {f"--{name}": value for name, value in fastest["flags"].items()}
        command = f"{spelled('finetune')} {shell_words(*with_flags(arguments.words, changed))}"
        text = text.rpartition("\n  ")[0] + f"\n  RANKS={ranks} {command}\n"
    print(text, end="")


def show_plan(arguments: Arguments, device: str, ranks: int) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        run = set_up(arguments, device, ranks, Path(scratch))
        if arguments.json:
            print(json.dumps(run.plan))
            return 0
        print(announce(run))
        if arguments.replay:
            print("This leaves out the replay, which needs the model's weights.")
        if chats := run.data.conversations:
            full = chats.tokens / (chats.rows * (chats.seq_len + 1))
            print(f"The rows are {full:.0%} full, and the time below is for full ones.")
        print(flush=True)
        print_plan(arguments, [*run.model.flags(), *run.flags], ranks)
        if advice := advice_on_longest(run, ranks):
            print(f"\nThe {advice}")
        return 0


def start(arguments: Arguments, device: str, ranks: int, out: Path) -> Job:
    run = set_up(arguments, device, ranks, out)
    if advice := advice_on_longest(run, ranks):
        raise BadInput(f"the {advice}")
    if not run.plan["fits"]:
        raise BadInput(run.plan["problem"])  # train_gpt would say the same, but only after the download.
    print(announce(run), flush=True)
    with_lora = is_lora(run.plan["settings"])
    weights = with_weights(run.model, out, with_lora)
    folder.Record(
        model=folder.name_of(arguments.model),
        data=arguments.data_name(),
        checksum=folder.checksum_of(inputs.files_named(arguments.data)),
        val_checksum=folder.checksum_of(folder.val_files(arguments)),
        prepare_flags=arguments.prepare_flags,
        pack=arguments.pack is not False,
        epoch_steps=run.epoch_steps,
        batch_tokens=run.batch.tokens(),
        adapter=folder.name_of(arguments.adapter) if arguments.adapter else "",
        tokens=run.data.folder_name,
        replay=arguments.replay or 0,
    ).write(out)
    name = ["--base-name", run.model.name] if with_lora and run.model.is_on_hub() else []
    return Job(["--model", weights, *name, *run.model.adapter_flags(), *run.flags], with_lora, run.epoch_steps)


def find_base(arguments: Arguments, out: Path, old_place: str) -> Path:
    """A base that has moved, or left the hub's cache, is found by MODEL."""
    try:
        return with_weights(open_model(replace(arguments, adapter=None), out), out, is_lora=True)
    except BadInput as error:
        raise BadInput(f"the run's base has left {old_place}, so MODEL must name it anew. But {error}") from None


def resume(arguments: Arguments, device: str, ranks: int, out: Path) -> Job:
    if not arguments.resume:
        raise BadInput(f"{out} already holds a run. Add --resume to continue it, or name another --out.")
    record = folder.read_record(out)
    flags: list[object] = ["--resume", "--export-best"]
    if record and arguments.epochs:
        flags += ["--steps", arguments.epochs * record.epoch_steps]
    if val := arguments.val_tokens():
        flags += ["--val-data", val]
    chats = conversations_in(out / (record.tokens or "tokens"), record.pack) if record else None
    flags += users_flags(arguments, device, chats)
    settings = launch.plan([*flags, "--out", out], ranks)["settings"]
    base = settings.get("base_folder")
    is_lost = bool(base) and not is_whole(Path(base))
    is_renamed = bool(base and record and Path(record.model).is_absolute() and not Path(record.model).exists())
    folder.check_resume(arguments, out, record, is_lost or is_renamed)
    if record and record.prunes and settings["keep_every"] == record.epoch_steps:
        flags.insert(0, "--keep-every=0")

    if record and arguments.epochs and arguments.given.steps is None:
        if settings["batch_tokens"] != record.batch_tokens:
            raise BadInput("the run's batch size has changed, and with it an epoch's steps. Use --steps, not --epochs.")
        if settings["steps"] < max(folder.saved_steps(out)):
            raise BadInput(f"the run in {out} is already past --epochs {arguments.epochs}.")
    if is_lost and not arguments.given.base and not arguments.plan:
        flags += ["--base", find_base(arguments, out, base)]
    flags += choices.layout([*flags, "--out", out], ranks, arguments.given.stage, arguments.given.recompute)
    return Job(flags, is_lora(settings), record.epoch_steps if record else None)


def train(arguments: Arguments, job: Job, ranks: int, out: Path) -> int:
    exports = {"--export": arguments.given.export or str(out / "model")}
    if job.is_lora:
        exports["--export-adapter"] = arguments.given.export_adapter or str(out / "adapter")
    flags = [*job.flags, *chain.from_iterable(exports.items()), "--out", out]
    status, is_stopped = launch.run_job(ranks, flags, watch=report.time_teller(out))
    if status == 0 and is_stopped:
        report.say_how_to_finish(out)
    elif status == 0:
        report.say_result(out, list(exports.values()), job.epoch_steps, folder.read_record(out))
    return status


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    # Only train_gpt knows whether it can use a GPU. Asking also finds a missing executable before any download.
    card = ["--card", arguments.given.card] if arguments.given.card else []
    device = launch.plan(["--device", arguments.given.device or "auto", *card])["device"]
    # On a CPU one rank uses every core. Several would wait for whichever has the longest row.
    ranks = arguments.planned_ranks or launch.ranks(1 if device == "cpu" else None)
    if device == "cpu":
        # There an epoch takes far longer than its save, and a copy of the state would add two fifths to the memory.
        arguments.train_flags.append("--pause-to-save")
    if arguments.plan and arguments.resume and folder.saved_steps(out := Path(arguments.out or ".")):
        flags = [*resume(arguments, device, ranks, out).flags, "--out", out]
        if arguments.json:
            print(json.dumps(launch.plan(flags, ranks)))
        else:
            print_plan(arguments, flags, ranks)
        return 0
    if arguments.plan:
        return show_plan(arguments, device, ranks)

    with folder.claimed(arguments.out) as out:
        job = resume(arguments, device, ranks, out) if folder.saved_steps(out) else start(arguments, device, ranks, out)
        return train(arguments, job, ranks, out)
