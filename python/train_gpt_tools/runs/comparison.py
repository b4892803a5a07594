"""The table and the verdict that `compare` prints."""

from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from train_gpt_tools.runs.metrics import Event

SETUP_COLUMNS = "{:<10}  {:>5}  {:>5}  {:<7}  "
RESULT_COLUMNS = "{:<16}  {:<16}  {:>10}  {:>11}  {:>11}  {:>9}"
COMPARED_FIELDS = ("event", "loss", "grad_norm", "tokens", "text")


@dataclass
class Trial:
    """One run of the comparison. It has finished, or has a shortage, or a failure."""

    folder: Path
    ranks: int
    stage: int
    reduce: str
    events: list[Event] = field(default_factory=list)
    shortage: str = ""  # Why it does not fit in memory.
    failure: str = ""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_finished(self) -> bool:
        return bool(self.events) and self.events[-1]["event"] == "end"

    def __str__(self) -> str:
        return f"{self.name}: stage {self.stage} on {self.ranks} rank{'s' * (self.ranks > 1)}, {self.reduce} reduction"


def in_bytes(size: float) -> str:
    """With three digits, as train_gpt prints sizes."""
    if size < 1000:
        return f"{size:.0f} B"
    prefixes = list("kMGTPE")
    size /= 1000
    while size >= 999.5 and len(prefixes) > 1:
        size /= 1000
        del prefixes[0]
    return f"{size:#.3g}".removesuffix(".") + f" {prefixes[0]}B"


def speed_of(trial: Trial) -> str:
    steps = [event for event in trial.events if event["event"] == "step"]
    steps = steps[1:] or steps  # The first step warms up, and counts only if it is the only one.
    seconds = sum(step["seconds"] for step in steps)
    tokens = sum(step["seconds"] * step["tokens_per_second"] for step in steps)
    return f"{int(tokens / seconds):,}" if seconds > 0 else "-"


def first_difference(trial: Trial, baseline: Trial) -> str:
    """train_gpt writes enough digits that equal numbers mean equal bits."""

    def results(events: list[Event]) -> list[Event]:
        return [event for event in events if event["event"] in ("step", "val", "sample")]

    nothing: Event = {}
    for ours, theirs in zip_longest(results(trial.events), results(baseline.events), fillvalue=nothing):
        if any(ours.get(name) != theirs.get(name) for name in COMPARED_FIELDS):
            return f"step {(ours or theirs)['step']}"
    return "identical" if trial.events[-1]["weights_hash"] == baseline.events[-1]["weights_hash"] else "final weights"


def results_of(trial: Trial, baseline: Trial) -> str:
    end = trial.events[-1]
    memory = end["bytes_per_rank"]
    return RESULT_COLUMNS.format(
        "(baseline)" if trial is baseline else first_difference(trial, baseline),
        end["weights_hash"],
        in_bytes(memory["weights"] + memory["gradients"] + memory["optimizer"]),
        in_bytes(memory["total"]),
        in_bytes(end["wire_bytes_per_step"]),
        speed_of(trial),
    )


def print_comparison(trials: list[Trial]) -> bool:
    """Returns whether all is well: no run failed, and every ordered one has the bits of the first that finished."""
    finished = [trial for trial in trials if trial.is_finished]
    print(SETUP_COLUMNS.format("run", "ranks", "stage", "reduce"), end="")
    print(
        RESULT_COLUMNS.format("first difference", "weights hash", "state/rank", "memory/rank", "sent/step", "tokens/s")
    )
    for trial in trials:
        print(SETUP_COLUMNS.format(trial.name, trial.ranks, trial.stage, trial.reduce), end="")
        print(results_of(trial, finished[0]) if trial.is_finished else trial.failure or "does not fit")
    print()

    failed = [trial.name for trial in trials if trial.failure]
    compared = [trial for trial in finished[1:] if trial.reduce == "ordered"]
    different = [trial.name for trial in compared if first_difference(trial, finished[0]) != "identical"]
    if failed:
        print(f"FAILED: {' '.join(failed)}.")
    if different:
        print(f"NOT IDENTICAL to {finished[0].name}, in spite of ordered reduction: {' '.join(different)}.")
    if failed or different:
        return False
    if compared:
        print(f"Every ordered run has the same bits as {finished[0].name}. Native reduction may differ, by rounding.")
    else:
        print(f"Only {finished[0].name} fits, so no ordered run could be compared with it.")
    return True
