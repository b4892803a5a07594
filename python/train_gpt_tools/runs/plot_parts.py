"""What both of plot's pictures have: the style, a row of small panels, and the memory."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from train_gpt_tools.runs.curves import Curve, Run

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
VALIDATION = "Validation loss"
FIELDS = {"Gradient norm": "grad_norm", "Learning rate": "lr", "Tokens a second": "tokens_per_second"}


def rows_of_figure(heights: list[float]) -> tuple[Any, Any]:
    """A figure, and its rows. The heights are in inches."""
    figure: Any = Figure(figsize=(11, sum(heights)), dpi=120, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    return figure, figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]


def draw_legend(axes: Any, lines: list[Any], labels: list[str], **style: Any) -> None:
    """The labels are set afterwards, because matplotlib passes over one that begins with an underscore."""
    legend = axes.legend(lines, [" "] * len(lines), **style)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def small_panels(runs: list[Run], losses: dict[str, list[Curve]]) -> dict[str, list[Curve]]:
    """By title, each run's curve, with `losses` first. A panel for which no run has a value is left out."""
    panels = losses | {title: [run.curve(name) for run in runs] for title, name in FIELDS.items()}
    return {title: curves for title, curves in panels.items() if any(curves)}


def draw_small_panels(row: Any, panels: dict[str, list[Curve]], draw: Callable[[Any, str, list[Curve]], None]) -> None:
    for axes, title in zip(row.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, title, panels[title])
        axes.set(title=title, xlabel="step")
        if title in FIELDS:
            axes.set_ylim(bottom=0)


def memory_height(runs: list[Run]) -> list[float]:
    """That of its row, if it has one."""
    return [0.6 + 0.3 * len(runs)] if runs else []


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
    axes.set_yticks(range(len(runs)), [run.short_label for run in runs])
    axes.set(title="Memory of a rank", xlim=(0, 1.27 * most / scale), ylim=(len(runs) - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False, labelcolor="black")
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(MEMORY_COLORS), handlelength=1)
