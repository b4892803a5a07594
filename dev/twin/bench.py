#!/usr/bin/env python3
"""Times train_gpt beside the PyTorch twin. The contenders take turns, so a machine's drift falls on all alike.

    CPU cases   tiny, tiny-8 (on 8 ranks), d12, scaling (train_gpt alone, at ten times the work)
    GPU cases   d12, d48, in bf16 on every visible GPU, against torch.compile

tokens/s is the median over the repeats of each run's median step, without its first steps; spread is their range.
Memory is the fullest rank's peak: resident on the CPU, and as nvidia-smi sees it on a GPU. FLOPs are counted by
llm.c's formula. The exit status is 1 if train_gpt fails; a peer that fails is only reported.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from cases import CPU_CASES, CUDA_CASES, Case, Contender, cpu_case, cuda_case
from failure import Failure, Parser, run_main
from gpu_memory import GpuMemoryWatch
from programs import HERE, Run, reason_in, run_train_gpt, run_twin
from recipe import Recipe
from report import Machine, Result, peer_table, scaling_table


def measure_machine(device: str) -> Machine:
    done = subprocess.run([sys.executable, HERE / "machine.py", "--device", device], capture_output=True, text=True)
    if done.returncode != 0:
        raise Failure(reason_in(done.stderr).removeprefix("machine.py: "))
    return Machine(**json.loads(done.stdout))


def run_once(contender: Contender, ranks: int, flags: list[str], twin_flags: list[str], out: Path) -> Run:
    if contender.mode:
        return run_twin(contender.recipe, contender.mode, ranks, flags + twin_flags, out)
    return run_train_gpt(contender.recipe, ranks, [*flags, "--stage", str(contender.stage)], out)


def run_case(case: Case, repeats: int, on_gpu: bool, twin_flags: list[str], out: Path) -> list[Result]:
    flags = ["--device", "cuda", "--precision", "bf16"] if on_gpu else ["--device", "cpu", "--precision", "fp32"]
    results = [Result(contender) for contender in case.contenders]
    for _ in range(repeats):
        for result in (result for result in results if not result.failure):
            try:
                if on_gpu:
                    with GpuMemoryWatch() as watch:
                        run = run_once(result.contender, case.ranks, flags, twin_flags, out)
                else:
                    run = run_once(result.contender, case.ranks, flags, twin_flags, out)
            except Failure as failure:
                result.failure = str(failure)
                continue
            result.step_seconds.append(median(step["seconds"] for step in run.steps[case.untimed_steps :]))
            result.peak_bytes = max(result.peak_bytes, watch.peak_bytes if on_gpu else run.resident_bytes)
    return results


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="(all of the device's)")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="runs of each contender (3)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="(cuda, if PyTorch has it)")
    parser.add_argument("--eager", action="store_true", help="no torch.compile on a GPU, where it cannot work")
    options = parser.parse_intermixed_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in options.cases:
        if name not in CPU_CASES + CUDA_CASES:
            parser.error(f"there is no case {name}")

    machine = measure_machine(options.device)
    on_gpu = machine.gpus > 0
    device, known = ("cuda", CUDA_CASES) if on_gpu else ("cpu", CPU_CASES)
    for name in options.cases:
        if name not in known:
            raise Failure(f"{name} is not a case for --device {device}, which has {', '.join(known)}.")
    compiled = on_gpu and not options.eager
    twin_flags = ["--implementation", "plain", *(["--compile"] if compiled else [])]

    status = 0
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        run_train_gpt(Recipe(steps=0), 1, ["--device", device], scratch / "run")  # Else the peers would run in vain.
        print(machine.describe())
        print(f"PyTorch runs plain modules with SDPA and fused AdamW, {'compiled' if compiled else 'eagerly'}.")
        for name in options.cases or known:
            case = cuda_case(name, scratch, machine.gpus) if on_gpu else cpu_case(name, scratch)
            print(f"\n{case.title}", flush=True)
            results = run_case(case, options.repeats, on_gpu, twin_flags, scratch / "run")
            print(scaling_table(results) if name == "scaling" else peer_table(results, machine), flush=True)
            if any(result.failure and not result.contender.mode for result in results):
                status = 1
    return status


if __name__ == "__main__":
    run_main(main)
