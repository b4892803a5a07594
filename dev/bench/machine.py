#!/usr/bin/env python3
"""Prints, as JSON, what the benchmark runs on and its best matmul rate: fp32 on all cores, or bf16 on one GPU.

It is a program of its own so that bench.py, whose size would count in its children's peaks, never imports PyTorch.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "twin"))

from failure import Failure, Parser, require, run_main
from twin import cores


def best_rate(multiply: Callable[[], object], flops: float) -> float:
    best = 0.0
    for _ in range(8):
        start = time.perf_counter()
        multiply()
        best = max(best, flops / (time.perf_counter() - start))
    return best


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    device = parser.parse_args().device
    require("torch")
    import torch

    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and gpus == 0:
        raise Failure(f"--device cuda: PyTorch {torch.__version__} sees no GPU.")
    if gpus > 0:
        name, size = torch.cuda.get_device_name(0), 8192
        a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)

        def ten_matmuls() -> None:
            for _ in range(10):
                torch.matmul(a, b.T)
            torch.cuda.synchronize()

        rates = {"torch.matmul": best_rate(ten_matmuls, 10 * 2 * size**3)}
    else:
        name, size = f"{cores()} cores", 2048 if cores() <= 8 else 4096
        torch.set_num_threads(cores())
        a, b = torch.randn(2, size, size)
        rates = {"torch.matmul": best_rate(lambda: torch.matmul(a, b), 2 * size**3)}
        # torch.matmul calls MKL, which reaches half of oneDNN's rate on some AMD processors.
        if torch._C._has_mkldnn:
            x, weight = a.to_mkldnn(), b.to_mkldnn()
            rates["PyTorch's oneDNN"] = best_rate(lambda: torch.nn.functional.linear(x, weight), 2 * size**3)
    # Without such instructions PyTorch emulates bf16, which is slower than fp32. The last name is Arm's.
    capabilities = torch.cpu.get_capabilities() if gpus == 0 else {}
    has_bf16 = any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    machine = {"name": name, "gpus": gpus, "torch": torch.__version__, "matmul_rates": rates, "cpu_has_bf16": has_bf16}
    print(json.dumps(machine))
    return 0


if __name__ == "__main__":
    run_main(main)
