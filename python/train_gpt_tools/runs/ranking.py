"""Orders runs by their last validation loss, and tells which of those losses can be compared."""

import math
from dataclasses import dataclass

from train_gpt_tools.runs.curves import Run

WARNING = "the runs did not all validate on the same data. Compare only those with the same number under `data`."
MIXTURES = "Each weights its sources in its own way, unless they all name one mixture as --val-data."


@dataclass(frozen=True)
class Place:
    run: Run
    index: int  # Of the run, in the order in which they were named.
    step: int | None  # These three are None for a run without validation.
    loss: float | None
    data: int | None  # From 1. It is equal for runs that scored the same tokens, and None if that is unknown.

    def source_losses(self) -> dict[str, float]:
        return {name: curve[self.step] for name, curve in self.run.source_losses.items() if self.step in curve}

    def as_json(self) -> dict[str, object]:
        def finite(loss: float | None) -> float | None:
            return loss if loss is not None and math.isfinite(loss) else None

        sources = {name: finite(loss) for name, loss in self.source_losses().items()}
        fields = {"val_loss": finite(self.loss), "step": self.step, "data": self.data}
        return {"run": self.run.name, "label": self.run.label, **fields, **({"sources": sources} if sources else {})}


def ranked(runs: list[Run]) -> list[Place]:
    """The best first. Those whose loss is not finite come last but for those that have none."""
    sets = list(dict.fromkeys(run.scored_on for run in runs if run.scored_on))
    places = []
    for index, run in enumerate(runs):
        if (step := max(run.val_losses, default=None)) is None:
            places.append(Place(run, index, None, None, None))
        else:
            data = 1 + sets.index(run.scored_on) if run.scored_on else None
            places.append(Place(run, index, step, run.val_losses[step], data))

    def order(place: Place) -> tuple[bool, float]:
        return place.loss is None, math.inf if place.loss is None or math.isnan(place.loss) else place.loss

    return sorted(places, key=order)


def is_mixed(places: list[Place]) -> bool:
    return any((place.data or 0) > 1 for place in places)


def table(places: list[Place]) -> list[str]:
    """The sources of mixtures have a column each."""
    sources = list(dict.fromkeys(name for place in places for name in place.source_losses()))

    def row(loss: str, source_cells: list[str], step: object, data: object, label: str) -> str:
        each = "".join(f"{cell:>{max(7, len(name))}}  " for cell, name in zip(source_cells, sources, strict=True))
        return f"{loss:>15}  {each}{step!s:>7}  " + (f"{data!s:>4}  " if is_mixed(places) else "") + label

    lines = [row("validation loss", sources, "step", "data", "run")]
    for place in places:
        loss, its = "none" if place.loss is None else f"{place.loss:.4f}", place.source_losses()
        cells = [f"{its[name]:.4f}" if name in its else "" for name in sources]
        lines.append(row(loss, cells, "" if place.step is None else place.step, place.data or "", place.run.label))
    return lines
