"""Orders runs by their last validation loss, and tells which of those losses can be compared."""

import math
from dataclasses import dataclass

from train_gpt_tools.runs.curves import Run

WARNING = "the runs did not all validate on the same data. Compare only those with the same number under `data`."


@dataclass(frozen=True)
class Place:
    run: Run
    index: int  # Of the run, in the order in which they were named.
    step: int | None  # These three are None for a run without validation.
    loss: float | None
    data: int | None  # From 1. It is equal for runs that scored the same tokens, and None if that is unknown.

    def as_json(self) -> dict[str, object]:
        loss = self.loss if self.loss is not None and math.isfinite(self.loss) else None
        return {"run": self.run.name, "label": self.run.label, "val_loss": loss, "step": self.step, "data": self.data}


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
    def row(loss: str, step: object, data: object, label: str) -> str:
        return f"{loss:>15}  {step!s:>7}  " + (f"{data!s:>4}  " if is_mixed(places) else "") + label

    lines = [row("validation loss", "step", "data", "run")]
    for place in places:
        loss = "none" if place.loss is None else f"{place.loss:.4f}"
        lines.append(row(loss, "" if place.step is None else place.step, place.data or "", place.run.label))
    return lines
