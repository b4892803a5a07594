"""The picture of runs that should agree, such as those of `compare`: their losses, and how far those differ."""

from typing import Any

from train_gpt_tools.runs import plot_parts as parts
from train_gpt_tools.runs.curves import Curve, Run, describe, differences
from train_gpt_tools.runs.metrics import first_parting

LABELLED = "labelled"
COLORS = ("#c3c9d1", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#1b1f24", "#d55e00", "#56b4e9")


def draw_curve(axes: Any, curve: Curve, index: int, count: int, label: str) -> None:
    """Equal curves hide each other, so the first is a wide band and the others take turns with their markers."""
    steps = sorted(curve)
    style: dict[str, Any] = {"linewidth": 6, "solid_capstyle": "round"} if index == 0 else {"linewidth": 0.8}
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
    color = color_of(index)
    (line,) = axes.plot(steps, values, color=color, label=label, gid=LABELLED if label else None, **style)
    if index > 0:
        axes.plot(steps, values, color=color, **style | {"linewidth": 0, "zorder": line.get_zorder() + 1})


def color_of(index: int) -> str:
    return COLORS[0] if index == 0 else COLORS[1 + (index - 1) % (len(COLORS) - 1)]


def draw_legend(axes: Any, place: str) -> None:
    lines = [line for line in axes.get_lines() if line.get_gid() == LABELLED]
    parts.draw_legend(axes, lines, [line.get_label() for line in lines], loc=place)


def draw_losses(axes: Any, runs: list[Run]) -> None:
    for index, run in enumerate(runs):
        draw_curve(axes, run.losses, index, len(runs), run.short_label)
    axes.set(title="Loss", xlabel="step")
    draw_legend(axes, "upper right")


def draw_differences(axes: Any, runs: list[Run]) -> None:
    for index, run in enumerate(runs):
        gaps = differences(run, runs[0])
        label = f"{run.short_label}: {describe(gaps)}" if index else ""
        if parting := first_parting(run.steps, runs[0].steps):
            axes.axvline(parting, color=color_of(index), linewidth=0.8, linestyle=":")
            label += f", parts at step {parting}"
        draw_curve(axes, gaps, index, len(runs), label)
    low, high = axes.get_ylim()
    axes.set(title=f"Loss minus that of {runs[0].short_label}", xlabel="step")
    axes.set_ylim(low, high + (high - low) * min(1.0, 0.11 * len(runs)))  # Room for the legend.
    axes.yaxis.set_major_formatter("{x:.2g}")
    draw_legend(axes, "upper left")


def draw_small_panel(axes: Any, title: str, curves: list[Curve]) -> None:
    for index, curve in enumerate(curves):
        draw_curve(axes, curve, index, len(curves), "")
        if title == parts.VALIDATION:  # It has few points, and a line through only one would not show.
            axes.plot(list(curve), list(curve.values()), ".", color=color_of(index))


def picture(runs: list[Run]) -> Any:
    panels = parts.small_panels(runs, {parts.VALIDATION: [run.val_losses for run in runs]})
    sized = [run for run in runs if run.memory]
    figure, rows = parts.rows_of_figure([4.0] + [2.6] * bool(panels) + parts.memory_height(sized))
    left, right = rows[0].subplots(1, 2)
    draw_losses(left, runs)
    draw_differences(right, runs)
    if panels:
        parts.draw_small_panels(rows[1], panels, draw_small_panel)
    if sized:
        parts.draw_memory(rows[-1].subplots(), sized)
    return figure
