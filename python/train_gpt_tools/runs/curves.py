"""The curves that `plot` draws: reading them from a run, naming the runs of a sweep, and comparing two."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.metrics import Event, experiment_of, parse_events, printable

MEMORY_PARTS = ("weights", "gradients", "optimizer", "buffers", "activations")
LONGEST_LABEL = 40
LLMC_LINE = re.compile(r"s:(\d+) (trl|tel):(-?(?:\d+\.\d+|nan|inf))\s")

Curve = dict[int, float]


@dataclass
class Run:
    name: str
    label: str
    experiment: dict[str, Any] = field(default_factory=dict)  # Its settings, as of the last resume.
    shape_settings: set[str] = field(default_factory=set)  # The model's name implies these, unless flags override them.
    steps: dict[int, Event] = field(default_factory=dict)  # By their numbers, from 1.
    val_losses: Curve = field(default_factory=dict)  # By the number of updates before.
    source_losses: dict[str, Curve] = field(default_factory=dict)  # The same for each source of a mixture.
    watched_losses: Curve = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    scored_on: str = ""  # Names the tokens of its last validation, if its log tells. llm.c's does not.
    jobs_scored_on: str = ""  # The same for the job that is being read, which may not have validated yet.
    source: tuple[str, str] | None = None  # For a branch, its --resume-from and its --out, as they were typed.
    id: str | None = None  # Earlier releases logged neither its own nor its source's.
    source_id: str | None = None
    inherited_steps: int = 0

    @property
    def short_label(self) -> str:
        """For a picture. The end of a path says most."""
        return self.label if len(self.label) <= LONGEST_LABEL else "…" + self.label[1 - LONGEST_LABEL :]

    def curve(self, name: str) -> Curve:
        return {step: number(event[name]) for step, event in self.steps.items() if name in event}

    @property
    def losses(self) -> Curve:
        return self.curve("loss")


def number(value: float | None) -> float:
    """Metrics have null where a value was not finite."""
    return math.nan if value is None else float(value)


def roles_in(start: Event) -> dict[str, str]:
    """Earlier releases did not record the settings' roles, so for their runs we ask train_gpt, if it is here."""
    try:
        return start.get("roles") or launch.roles()
    except BadInput:
        return {}


def scored_on(start: Event) -> str:
    """Earlier releases did not name the tokens, so the settings that chose them stand in."""
    settings = start["settings"]
    data = settings.get("val_data") or settings.get("train_data")
    sequences = settings.get("micro_batch", 0) * settings.get("val_batches", 0)
    return str(start.get("scored_on") or (data, settings.get("seq_len"), sequences))


def read_event(run: Run, event: Event) -> None:
    if event["event"] == "start" and "stage" in event:
        roles = roles_in(event)
        run.experiment = experiment_of(event["settings"], roles)
        if weights := dict(event.get("source_weights", {})):  # A mixture's file may have been edited between two runs.
            run.experiment["weights"] = ":".join(f"{100 * one / sum(weights.values()):.3g}" for one in weights.values())
        run.shape_settings = {name for name, role in roles.items() if role == "shape"}
        run.label = f"stage {event['stage']}, {event['ranks']} rank{'s' * (event['ranks'] > 1)}"
        if event["settings"]["reduce"] == "native":
            run.label += ", native"
        run.jobs_scored_on = scored_on(event)
        run.id = event.get("run")
        if (source := event["settings"].get("resume_from")) and not run.steps:
            run.source = (str(source), str(event["settings"]["out"]))
            run.source_id = event.get("branched_from") or run.source_id
    elif event["event"] == "step":
        run.steps[int(event["step"])] = event
    elif event["event"] == "val":
        run.val_losses[int(event["step"])] = number(event["loss"])
        run.scored_on = run.jobs_scored_on
        for name, loss in dict(event.get("sources", {})).items():
            run.source_losses.setdefault(printable(name), {})[int(event["step"])] = number(loss)
    elif event["event"] == "watch":
        run.watched_losses[int(event["step"])] = number(event["loss"])
    elif event["event"] == "end" and "bytes_per_rank" in event:
        run.memory = {part: float(event["bytes_per_rank"][part]) for part in MEMORY_PARTS}
        run.memory["activations"] += float(event["bytes_per_rank"].get("attention_scratch", 0))


