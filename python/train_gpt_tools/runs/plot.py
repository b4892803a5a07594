"""Draws runs side by side: training and validation loss, gradient norm, learning rate, speed and memory.

    %(prog)s runs/sweep/* --out sweep.png
    %(prog)s runs/a runs/b llm.c/log124M/main.log --out loss.png

A run is a folder that holds metrics.jsonl or llm.c's main.log, or one of those files. It may still be going.
Runs are labelled by the settings in which they differ. Each is compared with the first, over the steps that both
have: how far apart their losses get, and the first step at which the loss or the gradient norm differs.
"""

import argparse
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from train_gpt_tools.command import BadInput
from train_gpt_tools.runs.curves import Curve, Run, describe, differences, name_apart, read_run
from train_gpt_tools.runs.metrics import first_parting, printable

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


def draw_curve(axes: Any, curve: Curve, index: int, count: int, label: str) -> None:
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
    axes.set(title="Loss", xlabel="step")
    axes.legend(loc="upper right")


def draw_differences(axes: Any, runs: list[Run]) -> None:
    for index, run in enumerate(runs):
        gaps = differences(run, runs[0])
        label = f"{run.label}: {describe(gaps)}" if index else ""
        if parting := first_parting(run.steps, runs[0].steps):
            axes.axvline(parting, color=color_of(index, len(runs)), linewidth=0.8, linestyle=":")
            label += f", parts at step {parting}"
        draw_curve(axes, gaps, index, len(runs), label)
    low, high = axes.get_ylim()
    axes.set(title=f"Loss minus that of {runs[0].label}", xlabel="step")
    axes.set_ylim(low, high + (high - low) * min(1.0, 0.11 * len(runs)))  # Room for the legend.
    axes.yaxis.set_major_formatter("{x:.2g}")
    axes.legend(loc="upper left")


def small_panels(runs: list[Run]) -> dict[str, list[Curve]]:
    """By title, each run's curve. A panel for which no run has a value is left out."""
    fields = {"Gradient norm": "grad_norm", "Learning rate": "lr", "Tokens a second": "tokens_per_second"}
    panels = {"Validation loss": [run.val_losses for run in runs]}
    panels |= {title: [run.curve(name) for run in runs] for title, name in fields.items()}
    return {title: curves for title, curves in panels.items() if any(curves)}


def draw_small_panel(axes: Any, title: str, curves: list[Curve]) -> None:
    for index, curve in enumerate(curves):
        draw_curve(axes, curve, index, len(curves), "")
        if title == "Validation loss":  # It has few points, and a line through only one would not show.
            axes.plot(list(curve), list(curve.values()), ".", color=color_of(index, len(curves)))
    axes.set(title=title, xlabel="step")
    if title != "Validation loss":
        axes.set_ylim(bottom=0)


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
    panels, sized = small_panels(runs), [run for run in runs if run.memory]
    heights = [4.0] + [2.6] * bool(panels) + [0.6 + 0.3 * len(sized)] * bool(sized)
    style: Any = STYLE
    with rc_context(style):
        figure: Any = Figure(figsize=(11, sum(heights)), dpi=120, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        curves = rows[0].subplots(1, min(2, len(runs)), squeeze=False)[0]
        draw_losses(curves[0], runs)
        if len(runs) > 1:
            draw_differences(curves[1], runs)
        if panels:
            for axes, title in zip(rows[1].subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
                draw_small_panel(axes, title, panels[title])
        if sized:
            draw_memory(rows[-1].subplots(), sized)
        if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise BadInput(f"--out {printable(out)} should end in .png, .svg or .pdf.")
        figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", "-o", type=Path, default=Path("runs/plot.png"), help="the picture (runs/plot.png)")
    options = parser.parse_intermixed_args()
    runs = [read_run(path) for path in options.runs]
    name_apart(runs)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    draw(runs, options.out)
    for run in runs[1:]:
        print(f"{run.label}: {describe(differences(run, runs[0]))}")
    for run in runs[1:]:
        if parting := first_parting(run.steps, runs[0].steps):
            print(f"{run.label} parts from {runs[0].label} at step {parting}.")
    print(f"Wrote {printable(options.out)}.")
