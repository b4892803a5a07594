#!/usr/bin/env python3
"""Times train_gpt beside PyTorch and TRL. The contenders take turns, so a machine's drift falls on all alike.

    CPU cases   tiny, tiny-8 (on 8 ranks), d12, llama:135m, d12-1 and llama:135m-1 (on one rank, in fp32 and bf16),
                scaling (train_gpt alone, at ten times the work),
                hosts (hybrid sharding on two hosts with a slow link, which it takes root to make),
                finetune (an epoch of conversations on a pretrained model, which is downloaded, in fp32 and bf16),
                lora (the same, with adapters of rank 16)
    GPU cases   d12, d48, llama:1b, in bf16 on every visible GPU

    Peers       single, ddp and fsdp2; for finetune and lora, trl-padded and trl-single. On the CPU each also runs
                as NAME-compiled and, where the processor has bf16 instructions, as NAME-bf16 and NAME-compiled-bf16.
                On a GPU only NAME-compiled runs, unless --eager is given.

    dev/bench/bench.py tiny d12 --against ../release/train_gpt --no-torch    a change beside an earlier build
    dev/bench/bench.py finetune --peers trl-single --repeats 1               one case beside one peer

tokens/s is the median over the repeats of each run's median step, without its first steps; spread is their range.
Memory is the fullest rank's peak: resident on the CPU, and as nvidia-smi sees it on a GPU. FLOPs are counted by
llm.c's formula. The exit status is 1 if train_gpt fails; any other contender that fails is only reported.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).resolve().parents[1] / "twin"))

import finetuning
import slow_link
from cases import CPU_CASES, CUDA_CASES, Case, Contender, cpu_case, cuda_case, with_rivals
from failure import Failure, Parser, run_main
from gpu_memory import GpuMemoryWatch
from peers import ALL_NAMES, Peers, forms_for
from programs import Run, from_launch_sh, reason_in, run_train_gpt, run_twin
from recipe import Recipe
from report import Machine, Result, first_figure, peer_table, scaling_table
from twin import cores


def measure_machine(device: str) -> Machine:
    script = Path(__file__).with_name("machine.py")
    done = subprocess.run([sys.executable, script, "--device", device], capture_output=True, text=True)
    if done.returncode != 0:
        raise Failure(reason_in(done.stderr).removeprefix("machine.py: "))
    return Machine(**json.loads(done.stdout))


def machine_without_torch(device: str) -> Machine:
    if device == "cpu":
        return Machine(f"{cores()} cores", gpus=0)
    gpus = int(subprocess.check_output(from_launch_sh("default_ranks")))
    names = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return Machine(names.stdout.partition("\n")[0], gpus)


def run_once(contender: Contender, ranks: int, on_gpu: bool, out: Path) -> Run:
    flags = ["--device", "cuda" if on_gpu else "cpu", "--precision", "bf16" if on_gpu else contender.precision]
    if contender.mode:
        twin_flags = [*flags, "--implementation", "plain", *contender.form.flags()]
        return run_twin(contender.recipe, contender.mode, ranks, twin_flags, out)
    return run_train_gpt(contender.recipe, ranks, [*flags, "--stage", str(contender.stage)], out, contender.program)


def run_case(
    case: Case,
    repeats: int,
    on_gpu: bool,
    out: Path,
    after_first_run: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    results = [Result(contender) for contender in case.contenders]
    for repeat in range(repeats):
        for result in (result for result in results if not result.failure):
            try:
                if on_gpu:
                    with GpuMemoryWatch() as watch:
                        run = run_once(result.contender, case.ranks, on_gpu, out)
                else:
                    run = run_once(result.contender, case.ranks, on_gpu, out)
            except Failure as failure:
                result.failure = str(failure)
            else:
                result.step_seconds.append(median(step["seconds"] for step in run.steps[case.untimed_steps :]))
                result.peak_bytes = max(result.peak_bytes, watch.peak_bytes if on_gpu else run.resident_bytes)
            if repeat == 0:
                after_first_run(result)
    return results


def parse() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="(all of the device's)")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="runs of each contender (3)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="(cuda, if there is a GPU)")
    parser.add_argument("--eager", action="store_true", help="no torch.compile, which is slow to start")
    parser.add_argument("--peers", default="", metavar="A,B", help="only these, such as ddp,ddp-compiled (all)")
    parser.add_argument("--against", default="", metavar="PATH", help="another train_gpt, as one more contender")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out; it need not be installed")
    parser.add_argument("--model", default=finetuning.MODEL, metavar="NAME|FOLDER", help="to fine-tune (%(default)s)")
    parser.add_argument("--conversations", type=int, default=64, metavar="N", help="to fine-tune on (64)")
    options = parser.parse_intermixed_args()
    options.peers = tuple(name.strip().lower() for name in options.peers.split(",") if name.strip())
    for name in options.peers:
        if name not in ALL_NAMES:
            parser.error(f"there is no peer {name}")
    if options.peers and options.no_torch:
        parser.error("--no-torch leaves out all peers, so it does not go with --peers")
    if min(options.repeats, options.conversations) < 1:
        parser.error("--repeats and --conversations must be at least 1")
    for name in options.cases:
        if name not in CPU_CASES + CUDA_CASES:
            parser.error(f"there is no case {name}")
    if options.against:
        # An absolute path, since a bare name would be looked up in the PATH.
        options.against = shutil.which(Path(options.against).absolute()) or parser.error(
            f"--against {options.against} is not an executable file"
        )
    return options


def benchmark(options: argparse.Namespace, scratch: Path) -> int:
    out = scratch / "run"
    machine = None if options.no_torch else measure_machine(options.device)
    wanted = options.device if machine is None else "cuda" if machine.gpus else "cpu"
    device = run_train_gpt(Recipe(steps=0), 1, ["--device", wanted], out).device  # Else the peers would run in vain.
    machine = machine or machine_without_torch(device)
    on_gpu = device == "cuda"
    known = CUDA_CASES if on_gpu else CPU_CASES
    for name in options.cases:
        if name not in known:
            raise Failure(f"{name} is not a case for --device {device}, which has {', '.join(known)}.")
    forms = [] if options.no_torch else forms_for(on_gpu, options.eager, machine.cpu_has_bf16)
    peers = Peers(forms, options.peers)

    print(machine.describe())
    if not options.no_torch:
        print("PyTorch runs plain modules with SDPA and fused AdamW.")
    if not options.no_torch and not on_gpu and not machine.cpu_has_bf16:
        print("This processor has no bf16 instructions, so no peer runs under bf16 autocast.")
    if options.against:
        print(f"--against is {options.against}.")

    def announce(result: Result) -> None:
        if result.contender.is_ours:
            print(first_figure(result, machine), flush=True)

    status = 0
    # Fine-tuning needs the Python tools' libraries, so it is not a default where PyTorch need not be installed.
    for name in options.cases or [name for name in known if name not in finetuning.LORA_RANKS or not options.no_torch]:
        if name in finetuning.LORA_RANKS:
            rank = finetuning.LORA_RANKS[name]
            job = finetuning.Job(options.model, options.conversations, options.repeats, options.against, rank)
            status |= finetuning.benchmark(job, peers, scratch)
            continue
        if name == "hosts":
            status |= slow_link.benchmark(peers, options.repeats, scratch)
            continue
        case = cuda_case(name, scratch, machine.gpus) if on_gpu else cpu_case(name, scratch)
        if name != "scaling":
            case = with_rivals(case, options.against, peers)
        print(f"\n{case.title}", flush=True)
        results = run_case(case, options.repeats, on_gpu, out, announce)
        print(scaling_table(results) if name == "scaling" else peer_table(results, machine), flush=True)
        if any(result.failure and result.contender.is_ours for result in results):
            status = 1
    return status


def main() -> int:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        return benchmark(options, Path(folder))


if __name__ == "__main__":
    run_main(main)
