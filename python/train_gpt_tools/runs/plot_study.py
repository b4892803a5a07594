"""The picture of runs with different settings: which has the lowest validation loss, and how each got there."""

import math
from dataclasses import replace
from typing import Any

from matplotlib import colormaps
from matplotlib.lines import Line2D

from train_gpt_tools.runs import plot_parts as parts
from train_gpt_tools.runs.curves import Curve, Run
from train_gpt_tools.runs.ranking import Place, is_mixed, ranked

TRAINING, WATCHED = "Training loss", "Watched data"
PANELS_IN_A_ROW = 4
DASHES = ("-", "--", ":", "-.")


def style_of(index: int) -> dict[str, Any]:
    """When the ten colours are used up, they come again with another kind of line."""
    return {"color": colormaps["tab10"](index % 10), "linestyle": DASHES[index // 10 % len(DASHES)]}


def draw_curves(axes: Any, curves: list[Curve], runs: list[Run], **style: Any) -> None:
    """The steps that a branch has inherited lie under those of its source, so that it is seen to leave it."""
    for index in sorted(range(len(runs)), key=lambda index: -runs[index].inherited_steps):
        steps = sorted(curves[index])
        axes.plot(steps, [curves[index][step] for step in steps], **style_of(index), **style)


def look_past_the_start(axes: Any, curves: list[Curve]) -> None:
    """The loss before training is far above all others, and would squeeze what differs into a corner."""
    later = [loss for curve in curves for step, loss in curve.items() if step > 0 and math.isfinite(loss)]
    if any(sum(step > 0 for step in curve) > 1 for curve in curves) and later and min(later) < max(later):
        margin = 0.05 * (max(later) - min(later))
        axes.set_ylim(min(later) - margin, max(later) + margin)


def draw_legend(axes: Any, places: list[Place]) -> None:
    """It stands beside the panel, and ranks the runs as the printed table does."""
    names_data = is_mixed(places)

    def entry(place: Place) -> str:
        loss = "" if place.loss is None else f"{place.loss:.4f}  "
        return loss + place.run.short_label + (f"  (data {place.data})" if names_data and place.data else "")

    parts.draw_legend(
        axes,
        [Line2D([], [], linewidth=2, **style_of(place.index)) for place in places],
        [entry(place) for place in places],
        title="Last losses, on different data" if names_data else None,
        alignment="left",
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
    )


def one_for_each_size(runs: list[Run]) -> list[Run]:
    """Runs that take the same memory share a bar. If several all do, there is nothing to show."""
    alike: dict[tuple[float, ...], list[Run]] = {}
    for run in runs:
        if run.memory:
            alike.setdefault(tuple(run.memory.values()), []).append(run)
    if len(runs) > 1 and len(alike) == 1:
        return []
    return [
        replace(first, label=first.label + (f" and {len(others)} more" if others else ""))
        for first, *others in alike.values()
    ]


def source_rows(runs: list[Run]) -> list[dict[str, list[Curve]]]:
    """A panel for each source of a mixture, and one for --watch-data. By title, it has each run's curve."""
    names = dict.fromkeys(name for run in runs for name in run.source_losses)
    panels = [(f"Validation: {name}", [run.source_losses.get(name, {}) for run in runs]) for name in names]
    if any(run.watched_losses for run in runs):
        panels.append((WATCHED, [run.watched_losses for run in runs]))
    return [dict(panels[first : first + PANELS_IN_A_ROW]) for first in range(0, len(panels), PANELS_IN_A_ROW)]


def picture(runs: list[Run]) -> Any:
    losses = {parts.VALIDATION: [run.val_losses for run in runs], TRAINING: [run.losses for run in runs]}
    panels = parts.small_panels(runs, losses)
    title = next(iter(panels))
    curves = panels.pop(title)
    sized = one_for_each_size(runs)
    large = max(4.4, 0.9 + 0.2 * len(runs))  # The legend has a line for each run.
    sources = source_rows(runs)
    figure, rows = parts.rows_of_figure([large] + [2.6] * (len(sources) + bool(panels)) + parts.memory_height(sized))

    axes = rows[0].subplots()
    draw_curves(axes, curves, runs, linewidth=1.5, marker="." if title == parts.VALIDATION else "")
    axes.set(title=title, xlabel="step")
    look_past_the_start(axes, curves)
    draw_legend(axes, ranked(runs))

    def draw_source(axes: Any, title: str, curves: list[Curve]) -> None:
        draw_curves(axes, curves, runs, linewidth=1.2, marker=".")
        if title != WATCHED:  # There the start is what the rest is compared with.
            look_past_the_start(axes, curves)

    for row, its_panels in zip(rows[1:], sources, strict=False):
        parts.draw_small_panels(row, its_panels, draw_source)
    if panels:
        row = rows[1 + len(sources)]
        parts.draw_small_panels(row, panels, lambda axes, _, curves: draw_curves(axes, curves, runs, linewidth=0.8))
    if sized:
        parts.draw_memory(rows[-1].subplots(), sized)
    return figure
