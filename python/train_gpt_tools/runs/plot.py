"""Draws runs side by side, and ranks them by their last validation loss.

    %(prog)s runs/sweep/* --out sweep.png
    %(prog)s runs/a runs/b llm.c/log124M/main.log --labels a,b,llm.c --out loss.png

A run is a folder that holds metrics.jsonl or llm.c's main.log, or one of those files. It may still be going.
Runs are labelled by the settings in which they differ. Each is compared with the first, over the steps that both
have: how far apart their losses get, and the first step at which the loss or the gradient norm differs. A branch
has the steps that it inherited too.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.runs import plot_comparison, plot_study, ranking
from train_gpt_tools.runs.curves import Run, describe, differences, name_apart, read_run, varied_settings
from train_gpt_tools.runs.metrics import first_parting, printable
from train_gpt_tools.runs.plot_parts import STYLE


def draw(runs: list[Run], out: Path) -> None:
    should_agree = len(runs) > 1 and not varied_settings(runs)
    style: Any = STYLE
    with rc_context(style):
        figure = plot_comparison.picture(runs) if should_agree else plot_study.picture(runs)
        if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise BadInput(f"--out {printable(out)} should end in .png, .svg or .pdf.")
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)


def give_labels(runs: list[Run], given: str) -> None:
    labels = [label.strip() for label in given.split(",")]
    if len(labels) != len(runs) or not all(labels):
        raise BadInput(f"--labels needs one label for each run, with commas between them. There are {len(runs)} here.")
    for run, label in zip(runs, labels, strict=True):
        run.label = printable(label)


def print_differences(runs: list[Run]) -> None:
    for run in runs[1:]:
        print(f"{run.label}: {describe(differences(run, runs[0]))}")
    for run in runs[1:]:
        if parting := first_parting(run.steps, runs[0].steps):
            print(f"{run.label} parts from {runs[0].label} at step {parting}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", "-o", type=Path, default=Path("runs/plot.png"), help="the picture (runs/plot.png)")
    parser.add_argument("--labels", metavar="A,B", help="one for each run (the settings in which they differ)")
    parser.add_argument("--json", action="store_true", help="print only the ranking, as a list in JSON")
    options = parser.parse_intermixed_args()
    runs = [read_run(path) for path in options.runs]
    if options.labels is None:
        name_apart(runs)
    else:
        give_labels(runs, options.labels)
    draw(runs, options.out)

    places = ranking.ranked(runs)
    if options.json:
        print(json.dumps([place.as_json() for place in places]))
    else:
        print_differences(runs)
        if any(run.val_losses for run in runs):
            print("", *ranking.table(places), "", sep="\n")
        print(f"Wrote {printable(options.out)}.", flush=True)
    if ranking.is_mixed(places):
        has_mixtures = sum(bool(run.source_losses) for run in runs) > 1
        say(f"warning: {ranking.WARNING}" + f" {ranking.MIXTURES}" * has_mixtures)
