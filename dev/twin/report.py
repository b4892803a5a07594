"""The benchmark's tables."""

from dataclasses import dataclass, field
from statistics import median

from cases import Contender

# Dense bf16 FLOP/s, by a part of the GPU's name. The first match counts. src/cli/log.cpp has the same table.
GPU_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 988.8e12,
    "H200": 988.8e12,
    "A100": 312e12,
}


@dataclass(frozen=True)
class Machine:
    name: str
    gpus: int
    torch: str
    matmul_rates: dict[str, float]  # FLOP/s of all cores or of one GPU, by how they were measured.

    def describe(self) -> str:
        hardware = f"{self.gpus} x {self.name}, bf16" if self.gpus else f"{self.name}, fp32"
        rates = ", ".join(f"{rate / 1e9:,.0f} by {how}" for how, rate in self.matmul_rates.items())
        return f"{hardware}, PyTorch {self.torch}. Matmul GFLOP/s: {rates}."


@dataclass
class Result:
    contender: Contender
    step_seconds: list[float] = field(default_factory=list)  # Each repeat's median.
    peak_bytes: int = 0
    failure: str = ""

    @property
    def speed(self) -> float:
        return self.contender.recipe.batch_tokens / median(self.step_seconds)


def ratio(value: float, base: float | None) -> str:
    return f"{value / base:.2f}x" if value and base else "-"


def memory(result: Result) -> str:
    return f"{result.peak_bytes / 2**20:,.0f} MiB" if result.peak_bytes else "-"


def table(header: list[str], results: list[Result], cells: dict[str, list[str]]) -> str:
    """A contender that failed has its reason in place of figures."""
    name_width = max(len(result.contender.name) for result in results)
    widths = [max(map(len, column)) for column in zip(header, *cells.values(), strict=True)]

    def join(row: list[str]) -> str:
        return "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))

    lines = [("", join(header))]
    for result in results:
        name = result.contender.name
        lines.append((name, f"failed: {result.failure}" if result.failure else join(cells[name])))
    return "\n".join(f"  {name:{name_width}}  {rest}" for name, rest in lines)


def peer_table(results: list[Result], machine: Machine) -> str:
    finished = [result for result in results if not result.failure]
    best_peer = max((result.speed for result in finished if result.contender.mode), default=None)
    fsdp2 = next((result for result in finished if result.contender.mode == "fsdp2"), None)
    gpu_peak = next((peak for part, peak in GPU_PEAKS.items() if part in machine.name), None)

    cells = {}
    for result in finished:
        devices = 1 if result.contender.mode == "single" else max(1, machine.gpus)
        flops = result.speed * result.contender.recipe.flops_per_token / devices
        spread = (max(result.step_seconds) - min(result.step_seconds)) / median(result.step_seconds)
        cells[result.contender.name] = [
            f"{result.speed:,.0f}",
            f"{spread:.0%}" if len(result.step_seconds) > 1 else "-",
            ratio(result.speed, best_peer),
            ratio(result.speed, fsdp2.speed if fsdp2 else None),
            memory(result),
            ratio(result.peak_bytes, fsdp2.peak_bytes if fsdp2 else None),
            f"{flops / max(machine.matmul_rates.values()):.0%}",
            *([f"{flops / gpu_peak:.1%}"] if gpu_peak else []),
        ]
    header = ["tokens/s", "spread", "/ best peer", "/ FSDP2", "peak a rank", "/ FSDP2", "of matmul rate"]
    return table(header + (["MFU"] if gpu_peak else []), results, cells)


def scaling_table(results: list[Result]) -> str:
    base = None if results[0].failure else results[0]

    def work(result: Result) -> float:
        return result.contender.recipe.flops_per_token * result.contender.recipe.batch_tokens

    cells = {
        result.contender.name: [
            ratio(work(result), work(results[0])),
            f"{median(result.step_seconds):.3f} s",
            ratio(median(result.step_seconds), median(base.step_seconds) if base else None),
            memory(result),
            ratio(result.peak_bytes, base.peak_bytes if base else None),
        ]
        for result in results
        if not result.failure
    }
    return table(["work", "a step", "/ first", "peak a rank", "/ first"], results, cells)