def read_own_steps(path: Path) -> Run:
    file = path
    if path.is_dir():
        file = path / "main.log" if not (path / "metrics.jsonl").exists() else path / "metrics.jsonl"
        if not file.exists():
            raise BadInput(f"{printable(path)} holds neither metrics.jsonl nor main.log. Name the folder of one run.")
    name = os.path.normpath(file.parent if file.name in ("metrics.jsonl", "main.log") else file)
    run = Run(name, name)
    with file.open(encoding="utf-8", errors="replace") as stream:
        lines = list(stream)
    for event in parse_events(lines):
        with suppress(ValueError, KeyError, TypeError):
            read_event(run, event)
    for found in filter(None, map(LLMC_LINE.match, lines)):
        # llm.c counts steps from 0, and repeats some after a resume. The last value stands.
        step, loss = int(found[1]), float(found[3])
        if found[2] == "trl":
            run.steps[step + 1] = {"loss": loss}
        else:
            run.val_losses[step] = loss
    if not run.losses and not run.val_losses:
        raise BadInput(f"{printable(file)} has no losses. It should be train_gpt's metrics.jsonl or llm.c's main.log.")
    return run


def source_folder(branch: Run) -> Path | None:
    """It is looked for where it lay relative to the branch, since a study is often moved whole, and then as typed."""
    if not branch.source:
        return None
    typed, out = branch.source
    for named in (Path(os.path.normpath(Path(branch.name) / os.path.relpath(typed, out))), Path(typed)):
        # --resume-from names a checkpoint, the folder of those, or the run's folder.
        for folder in (named, named.parent, named.parent.parent):
            if (folder / "metrics.jsonl").is_file() and (folder == named or "checkpoints" in named.parts[-2:]):
                return folder
    return None


def read_run(path: Path, branches: tuple[Path, ...] = ()) -> Run:
    """A branch gets the steps of its source up to where it began. `branches` are the runs that have led to this one."""
    run = read_own_steps(path)
    folder, seen = source_folder(run), (*branches, Path(run.name).resolve())
    if not folder or not run.steps or folder.resolve() in seen:
        return run
    try:
        source = read_run(folder, seen)
    except (BadInput, OSError):
        return run
    if run.source_id and source.id and run.source_id != source.id:  # Another run has been started in that folder.
        return run
    last = run.inherited_steps = min(run.steps) - 1

    def inherited(by_step: dict[int, Any]) -> dict[int, Any]:
        return {step: value for step, value in by_step.items() if step <= last}

    run.steps = inherited(source.steps) | run.steps
    if source.scored_on == run.scored_on:
        run.val_losses = inherited(source.val_losses) | run.val_losses
        for name, curve in run.source_losses.items():
            run.source_losses[name] = inherited(source.source_losses.get(name, {})) | curve
    return run


def varied_settings(runs: list[Run]) -> list[str]:
    """The settings that tell these apart. One that some lack, because another release wrote them, does not."""
    if not (runs := [run for run in runs if run.experiment]):
        return []
    experiments = [run.experiment for run in runs]

    def count(*names: str) -> int:
        return len({tuple(repr(settings.get(name)) for name in names) for settings in experiments})

    shared = [name for name in experiments[0] if all(name in settings for settings in experiments)]
    varied = [name for name in shared if count(name) > 1]
    return [name for name in varied if name not in runs[0].shape_settings or count("model", name) > count("model")]


def show_setting(name: str, value: Any) -> str:
    if isinstance(value, str) and value.startswith("/"):
        value = Path(*Path(value).parts[-2:])  # Saved paths are absolute, and their ends say most.
    shown = "default" if value is None else str(value).lower() if isinstance(value, bool) else value
    return f"{name.replace('_', '-')} {shown}"


def name_apart(runs: list[Run]) -> None:
    """Labels each run by the settings that differ. Where that is not enough, by its sharding, and then by its path.
    If the settings are too many for a label, the folders' names take their place."""
    known = [run for run in runs if run.experiment]
    if varied := varied_settings(runs):
        labels = [", ".join(show_setting(name, run.experiment[name]) for name in varied) for run in known]
        for run, label in zip(known, labels, strict=True):
            run.label = label if labels.count(label) == 1 else f"{label}, {run.label}"
    if varied and any(len(run.label) > LONGEST_LABEL for run in known):
        paths = [Path(run.name).resolve() for run in known]
        above = os.path.commonpath([path.parent for path in paths])
        for run, path in zip(known, paths, strict=True):
            run.label = str(path.relative_to(above))
    labels = [run.label for run in runs]
    for run in runs:
        if labels.count(run.label) > 1:
            run.label = run.name
        run.label = printable(run.label)


def differences(run: Run, first: Run) -> Curve:
    theirs = first.losses
    return {step: loss - theirs[step] for step, loss in run.losses.items() if step in theirs}


def describe(gaps: Curve) -> str:
    if not gaps:
        return "no step in common"
    if not all(map(math.isfinite, gaps.values())):
        return "not finite"
    largest = max(map(abs, gaps.values()))
    return f"within {largest:.2g}" if largest else "identical"
