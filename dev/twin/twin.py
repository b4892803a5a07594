#!/usr/bin/env python3
"""The twin: train_gpt --no-shuffle, written with PyTorch. It writes OUT/metrics.jsonl in the same format.

    ./train_gpt --steps 0 --export runs/start
    dev/twin/twin.py --weights runs/start --mode fsdp2 --ranks 2 --out runs/twin

With --weights it also writes its final ones to OUT/weights.pt. It starts its own ranks, all on this host.
Only with --hosts is each rank started by MPICH's launcher, on the hosts that dev/tests/hosts.sh makes.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from typing import cast

from failure import Failure, Parser, is_installed, require, run_main
from recipe import Recipe, add_recipe_flags, recipe_from

MODES = ("single", "ddp", "fsdp2")
IMPLEMENTATIONS = ("transformers", "plain")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parse() -> tuple[Recipe, argparse.Namespace]:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--weights", type=Path, help="a folder from train_gpt --export (random weights, for timing)")
    parser.add_argument("--mode", choices=MODES, default="single", help="(single: one process)")
    parser.add_argument("--ranks", type=int, default=1, help="for ddp and fsdp2 (1)")
    parser.add_argument("--hosts", type=int, default=1, help="for fsdp2: shard within each, as HSDP does (1)")
    parser.add_argument("--implementation", choices=IMPLEMENTATIONS, help="(transformers, if it is installed)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(cpu)")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 keeps fp32 weights (fp32)")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    add_recipe_flags(parser)
    options = parser.parse_args()
    recipe = recipe_from(options)

    if options.ranks < 1 or recipe.micro_batches % options.ranks:
        raise Failure(f"--ranks {options.ranks} does not divide a step's {recipe.micro_batches} micro-batches.")
    if options.mode == "single" and options.ranks > 1:
        raise Failure("several --ranks need --mode ddp or --mode fsdp2.")
    if options.hosts < 1 or options.ranks % options.hosts or (options.hosts > 1 and "PMI_RANK" not in os.environ):
        raise Failure("--hosts must divide --ranks, and MPICH's launcher must start the ranks.")
    options.implementation = options.implementation or ("transformers" if is_installed("transformers") else "plain")
    require("torch")
    if options.implementation == "transformers":
        require("transformers")
    options.threads = max(1, cores() // options.ranks)
    return recipe, options


def run_rank(recipe: Recipe, options: argparse.Namespace, rank: int, scratch: Path) -> None:
    """Only the ranks import PyTorch, so this program's largest process is one of them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from rank import train

    try:
        train(recipe, options, rank, scratch / "rendezvous")
    except (Failure, OSError) as error:
        (scratch / f"error {rank}").write_text(str(error))
        sys.exit(2)


def main() -> int:
    recipe, options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, HF_HUB_OFFLINE="1")
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    if options.device == "cuda":
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # Larger models then fit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.hosts > 1:
        from rank import train

        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        train(recipe, options, int(os.environ["PMI_RANK"]), options.out.absolute() / "rendezvous")
        return 0

    with tempfile.TemporaryDirectory() as folder:
        scratch, spawn = Path(folder), multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=run_rank, args=(recipe, options, i, scratch)) for i in range(options.ranks)]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: process for process in ranks}
            while running:
                process = running.pop(cast(int, wait(list(running))[0]))
                process.join()
                if process.exitcode != 0:
                    for message in scratch.glob("error *"):
                        if text := message.read_text():
                            raise Failure(text)
                    print(
                        f"twin.py: rank {ranks.index(process)} ended with status {process.exitcode}.", file=sys.stderr
                    )
                    return 1
        finally:
            # The others would wait for a failed rank until their time-out.
            for child in multiprocessing.active_children():
                child.kill()
                child.join()
    return 0


if __name__ == "__main__":
    run_main(main)
