"""Checks builds against the hashes in table.txt, or renews those hashes. dev/tests/bits/bits.mk runs it."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import inputs
import reference

from train_gpt_tools import command
from train_gpt_tools.command import BadInput
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.metrics import Event, events_of
from train_gpt_tools.runs.verify import arithmetic_of

TABLE = Path("dev/tests/bits/table.txt")
# No vector's width divides these sizes, and a sequence is longer than one tile of attention.
SIZES = {
    "GPT2": "--model tiny --vocab 256 --layers 2 --width 42 --heads 2 --context 45",
    "LLAMA": "--model llama:tiny --vocab 256 --layers 2 --width 44 --heads 2 --kv-heads 1 --mlp-width 133 --context 45",
}
BRIEFLY = "--steps 3 --warmup 1 --lr 0.01 --micro-batch 2 --batch-tokens 270 --val-batches 1 --generate 6"
CURVE = ("step", "loss", "grad_norm", "lr", "tokens")


@dataclass
class Run:
    line: int
    hashes: list[str]
    page: str  # Of the docs, if the run is one that they show.
    flags: str

    def __str__(self) -> str:
        return "  ".join([*self.hashes, f"{self.page}: {self.flags}" if self.page else self.flags])


def read_table() -> tuple[list[str], str, list[Run]]:
    """Its lines, the name of its arithmetic, and its runs."""
    lines, arithmetic, runs = TABLE.read_text().splitlines(), "", []
    for number, line in enumerate(lines):
        if line.startswith("CPU arithmetic"):
            arithmetic = line
        elif parts := re.fullmatch(r"((?:[0-9a-f]{16} +)*)(?:(\S+\.md): )?([^#]+)", line):
            runs.append(Run(number, parts[1].split(), parts[2] or "", parts[3]))
    return lines, arithmetic, runs


class Build:
    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program.resolve(), folder
        self.is_emulated = program.parent.name == "aarch64"
        self.computed_on = self.train("--layers 1 --width 8 --steps 0 -v 0 -g 0", 1, 1)[0]["computed_on"]
        self.arithmetic = arithmetic_of(self.computed_on).partition(",")[0]
        self.fuses = not self.arithmetic.endswith(" unfused")
        self.version = self.arithmetic.removesuffix(" unfused")

    def train(self, flags: str, ranks: int, threads: int | None) -> list[Event]:
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a72"]
        start = qemu if self.is_emulated else [*launch.launcher(), "-np", str(ranks)]
        out = tempfile.mkdtemp(dir=self.folder)
        words = [*start, str(self.program), *flags.split(), "--device", "cpu", "--checkpoint-every", "0", "--out", out]
        words += ["--threads", str(threads)] if threads else []
        done = subprocess.run(words, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode != 0:
            raise BadInput(f"{self.program} {flags}: {launch.last_words(done.stderr, done.returncode)}")
        return events_of(Path(out))

    def hashes(self, run: Run, turn: int) -> list[str]:
        """Each turn has other numbers of ranks and threads, and another stage, none of which may change a bit."""
        if run.page:
            return [self.train(run.flags, 2, None)[-1]["weights_hash"]]
        # A flag of the run's own takes the place of a common one.
        words = " ".join(SIZES.get(word, word) for word in [BRIEFLY, *run.flags.split()]).split()
        flags = " ".join(f"{flag} {value}" for flag, value in dict(zip(words[::2], words[1::2], strict=True)).items())
        events = self.train(f"{flags} --val-from-start --stage {turn % 4}", 1 + turn % 2, 1 + turn % 3)
        curve = [[event.get(name) for name in CURVE] for event in events if event["event"] in ("step", "val", "sample")]
        return [events[-1]["state_hash"], hashlib.sha256(json.dumps(curve).encode()).hexdigest()[:16]]


def check(builds: list[Build], with_docs: bool, without: str | None) -> int:
    _, version, runs = read_table()
    faults = reference.faults(version) if with_docs else []
    for number, build in enumerate(builds):
        found = [] if build.version == version else [f"it has {build.version}, and the table {version}"]
        chosen = [run for run in runs if not run.page or (with_docs and build.fuses and run.page != without)]
        for turn, run in enumerate(chosen, number):
            expected, hashes = run.hashes[:2] if build.fuses else run.hashes[2:], build.hashes(run, turn)
            if hashes != expected:
                found.append(f"{run.flags} gives {' '.join(hashes)}, and not {' '.join(expected) or 'nothing'}")
            elif run.page and hashes[0] not in Path(run.page).read_text():
                found.append(f"{run.page} does not show {hashes[0]}, the hash of {run.flags}")
        name = os.path.relpath(build.program)
        where = "qemu" if build.is_emulated else build.computed_on.partition(", train_gpt")[0]
        if not found:
            print(f"ok      {len(chosen)} runs of {name} have the table's hashes, on {where}", flush=True)
        faults += [f"{name}: {fault}" for fault in found]
    for fault in faults:
        print(f"FAILED  {fault}")
    if faults:
        print("If the bits were meant to change, raise the version in kernels/cpu/device.h, and run make renew-bits.")
    return 1 if faults else 0


def renew(fused: Build, unfused: Build, text: Path | None) -> int:
    lines, version, runs = read_table()
    if not fused.fuses or unfused.fuses or fused.version != unfused.version:
        raise BadInput("this needs a build with fused multiply-adds and one without, from the same sources.")
    rise = int(fused.version.split()[-1]) - int(version.split()[-1])
    if rise < 0:
        raise BadInput(f"the table has {version}, which is later than this build's {fused.version}.")

    pages = {run.page: Path(run.page).read_text() for run in runs if run.page}
    for run in runs:
        hashes = fused.hashes(run, 0) + ([] if run.page else unfused.hashes(run, 0))
        if run.hashes and run.hashes != hashes:
            if rise == 0:
                raise BadInput(
                    f"the hashes of {run.flags} have moved. Raise the version in kernels/cpu/device.h first."
                )
            if run.page:
                pages[run.page] = pages[run.page].replace(run.hashes[0], hashes[0])
        run.hashes = hashes
        lines[run.line] = str(run)
    lines[lines.index(version)] = fused.version

    # The longest part comes before any file is written, so that an interruption leaves them all as they were.
    reference.renew(fused.program, fused.version, text)
    for page, words in pages.items():
        Path(page).write_text(words)
    TABLE.write_text("\n".join(lines) + "\n")
    print(f"The table and the docs have the hashes of {fused.version}.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("check", "renew"))
    parser.add_argument("programs", nargs="+", type=Path, help="to renew: one that fuses, and one that does not")
    parser.add_argument("--docs", action="store_true", help="also check the hashes that the docs show")
    parser.add_argument("--without", metavar="PAGE", help="but not those of this page")
    parser.add_argument("--text", type=Path, help="TinyShakespeare, for the reference run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs.write_all(Path(folder))
        builds = [Build(program, Path(folder)) for program in arguments.programs]
        if arguments.action == "check":
            return check(builds, arguments.docs, arguments.without)
        return renew(builds[0], builds[-1], arguments.text)


if __name__ == "__main__":
    command.run(main)
