#!/usr/bin/env python3
"""Draws runs side by side: their loss, its difference from the first run's, and each one's memory.

    scripts/plot.py runs/a runs/b llm.c/log124M/main.log --out loss.png

A run is a folder that holds metrics.jsonl or llm.c's main.log, or one of those files. It may still be going.
"""

import argparse
import json
import math
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COLORS = ("#c3c9d1", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#1b1f24", "#d55e00", "#56b4e9")
MEMORY_COLORS = {
    "weights": "#1f3a5f",
    "gradients": "#3f6fa3",
    "optimizer": "#86add6",
    "buffers": "#e3b778",
    "activations": "#dfe3e8",
}
STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b949e",
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,
}
LLMC_LINE = re.compile(r"s:(\d+) (trl|tel):(-?(?:\d+\.\d+|nan|inf))\s")


class Failure(Exception):
    """Something that the user can put right."""


@dataclass
class Run:
    name: str
    label: str
    losses: dict[int, float] = field(default_factory=dict)  # By step, from 1.
    val_losses: dict[int, float] = field(default_factory=dict)  # By the number of updates before.
    memory: dict[str, float] = field(default_factory=dict)


def read_event(run: Run, event: dict[str, Any]) -> None:
    if event["event"] == "start" and "stage" in event:
        run.label = f"stage {event['stage']}, {event['ranks']} rank{'s' * (event['ranks'] > 1)}"
        if event["settings"]["reduce"] == "native":
            run.label += ", native"
    elif event["event"] in ("step", "val"):
        curve = run.losses if event["event"] == "step" else run.val_losses
        curve[int(event["step"])] = math.nan if event["loss"] is None else float(event["loss"])
    elif event["event"] == "end" and "bytes_per_rank" in event:
        run.memory = {part: float(event["bytes_per_rank"][part]) for part in MEMORY_COLORS}


def read_run(path: Path) -> Run:
    file = path
    if path.is_dir():
        file = path / "main.log" if not (path / "metrics.jsonl").exists() else path / "metrics.jsonl"
        if not file.exists():
            raise Failure(f"{path} holds neither metrics.jsonl nor main.log. Name the folder of one run.")
    name = os.path.normpath(file.parent if file.name in ("metrics.jsonl", "main.log") else file)
    run = Run(name, name)
    with file.open(errors="replace") as lines:
        for line in lines:
            if found := LLMC_LINE.match(line):
                # llm.c counts steps from 0, and repeats some after a resume. The last value stands.
                step, is_training = int(found[1]), found[2] == "trl"
                (run.losses if is_training else run.val_losses)[step + is_training] = float(found[3])
                continue
            try:
                read_event(run, json.loads(line))
            except (ValueError, KeyError, TypeError):
                continue  # A line cut short, or one of llm.c's others.
    if not run.losses and not run.val_losses:
        raise Failure(f"{file} has no losses. It should be train_gpt's metrics.jsonl or llm.c's main.log.")
    return run


def name_apart(runs: list[Run]) -> None:
    """Runs that were sharded alike are known by their paths."""
    labels = [run.label for run in runs]
    for run in runs:
        if labels.count(run.label) > 1:
            run.label = run.name


def differences(run: Run, first: Run) -> dict[int, float]:
    return {step: loss - first.losses[step] for step, loss in run.losses.items() if step in first.losses}


def describe(gaps: dict[int, float]) -> str:
    if not gaps:
        return "no step in common"
    if not all(map(math.isfinite, gaps.values())):
        return "not finite"
    largest = max(map(abs, gaps.values()))
    return f"within {largest:.2g}" if largest else "identical"


