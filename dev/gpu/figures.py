"""Reads runs' metrics and plans for dev/gpu/parts.sh. It needs only the standard library.

Usage: figures.py QUESTION ARGUMENT...    Each question is a function below, and a RUN is a run's folder.
The answer is printed. The exit status is 1 if it is "no", or if the metrics lack what it takes.
"""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def events_in(run: str, kind: str) -> list[dict[str, Any]]:
    events = map(json.loads, Path(run, "metrics.jsonl").read_bytes().splitlines())
    return [event for event in events if event["event"] == kind]


def losses_of(run: str) -> list[float]:
    """Metrics have null for a loss that is not finite."""
    return [step["loss"] or math.nan for step in events_in(run, "step")]


def mean_of(run: str, field: str) -> float:
    """Over the later half of the steps, since the first ones warm up."""
    steps = events_in(run, "step")
    later = steps[len(steps) // 2 :]
    return float(sum(step[field] * step["seconds"] for step in later) / sum(step["seconds"] for step in later))


def weights_hash(run: str) -> bool:
    print(events_in(run, "end")[-1]["weights_hash"])
    return True


def losses_agree(run: str, reference: str, percent: str) -> bool:
    """At every step."""
    ours, theirs = losses_of(run), losses_of(reference)
    if not ours or len(ours) != len(theirs) or not all(map(math.isfinite, ours + theirs)):
        print("a loss is missing or not finite")
        return False
    worst = max(100 * abs(ours[step] / theirs[step] - 1) for step in range(len(ours)))
    print(f"losses within {worst:.2g}% (limit {percent}%)")
    return worst <= float(percent)


def last_losses_agree(run: str, reference: str, percent: str) -> bool:
    return 100 * abs(losses_of(run)[-1] / losses_of(reference)[-1] - 1) < float(percent)


def has_learned(run: str) -> bool:
    losses = losses_of(run)
    print(f"went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[-1] < 0.95 * losses[0]


def speed(run: str) -> bool:
    """train_gpt gives the MFU only for cards whose rated peak it knows."""
    utilization = f", {100 * mean_of(run, 'mfu'):.1f}% MFU" if "mfu" in events_in(run, "step")[-1] else ""
    print(f"{mean_of(run, 'tokens_per_second'):,.0f} tokens/s{utilization}")
    return True


def speedup(run: str, reference: str) -> bool:
    print(f"{mean_of(run, 'tokens_per_second') / mean_of(reference, 'tokens_per_second'):.2f}x")
    return True


def mfu_against(run: str, gigaflops: str) -> bool:
    """Operations are counted as for train_gpt's MFU: for each token, 6 a parameter, and 6 L C T for attention."""
    start = events_in(run, "start")[-1]
    L, C, T = (start["settings"][name] for name in ("layers", "width", "seq_len"))
    operations = mean_of(run, "tokens_per_second") * 6 * (start["parameters"] + L * C * T)
    print(f"{100 * operations / (float(gigaflops) * 1e9):.1f}%")
    return True


def is_too_large() -> bool:
    """Of the plan on standard input. A plan that was refused has no "fits"."""
    return json.load(sys.stdin).get("fits") is False


QUESTIONS: list[Callable[..., bool]] = [
    *(weights_hash, losses_agree, last_losses_agree, has_learned),
    *(speed, speedup, mfu_against, is_too_large),
]

if __name__ == "__main__":
    question = {function.__name__: function for function in QUESTIONS}[sys.argv[1]]
    try:
        sys.exit(0 if question(*sys.argv[2:]) else 1)
    except (OSError, LookupError, ValueError, ZeroDivisionError) as error:
        sys.exit(f"{' '.join(sys.argv[1:])}: a figure is missing ({error!r})")
