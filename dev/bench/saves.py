#!/usr/bin/env python3
"""Times the pause of a save, on one rank with all cores, beside a plain copy and PyTorch's async_save.

All three move the same bytes: three fp32 tensors for each parameter. Each figure is the median of three saves.

    plain copy     one memcpy, into memory that has been written before
    async_save     the time until that call returns, as it comes and with a stager that keeps its memory between saves
    overlapping    the mean time of the steps during which a save was in flight, over the median of the others
    pausing save   the run's last save, for which training waits

TRAIN_GPT names the executable. The files go to the folder for temporary files, which TMPDIR sets.
"""

import json
import shutil
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "twin"))

from failure import Parser, require, run_main
from programs import from_launch_sh, run
from report import ratio, table

MODELS = {"d12 (124M)": ["--model", "d12"], "a tenth": ["--model", "d12", "--width", "164", "--heads", "4"]}
SAVES = 3
STEPS_BETWEEN = 14


@dataclass(frozen=True)
class Ours:
    pause: float
    last_pause: float
    overlapping: list[float]  # The seconds of each such step.
    others: list[float]
    sizes: dict[str, int]  # Each parameter's elements.


def train(model: list[str], out: Path) -> Ours:
    steps = (SAVES + 1) * STEPS_BETWEEN
    flags = ["--device", "cpu", "-b", "1", "-t", "128", "-d", "128", "-v", "0", "-g", "0", "--keep", "1"]
    run([*from_launch_sh("launch"), "1", *model, *flags, "-x", str(steps), "-n", str(STEPS_BETWEEN)], out)

    pauses: list[float] = []
    overlapping: list[float] = []
    others: list[float] = []
    is_in_flight = False
    for event in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()):
        if event["event"] == "checkpoint":
            pauses.append(event["paused_seconds"])
            is_in_flight = False
        elif event["event"] == "step" and event["step"] > 1:  # The first step warms up.
            (overlapping if is_in_flight else others).append(event["seconds"])
            is_in_flight = is_in_flight or event["step"] % STEPS_BETWEEN == 0
    manifest = json.loads((out / "checkpoints" / f"step_{steps:08}" / "manifest.json").read_text())
    sizes = {name: end - begin for name, (begin, end) in manifest["files"][0]["ranges"].items()}
    shutil.rmtree(out)
    return Ours(median(pauses[:-1]), pauses[-1], overlapping, others, sizes)


def plain_copy(size: int) -> float:
    source, target = bytearray(b"a") * size, memoryview(bytearray(b"b") * size)
    times = []
    for _ in range(SAVES):
        start = time.perf_counter()
        target[:] = source
        times.append(time.perf_counter() - start)
    return median(times)


def async_save(state: dict[str, Any], out: Path, keeps_memory: bool) -> float:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    stager = None
    if keeps_memory:
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        stager = DefaultStager(options)
        stager.stage(state)  # This takes the memory, which train_gpt too does before its first step.
    times = []
    for _ in range(SAVES):
        start = time.perf_counter()
        saving: Any = checkpoint.async_save(state, checkpoint_id=out, async_stager=stager, no_dist=True)
        times.append(time.perf_counter() - start)
        saving.result()
        shutil.rmtree(out)
    return median(times)


def measure(model: list[str], out: Path) -> dict[str, str]:
    import torch

    ours = train(model, out)
    size = 12 * sum(ours.sizes.values())
    peers = {"plain copy": plain_copy(size)}
    kinds = ("master", "mean", "variance")
    state = {f"{name}.{kind}": torch.ones(count) for name, count in ours.sizes.items() for kind in kinds}
    peers["async_save"] = async_save(state, out, keeps_memory=False)
    peers["async_save, memory kept"] = async_save(state, out, keeps_memory=True)

    figures = {"a checkpoint": f"{size / 1e6:,.0f} MB", "our pause": f"{ours.pause:.3f} s"}
    for name, seconds in peers.items():
        figures[name] = f"{seconds:.3f} s"
        figures[f"our pause / {name}"] = ratio(ours.pause, seconds)
    step = median(ours.others)
    return figures | {
        "a step": f"{step:.3f} s",
        "overlapping steps a save": f"{len(ours.overlapping) / SAVES:.1f}",
        "their time / a step's": ratio(mean(ours.overlapping), step),
        "lost in them, a save": f"{(sum(ours.overlapping) - step * len(ours.overlapping)) / SAVES:.3f} s",
        "a pausing save": f"{ours.last_pause:.3f} s",
    }


def main() -> int:
    Parser(__doc__).parse_args()
    require("torch")
    warnings.filterwarnings("ignore", message="torch.distributed is")  # It says that there is only one process.
    with tempfile.TemporaryDirectory() as scratch:
        columns = [measure(model, Path(scratch) / "run") for model in MODELS.values()]
    cells = {name: [column[name] for column in columns] for name in columns[0]}
    print(table(list(MODELS), dict.fromkeys(cells, ""), cells))
    return 0


if __name__ == "__main__":
    run_main(main)
