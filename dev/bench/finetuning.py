"""The benchmark's fine-tuning case: an epoch of conversations, by finetune's defaults and by TRL's SFTTrainer.

Both sides read the same file and the same model folder, train on the assistant's tokens, and save the model. Both
report each step's seconds, and the epoch is their sum, with the first step. The whole command is timed from outside.
With LoRA, both adapt every matrix of every block, and TRL does so through PEFT.
"""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from failure import Failure
from peers import Form, Peers
from programs import SCRIPTS, Run, reason_in, run
from report import best_of_each_form, mebibytes, ratio, spread, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANKS = {"finetune": 0, "lora": 16}  # By the name of the case.
CONVERSATIONS_A_STEP = 8  # For TRL. finetune's default is about as many.
TRL_MODES = {"trl-padded": ("TRL, padded batches", CONVERSATIONS_A_STEP), "trl-single": ("TRL, one at a time", 1)}
# Each of these is one token in the usual tokenizers, so the lengths are known without one.
WORDS = "the of and to in is that it for on with as was at by from this have not are be or an they which one you all"
SEED = 0


@dataclass(frozen=True)
class Job:
    model: str
    conversations: int
    repeats: int
    against: str = ""  # Another train_gpt.
    lora_rank: int = 0


@dataclass
class Entry:
    name: str
    command: list[str]
    form: Form | None = None  # A peer's.
    runs: list[Run] = field(default_factory=list)
    failure: str = ""

    @property
    def epochs(self) -> list[float]:
        """The seconds of each repeat."""
        return [sum(step["seconds"] for step in each.steps) for each in self.runs]

    @property
    def seconds(self) -> float:
        return median(self.epochs)

    @property
    def peak_bytes(self) -> int:
        return max(each.resident_bytes for each in self.runs)

    def total(self, key: str) -> str:
        return f"{sum(step.get(key, 0) for step in self.runs[0].steps):,}"


def write_conversations(path: Path, count: int) -> None:
    """The lengths are log-normal, with a median of 180 words. The question takes a tenth to a half of them."""
    shapes, choice, words = random.Random(SEED), random.Random(SEED), WORDS.split()

    def message(role: str, length: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(choice.choices(words, k=length))}]

    with path.open("w") as file:
        for _ in range(count):
            length = min(max(round(180 * shapes.lognormvariate(0, 0.8)), 10), 1500)
            asked = round(length * shapes.uniform(0.1, 0.5))
            record = {"prompt": message("user", asked), "completion": message("assistant", length - asked)}
            print(json.dumps(record), file=file)


def local_model(model: str, scratch: Path) -> str:
    """A model from the hub is fetched beforehand, so that no contender is timed on the download."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    command = [sys.executable, str(SCRIPTS / "convert.py"), "--force", "--", model, str(scratch / "model")]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise Failure(reason_in(done.stderr))
    return str(scratch / "model")


def entries_for(model: str, data: Path, job: Job, peers: Peers) -> list[Entry]:
    """TRL holds nothing out, so finetune is told not to."""
    python = f"PYTHON={sys.executable}"
    shared = [model, str(data), *(["--lora-rank", str(job.lora_rank)] if job.lora_rank else [])]
    finetune = [str(SCRIPTS / "finetune.sh"), *shared, "--epochs", "1", "--val-tokens", "0", "--device", "cpu"]
    entries = []
    for precision in ("fp32", "bf16"):
        ours = [*finetune, "--precision", precision]
        entries.append(Entry(f"train_gpt, {precision}", ["env", python, *ours]))
        if job.against:
            entries.append(Entry(f"--against, {precision}", ["env", python, f"TRAIN_GPT={job.against}", *ours]))
    for mode, (name, micro_batch) in TRL_MODES.items():
        batch = ["--micro-batch", str(micro_batch), "--accumulate", str(CONVERSATIONS_A_STEP // micro_batch)]
        for form in peers.forms_of(mode):
            command = [sys.executable, str(Path(__file__).with_name("sft.py")), *shared, *batch, *form.flags()]
            entries.append(Entry(form.title(name), command, form))
    return entries


def entry_table(entries: list[Entry]) -> str:
    """The ratios are of speed. Memory is set against that of the peer that needs least."""
    finished = [entry for entry in entries if not entry.failure]
    best = best_of_each_form([(entry.form, 1 / entry.seconds) for entry in finished if entry.form])
    least_bytes = min((entry.peak_bytes for entry in finished if entry.form), default=None)
    header = ["steps", "counted", "computed", "epoch", "spread", *best, "whole command", "peak", "/ least peer"]
    cells = {
        entry.name: [
            str(len(entry.runs[0].steps)),
            entry.total("counted_tokens"),
            entry.total("computed_tokens"),
            f"{entry.seconds:.1f} s",
            spread(entry.epochs),
            *(ratio(1 / entry.seconds, speed) for speed in best.values()),
            f"{median(each.seconds for each in entry.runs):.1f} s",
            mebibytes(entry.peak_bytes),
            ratio(entry.peak_bytes, least_bytes),
        ]
        for entry in finished
    }
    return table(header, {entry.name: entry.failure for entry in entries}, cells)


def benchmark(job: Job, peers: Peers, scratch: Path) -> int:
    """Prints the table, and returns 1 if train_gpt failed."""
    name = f"lora, of rank {job.lora_rank}" if job.lora_rank else "finetune"
    print(f"\n{name}: one epoch of {job.conversations} conversations on {job.model}", flush=True)
    data, out = scratch / "chat.jsonl", scratch / "finetuned"
    write_conversations(data, job.conversations)
    entries = entries_for(local_model(job.model, scratch), data, job, peers)
    for repeat in range(job.repeats):
        for entry in (entry for entry in entries if not entry.failure):
            try:
                entry.runs.append(run(entry.command, out))
            except Failure as failure:
                entry.failure = str(failure)
            else:
                # The case is long, so each figure is shown as soon as it is known.
                print(f"  {entry.name}, run {repeat + 1}: {entry.epochs[-1]:.1f} s", flush=True)
            shutil.rmtree(out, ignore_errors=True)
    print(entry_table(entries), flush=True)
    return int(any(entry.failure for entry in entries if entry.name.startswith("train_gpt")))