def draw_curve(axes: Any, curve: dict[int, float], index: int, count: int, label: str) -> None:
    """Equal curves hide each other, so the first is a wide band and the others take turns with their markers."""
    steps = sorted(curve)
    style: dict[str, Any] = (
        {"linewidth": 6, "solid_capstyle": "round"} if index == 0 and count > 1 else {"linewidth": 0.8}
    )
    if index > 0:
        turn = max(1, len(steps) // (5 * (count - 1)))
        marked = list(range(index * turn - 1, len(steps), (count - 1) * turn))
        style |= {
            "marker": "osD^vP"[(index - 1) % 6],
            "markevery": marked,
            "markersize": 6.5,
            "markeredgecolor": "white",
        }
    values = [curve[step] for step in steps]
    color = color_of(index, count)
    (line,) = axes.plot(steps, values, color=color, label=label, **style)
    if index > 0:
        axes.plot(steps, values, color=color, **style | {"linewidth": 0, "zorder": line.get_zorder() + 1})


def color_of(index: int, count: int) -> str:
    return COLORS[0] if index == 0 and count > 1 else COLORS[1 + max(0, index - 1) % (len(COLORS) - 1)]


def draw_losses(axes: Any, runs: list[Run]) -> None:
    for index, run in enumerate(runs):
        draw_curve(axes, run.losses, index, len(runs), run.label)
        steps = sorted(run.val_losses)
        rings = {"marker": "o", "markersize": 11, "fillstyle": "none", "linewidth": 0, "markeredgewidth": 0.8}
        axes.plot(steps, [run.val_losses[step] for step in steps], color=color_of(index, len(runs)), **rings)
    if any(run.val_losses for run in runs):
        axes.plot([], [], color="#57606a", label="validation", **rings)
    axes.set(title="Loss", xlabel="step")
    axes.legend(loc="upper right")


def draw_differences(axes: Any, runs: list[Run]) -> None:
    for index, run in enumerate(runs):
        gaps = differences(run, runs[0])
        draw_curve(axes, gaps, index, len(runs), f"{run.label}: {describe(gaps)}" if index else "")
    low, high = axes.get_ylim()
    axes.set(title=f"Loss minus that of {runs[0].label}", xlabel="step")
    axes.set_ylim(low, high + (high - low) * min(1.0, 0.11 * len(runs)))  # Room for the legend.
    axes.yaxis.set_major_formatter("{x:.2g}")
    axes.legend(loc="upper left")


def draw_memory(axes: Any, runs: list[Run]) -> None:
    most = max(sum(run.memory.values()) for run in runs)
    unit, scale = ("GB", 1e9) if most >= 1e9 else ("MB", 1e6)
    ends = [0.0] * len(runs)
    for part, color in MEMORY_COLORS.items():
        sizes = [run.memory[part] / scale for run in runs]
        bars = axes.barh(range(len(runs)), sizes, left=ends, height=0.68, color=color, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    states = [sum(run.memory[part] for part in ("weights", "gradients", "optimizer")) / scale for run in runs]
    notes = [f"{end:,.1f} {unit}, of which state {state:,.1f}" for end, state in zip(ends, states, strict=True)]
    axes.bar_label(bars, notes, padding=6, fontsize=9)
    axes.set_yticks(range(len(runs)), [run.label for run in runs])
    axes.set(title="Memory of a rank", xlim=(0, 1.27 * most / scale), ylim=(len(runs) - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False, labelcolor="black")
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(MEMORY_COLORS), handlelength=1)


def draw(runs: list[Run], out: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Failure(f"matplotlib is missing. Install it: {sys.executable} -m pip install matplotlib") from error

    sized = [run for run in runs if run.memory]
    heights = [4.0, 0.6 + 0.3 * len(sized)] if sized else [4.0]
    style: Any = STYLE
    with rc_context(style):
        figure: Any = Figure(figsize=(11, sum(heights)), dpi=120, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        curves = rows[0].subplots(1, min(2, len(runs)), squeeze=False)[0]
        draw_losses(curves[0], runs)
        if len(runs) > 1:
            draw_differences(curves[1], runs)
        if sized:
            draw_memory(rows[1].subplots(), sized)
        if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise Failure(f"--out {out} should end in .png, .svg or .pdf.")
        figure.savefig(out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", "-o", type=Path, default=Path("runs/plot.png"), help="the picture (runs/plot.png)")
    options = parser.parse_intermixed_args()
    try:
        runs = [read_run(path) for path in options.runs]
        name_apart(runs)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        draw(runs, options.out)
    except (Failure, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"plot.py: {message}", file=sys.stderr)
        return 2
    for run in runs[1:]:
        print(f"{run.label}: {describe(differences(run, runs[0]))}")
    print(f"Wrote {options.out}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
