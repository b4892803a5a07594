"""Draws one round of one rank from a trace: what it computed, above what it communicated meanwhile.

    mpirun -np 2 ./train_gpt --steps 4 --trace runs/trace.json
    %(prog)s runs/trace.json --out timeline.png

A round is one micro-batch's forward and backward pass on each rank. Perfetto shows the whole trace.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from train_gpt_tools.command import BadInput
from train_gpt_tools.runs.metrics import printable

COMPUTE, COMMUNICATION = 0, 1
COLORS = {
    "forward": "#86add6",
    "backward": "#3f6fa3",
    "update": "#1f3a5f",
    "waiting": "#d1242f",
    "gather weights": "#e69f00",
    "exchange gradients": "#009e73",
    "add gradients": "#8fd3bd",
    "norm": "#8b949e",
}
KINDS = {
    "waiting": "waiting",
    "adamw": "update",
    "clip scale": "update",
    "all-gather": "gather weights",
    "all-to-all": "exchange gradients",
    "reduce-scatter": "exchange gradients",
    "all-reduce": "exchange gradients",
    "add gradients": "add gradients",
    "sum of squares": "norm",
}


@dataclass(frozen=True, order=True)
class Span:
    start: float  # Milliseconds.
    length: float
    lane: int
    name: str

    @property
    def end(self) -> float:
        return self.start + self.length


def read_spans(path: Path, rank: int) -> list[Span]:
    try:
        events = [event for event in json.loads(path.read_bytes())["traceEvents"] if event["ph"] == "X"]
        spans = [Span(e["ts"] / 1e3, e["dur"] / 1e3, e["tid"], e["name"]) for e in events if e["pid"] == rank]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} is not a whole trace from train_gpt --trace.") from error
    if not spans:
        raise BadInput(f"{path} has nothing for --rank {rank}.")
    return sorted(spans)


def cut_round(spans: list[Span], number: int) -> list[Span]:
    """From the embedding to its gradient, with the waits just before, and with time counted from there."""
    compute = [span for span in spans if span.lane == COMPUTE]
    firsts = [i for i, span in enumerate(compute) if span.name == "embedding"]
    lasts = [span for span in compute if span.name == "embedding backward"]
    rounds = min(len(firsts), len(lasts))
    if not 1 <= number <= rounds:
        raise BadInput(f"there is no --round {number}: the trace has {rounds}.")
    first = firsts[number - 1]
    while first > 0 and compute[first - 1].name == "waiting":
        first -= 1
    begin, end = compute[first].start, lasts[number - 1].end
    return [
        Span(max(span.start, begin) - begin, min(span.end, end) - max(span.start, begin), span.lane, span.name)
        for span in spans
        if span.end > begin and span.start < end
    ]


def summarize(spans: list[Span]) -> str:
    length = max(span.end for span in spans)
    busy = sum(span.length for span in spans if span.lane == COMMUNICATION)
    waited = sum(span.length for span in spans if span.name == "waiting")
    return f"a round of {length:,.1f} ms: communication takes {busy:,.1f} ms, and compute waits {waited:,.1f} ms"


def draw(spans: list[Span], title: str, out: Path) -> None:
    figure: Any = Figure(figsize=(11, 2.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    # By time, not by name: recomputation runs forward operations in the backward pass.
    turn = min(span.start for span in spans if span.name.endswith("backward"))
    bars: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for span in spans:
        kind = KINDS.get(span.name, "forward" if span.start < turn else "backward")
        bars.setdefault((kind, span.lane), []).append((span.start, span.length))
    for (kind, lane), extents in bars.items():
        outline = {"edgecolor": "white", "linewidth": 0.3} if kind in ("forward", "backward") else {"linewidth": 0}
        axes.broken_barh(extents, (lane - 0.4, 0.8), facecolor=COLORS[kind], **outline)

    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_yticks([COMPUTE, COMMUNICATION], ["compute", "communication"])
    axes.set(xlim=(0, max(span.end for span in spans)), ylim=(1.55, -0.5), xlabel="milliseconds")
    axes.tick_params(left=False, color="#8b949e")
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.spines["bottom"].set_color("#8b949e")
    shown = [Patch(color=color, label=kind) for kind, color in COLORS.items() if any(kind == key for key, _ in bars)]
    figure.legend(handles=shown, loc="outside lower center", ncols=len(shown), frameon=False, handlelength=1)
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise BadInput(f"--out {out} should end in .png, .svg or .pdf.")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a file from train_gpt --trace")
    parser.add_argument("--out", "-o", type=Path, default=Path("runs/trace.png"), help="the picture (runs/trace.png)")
    parser.add_argument("--rank", type=int, default=0, help="(0)")
    parser.add_argument("--round", type=int, default=1, help="counted from 1 over all the traced steps (1)")
    options = parser.parse_args()
    spans = cut_round(read_spans(options.trace, options.rank), options.round)
    title = f"Rank {options.rank}, {summarize(spans)}"
    draw(spans, title, options.out)
    print(f"{title}.\nWrote {printable(options.out)}.")
