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

    @property
    def type(self) -> str:
        return "bf16" if "--precision bf16" in self.flags else "fp32"

    def __str__(self) -> str:
        return "  ".join([*self.hashes, f"{self.page}: {self.flags}" if self.page else self.flags])


def read_table() -> tuple[list[str], dict[str, str], list[Run]]:
    """Its lines, the name of each type's arithmetic, and its runs."""
    lines, versions, runs = TABLE.read_text().splitlines(), {}, []
    for number, line in enumerate(lines):
        if parts := re.fullmatch(r"(fp32|bf16): (CPU arithmetic .*)", line):
            versions[parts[1]] = parts[2]
        elif parts := re.fullmatch(r"((?:[0-9a-f]{16} +)*)(?:(\S+\.md): )?([^#]+)", line):
            runs.append(Run(number, parts[1].split(), parts[2] or "", parts[3]))
    return lines, versions, runs


class Build:
    def __init__(self, program: Path, folder: Path, environment: dict[str, str] | None = None) -> None:
        self.program, self.folder, self.environment = program.resolve(), folder, os.environ | (environment or {})
        self.is_emulated = program.parent.name == "aarch64"
        self.versions = {}
        for kind in ("fp32", "bf16"):
            start = self.train(f"--layers 1 --width 8 --steps 0 -v 0 -g 0 --precision {kind}", 1, 1)[0]
            arithmetic = arithmetic_of(start["computed_on"]).partition(",")[0]
            self.versions[kind] = arithmetic.removesuffix(" unfused")
        self.fuses = not arithmetic.endswith(" unfused")
        self.bf16_hardware: str = start["computed_on"].partition(", CPU arithmetic")[0]
        self.uses_amx = self.bf16_hardware.endswith(", AMX")

    def in_other_form(self, stand_in: Path) -> "Build":
        """On vectors if it uses AMX, and otherwise on AMX's stand-in."""
        environment = {"LD_PRELOAD": str(stand_in.resolve()), "AMX_FAULT": "refused" if self.uses_amx else ""}
        other = Build(self.program, self.folder, environment)
        if other.uses_amx == self.uses_amx:
            raise BadInput(f"{self.program} multiplies bf16 on {self.bf16_hardware}, with AMX's stand-in too.")
        other.bf16_hardware += "'s stand-in" if other.uses_amx else ""
        return other

    def train(self, flags: str, ranks: int, threads: int | None) -> list[Event]:
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a72"]
        start = qemu if self.is_emulated else [*launch.launcher(), "-np", str(ranks)]
        out = tempfile.mkdtemp(dir=self.folder)
        words = [*start, str(self.program), *flags.split(), "--device", "cpu", "--checkpoint-every", "0", "--out", out]
        words += ["--threads", str(threads)] if threads else []
        done = subprocess.run(
            words,
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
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


def check_build(build: Build, versions: dict[str, str], runs: list[Run], first_turn: int) -> list[str]:
    """Returns its faults."""
    found = [] if build.versions == versions else [f"it has {build.versions}, and the table {versions}"]
    for turn, run in enumerate(runs, first_turn):
        expected, hashes = run.hashes[:2] if build.fuses else run.hashes[2:], build.hashes(run, turn)
        if hashes != expected:
            found.append(f"{run.flags} gives {' '.join(hashes)}, and not {' '.join(expected) or 'nothing'}")
        elif run.page and hashes[0] not in Path(run.page).read_text():
            found.append(f"{run.page} does not show {hashes[0]}, the hash of {run.flags}")
    name, where = os.path.relpath(build.program), "qemu" if build.is_emulated else build.bf16_hardware
    if not found:
        print(f"ok      {len(runs)} runs of {name} have the table's hashes, on {where}", flush=True)
    return [f"{name}, on {where}: {fault}" for fault in found]


def check(builds: list[Build], with_docs: bool, without: str | None, stand_in: Path | None) -> int:
    _, versions, runs = read_table()
    faults = reference.faults(versions["fp32"]) if with_docs else []
    for number, build in enumerate(builds):
        chosen = [run for run in runs if not run.page or (with_docs and build.fuses and run.page != without)]
        faults += check_build(build, versions, chosen, number)
        if stand_in and build.fuses and not build.is_emulated:
            in_bf16 = [run for run in chosen if run.type == "bf16"]
            faults += check_build(build.in_other_form(stand_in), versions, in_bf16, number + 1)
    for fault in faults:
        print(f"FAILED  {fault}")
    if faults:
        print("If the bits were meant to change, raise the version in kernels/cpu/device.h, and run make renew-bits.")
    return 1 if faults else 0


def number_of(version: str) -> int:
    return int(version.split()[-1])


def renew(fused: Build, unfused: Build, text: Path | None) -> int:
    lines, versions, runs = read_table()
    if not fused.fuses or unfused.fuses or fused.versions != unfused.versions:
        raise BadInput("this needs a build with fused multiply-adds and one without, from the same sources.")
    latest = max(versions.values(), key=number_of)
    for kind, version in fused.versions.items():
        is_shared = list(fused.versions.values()).count(version) > 1
        if version != versions[kind] and (number_of(version) <= number_of(latest) or is_shared):
            raise BadInput(f"the table has {latest}, so {kind} needs a later version of its own, and not {version}.")
        lines[lines.index(f"{kind}: {versions[kind]}")] = f"{kind}: {version}"

    pages = {run.page: Path(run.page).read_text() for run in runs if run.page}
    for run in runs:
        hashes = fused.hashes(run, 0) + ([] if run.page else unfused.hashes(run, 0))
        if run.hashes and run.hashes != hashes:
            if fused.versions[run.type] == versions[run.type]:
                raise BadInput(
                    f"the hashes of {run.flags} have moved. Raise the version in kernels/cpu/device.h first."
                )
            if run.page:
                pages[run.page] = pages[run.page].replace(run.hashes[0], hashes[0])
        run.hashes = hashes
        lines[run.line] = str(run)

    # The longest part comes before any file is written, so that an interruption leaves them all as they were.
    reference.renew(fused.program, fused.versions["fp32"], text)
    for page, words in pages.items():
        Path(page).write_text(words)
    TABLE.write_text("\n".join(lines) + "\n")
    print(f"The table and the docs have the hashes of {' and '.join(fused.versions.values())}.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("check", "renew"))
    parser.add_argument("programs", nargs="+", type=Path, help="to renew: one that fuses, and one that does not")
    parser.add_argument("--docs", action="store_true", help="also check the hashes that the docs show")
    parser.add_argument("--without", metavar="PAGE", help="but not those of this page")
    parser.add_argument("--amx-stand-in", type=Path, help="check bf16 both with AMX and without, by this library")
    parser.add_argument("--text", type=Path, help="TinyShakespeare, for the reference run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs.write_all(Path(folder))
        builds = [Build(program, Path(folder)) for program in arguments.programs]
        if arguments.action == "check":
            return check(builds, arguments.docs, arguments.without, arguments.amx_stand_in)
        return renew(builds[0], builds[-1], arguments.text)


if __name__ == "__main__":
    command.run(main)
