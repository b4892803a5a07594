"""Hybrid sharding beside plain FSDP and FSDP2's HSDP, on two hosts with a slow link between them.

dev/tests/hosts.sh makes the hosts. Their link is slowed until plain FSDP takes five times as long as it does without
that, and so spends 80% of its time waiting.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from failure import Failure
from peers import Peers
from programs import HERE, ONLY_TRAIN, SCRIPTS, from_launch_sh, run
from recipe import Recipe
from report import ratio, spread, table

HOSTS, RANKS, ROUNDS, SLOWDOWN = 2, 4, 4, 5
RECIPE = Recipe(layers=6, width=256, micro_batch=2, batch_tokens=ROUNDS * RANKS * 2 * 128, steps=5)
UNTIMED_STEPS = 2
OUR_FLAGS = {"train_gpt": [], "train_gpt --replicas 2": ["--replicas", str(HOSTS)]}
CONTROL = ["env", f"HOSTS_ID=bench{os.getpid()}", str(SCRIPTS.parent / "dev" / "tests" / "hosts.sh")]


@dataclass
class Contender:
    name: str
    command: list[str]
    seconds: list[float] = field(default_factory=list)  # Each repeat's median step.
    failure: str = ""


def median_step(command: list[str], out: Path) -> float:
    places = ",".join(f"host{number + 1}:{RANKS // HOSTS}" for number in range(HOSTS))
    shutil.rmtree(out, ignore_errors=True)
    steps = run([*CONTROL, "run", places, *command], out).steps
    return float(median(step["seconds"] for step in steps[UNTIMED_STEPS:]))


def slow_to(megabits: float) -> str:
    rate = f"{megabits:.0f}mbit"
    for number in range(HOSTS):
        subprocess.run([*CONTROL, "slow", str(number + 1), rate], check=True)
    return rate


def plan(flags: list[str]) -> dict[str, float]:
    machines = ["--plan", "--json", "--device", "cpu", "--ranks", str(RANKS), "--hosts", str(HOSTS)]
    return dict(
        json.loads(subprocess.check_output([*from_launch_sh("launch"), "1", *RECIPE.flags(), *machines, *flags]))
    )


def contenders_for(peers: Peers) -> list[Contender]:
    program = [os.environ.get("TRAIN_GPT", str(SCRIPTS.parent / "train_gpt")), *RECIPE.flags(), *ONLY_TRAIN]
    ours = [
        Contender(name, [*program, "--device", "cpu", "--threads", "1", *flags]) for name, flags in OUR_FLAGS.items()
    ]
    twin = [sys.executable, str(HERE / "twin.py"), *RECIPE.flags()]
    twin += shlex.split(f"--mode fsdp2 --ranks {RANKS} --hosts {HOSTS} --implementation plain")
    # A peer in bf16 would send other bytes than we do.
    forms = [form for form in peers.forms_of("fsdp2") if not form.bf16]
    return ours + [Contender(form.title("PyTorch, HSDP"), [*twin, *form.flags()]) for form in forms]


def report(contenders: list[Contender], network: str) -> str:
    seconds = {each.name: median(each.seconds) for each in contenders if not each.failure}
    best_peer = min((time for name, time in seconds.items() if name not in OUR_FLAGS), default=0)
    cells = {}
    for each in (each for each in contenders if not each.failure):
        time = seconds[each.name]
        planned = (
            plan([*OUR_FLAGS[each.name], "--network", network])["seconds_per_step"] if each.name in OUR_FLAGS else 0
        )
        speeds = [ratio(seconds.get("train_gpt", 0), time), ratio(best_peer, time)]
        cells[each.name] = [f"{time:.2f} s", spread(each.seconds), *speeds, ratio(planned, time)]
    header = ["a step", "spread", "speed / plain", "speed / best HSDP", "--plan's time / measured"]
    return table(header, {each.name: each.failure for each in contenders}, cells)


def benchmark(peers: Peers, repeats: int, scratch: Path) -> int:
    print(f"\nhosts: {HOSTS} hosts of {RANKS // HOSTS} ranks, {ROUNDS} rounds a step, fp32", flush=True)
    if (trial := subprocess.run([*CONTROL, "available"], capture_output=True, text=True)).returncode != 0:
        print(f"  skipped: {trial.stderr.strip()}")
        return 0
    contenders, out = contenders_for(peers), scratch / "hosts"
    subprocess.run([*CONTROL, "up", str(HOSTS)], check=True)
    try:
        unslowed = median_step(contenders[0].command, out)
        # The plan's bytes give a first guess, which a run then corrects.
        guess = 8e-6 * plan([])["host_bytes_per_step"] / (SLOWDOWN * unslowed)
        slow_to(guess)
        network = slow_to(guess * median_step(contenders[0].command, out) / (SLOWDOWN * unslowed))
        print(f"  train_gpt takes {unslowed:.2f} s a step before the link is slowed to {network}.", flush=True)
        for each in contenders * repeats:
            try:
                if not each.failure:
                    each.seconds.append(median_step(each.command, out))
            except Failure as failure:
                each.failure = str(failure)
    finally:
        subprocess.run([*CONTROL, "down"], check=True)
    print(report(contenders, network), flush=True)
    return int(any(each.failure for each in contenders if each.name in OUR_FLAGS))
