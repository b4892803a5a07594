"""The benchmark's tables."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from cases import Contender
from peers import Form

# Dense bf16 FLOP/s, by a part of the GPU's name. The first match counts. src/plan/cards.h has the same figures.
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
    torch: str = ""  # The version. Without PyTorch no matmul rate is measured.
    matmul_rates: dict[str, float] = field(default_factory=dict)  # FLOP/s of all cores or of one GPU, by method.
    cpu_has_bf16: bool = False

    @property
    def gpu_peak(self) -> float | None:
        return next((peak for part, peak in GPU_PEAKS.items() if part in self.name), None)

    def describe(self) -> str:
        hardware = f"{self.gpus} x {self.name}, bf16" if self.gpus else self.name
        kind = "bf16" if self.gpus else "fp32"
        rates = ", ".join(f"{rate / 1e9:,.0f} by {how}" for how, rate in self.matmul_rates.items())
        return f"{hardware}, PyTorch {self.torch}. Matmul GFLOP/s in {kind}: {rates}." if self.torch else f"{hardware}."


@dataclass
class Result:
    contender: Contender
    step_seconds: list[float] = field(default_factory=list)  # Each repeat's median.
    peak_bytes: int = 0
    failure: str = ""

    @property
    def speed(self) -> float:
        return self.contender.recipe.batch_tokens / median(self.step_seconds)

    def flops(self, machine: Machine) -> float:
        """A second, on all cores or on one GPU."""
        devices = 1 if self.contender.mode == "single" else max(1, machine.gpus)
        return self.speed * self.contender.recipe.flops_per_token / devices


def ratio(value: float, base: float | None) -> str:
    return f"{value / base:.2f}x" if value and base else "-"


def spread(seconds: list[float]) -> str:
    return f"{(max(seconds) - min(seconds)) / median(seconds):.0%}" if len(seconds) > 1 else "-"


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB" if count else "-"


def table(header: list[str], failures: dict[str, str], cells: dict[str, list[str]]) -> str:
    """`failures` has every contender, in order. One that failed has its reason there, in place of figures."""
    name_width = max(map(len, failures))
    widths = [max(map(len, column)) for column in zip(header, *cells.values(), strict=True)]

    def join(row: list[str]) -> str:
        return "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))

    lines = [("", join(header))]
    for name, failure in failures.items():
        lines.append((name, f"failed: {failure}" if failure else join(cells[name])))
    return "\n".join(f"  {name:{name_width}}  {rest}" for name, rest in lines)


def failures_of(results: list[Result]) -> dict[str, str]:
    return {result.contender.name: result.failure for result in results}


def first_figure(result: Result, machine: Machine) -> str:
    """One line on a contender's first run, which stands even if the rest of the case is cut short."""
    if result.failure:
        return f"  {result.contender.name}, first run, failed: {result.failure}"
    mfu = f", {result.flops(machine) / machine.gpu_peak:.1%} MFU" if machine.gpu_peak else ""
    return f"  {result.contender.name}, first run: {result.speed:,.0f} tokens/s{mfu}"


def best_of_each_form(speeds: list[tuple[Form, float]]) -> dict[str, float]:
    """The fastest peer in each form, under its column's heading."""
    best: dict[Form, float] = {}
    for form, speed in speeds:
        best[form] = max(speed, best.get(form, 0))
    return {f"/ best {form.name if len(best) > 1 else 'peer'}": speed for form, speed in best.items()}


def speed_over(base: float, result: Result) -> str:
    return ratio(result.speed, base)


def peer_table(results: list[Result], machine: Machine) -> str:
    finished = [result for result in results if not result.failure]
    peers = [(result.contender.form, result.speed) for result in finished if result.contender.mode]
    fsdp2 = next((result for result in finished if result.contender.mode == "fsdp2"), None)
    others = {result.contender.precision: result.speed for result in finished if result.contender.program}
    ours = {result.contender.precision: result.speed for result in finished if result.contender.is_ours}
    best_rate = max(machine.matmul_rates.values(), default=None)

    # A column appears only if there is something to compare with.
    columns: list[tuple[str, Callable[[Result], str]]] = [
        ("tokens/s", lambda r: f"{r.speed:,.0f}"),
        ("spread", lambda r: spread(r.step_seconds)),
    ]
    if len(ours) > 1:
        columns.append(("/ our fp32", lambda r: ratio(r.speed, ours["fp32"])))
    if others:
        columns.append(("/ against", lambda r: ratio(r.speed, others.get(r.contender.precision))))
    for heading, best in best_of_each_form(peers).items():
        columns.append((heading, partial(speed_over, best)))
    if fsdp2:
        columns.append(("/ FSDP2", lambda r: ratio(r.speed, fsdp2.speed)))
    columns.append(("peak a rank", lambda r: mebibytes(r.peak_bytes)))
    if fsdp2:
        columns.append(("/ FSDP2", lambda r: ratio(r.peak_bytes, fsdp2.peak_bytes)))
    if best_rate:
        columns.append(("of matmul rate", lambda r: f"{r.flops(machine) / best_rate:.0%}"))
    if gpu_peak := machine.gpu_peak:
        columns.append(("MFU", lambda r: f"{r.flops(machine) / gpu_peak:.1%}"))
    cells = {result.contender.name: [cell(result) for _, cell in columns] for result in finished}
    return table([heading for heading, _ in columns], failures_of(results), cells)


def scaling_table(results: list[Result]) -> str:
    base = None if results[0].failure else results[0]

    def work(result: Result) -> float:
        return result.contender.recipe.flops_per_token * result.contender.recipe.batch_tokens

    cells = {
        result.contender.name: [
            ratio(work(result), work(results[0])),
            f"{median(result.step_seconds):.3f} s",
            ratio(median(result.step_seconds), median(base.step_seconds) if base else None),
            mebibytes(result.peak_bytes),
            ratio(result.peak_bytes, base.peak_bytes if base else None),
        ]
        for result in results
        if not result.failure
    }
    return table(["work", "a step", "/ first", "peak a rank", "/ first"], failures_of(results), cells)
