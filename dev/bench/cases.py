"""What the benchmark runs: each case is a few contenders, whose figures are compared with each other."""

import random
import struct
from dataclasses import dataclass, replace
from pathlib import Path

from peers import EAGER, Form, Peers
from recipe import Recipe, named_recipe

CPU_CASES = ("tiny", "tiny-8", "d12", "llama:135m", "d12-1", "llama:135m-1", "scaling", "hosts", "finetune", "lora")
CUDA_CASES = ("d12", "d48", "llama:1b")
PEER_NAMES = {"single": "one process", "ddp": "DDP", "fsdp2": "FSDP2"}


@dataclass(frozen=True)
class Contender:
    name: str
    recipe: Recipe
    mode: str = ""  # The twin's. Empty for train_gpt.
    stage: int = 3
    program: str = ""  # Another train_gpt, such as an earlier release.
    form: Form = EAGER  # A peer's.
    precision: str = "fp32"  # Of train_gpt on the CPU.

    @property
    def is_ours(self) -> bool:
        return not self.mode and not self.program


@dataclass(frozen=True)
class Case:
    title: str
    ranks: int
    untimed_steps: int  # Page faults, compilation and the choice of kernels fall in these.
    contenders: list[Contender]


def write_tokens(path: Path, count: int, vocab: int) -> str:
    """An llm.c token file with a text's uneven frequencies, on which the embedding's backward pass depends."""
    if not path.exists():
        rng, piece = random.Random(0), 1 << 16
        magic, version, code = (20240520, 1, "H") if vocab <= 1 << 16 else (20240801, 7, "I")
        with path.open("wb") as file:
            file.write(struct.pack("<3i", magic, version, count).ljust(1024, b"\0"))
            for done in range(0, count, piece):
                tokens = [int(vocab ** rng.random()) - 1 for _ in range(min(piece, count - done))]  # Zipf's law.
                file.write(struct.pack(f"<{len(tokens)}{code}", *tokens))
    return str(path)


def write_text(path: Path, megabytes: int) -> str:
    piece = (b"A line of forty bytes, with its end....\n") * 25_000
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(piece)
    return str(path)


def against_peers(name: str, recipe: Recipe, ranks: int, untimed_steps: int) -> Case:
    modes = ["single", "ddp", "fsdp2"] if ranks > 1 else ["single", "fsdp2"]  # DDP on one rank is one process.
    ours = [Contender(f"train_gpt, stage {stage}", recipe, stage=stage) for stage in (3, 0)]
    peers = [Contender(f"PyTorch, {PEER_NAMES[mode]}", recipe, mode) for mode in modes]
    work = f"B{recipe.micro_batch} T{recipe.seq_len}, {recipe.micro_batches} micro-batches a step"
    return Case(f"{name}: {work}, {ranks} rank{'s' * (ranks > 1)}", ranks, untimed_steps, ours + peers)


def in_both_precisions(case: Case) -> Case:
    """For one rank, where the stages do not differ."""
    ours = [replace(case.contenders[0], name=f"train_gpt, {kind}", precision=kind) for kind in ("fp32", "bf16")]
    return replace(case, contenders=ours + [peer for peer in case.contenders if peer.mode])


def with_rivals(case: Case, against: str, peers: Peers) -> Case:
    """The other train_gpt runs straight after each of ours in stage 3, so that the two meet the same machine."""
    programs = []
    for ours in (contender for contender in case.contenders if contender.is_ours):
        programs.append(ours)
        if against and ours.stage == 3:
            programs.append(replace(ours, name=ours.name.replace("train_gpt", "--against"), program=against))
    chosen = [
        replace(peer, name=form.title(peer.name), form=form)
        for peer in case.contenders
        if peer.mode
        for form in peers.forms_of(peer.mode)
    ]
    return replace(case, contenders=programs + chosen)


def scaling(scratch: Path) -> Case:
    base = Recipe(steps=5, train_data=write_text(scratch / "small.txt", 1))
    contenders = [
        Contender("tiny, 1 MB of text", base),
        Contender("10x the depth", replace(base, layers=10 * base.layers)),
        Contender("10x the batch", replace(base, batch_tokens=10 * base.batch_tokens)),
        Contender(
            "10x the micro-batch", replace(base, micro_batch=10 * base.micro_batch, batch_tokens=10 * base.batch_tokens)
        ),
        Contender("10x the corpus", replace(base, train_data=write_text(scratch / "large.txt", 10))),
    ]
    return Case("scaling: train_gpt at stage 3, 2 ranks", 2, 2, contenders)


def gpt2(layers: int, width: int, scratch: Path) -> Recipe:
    tokens = write_tokens(scratch / "tokens.bin", 1 << 21, 50257)
    return Recipe(layers, heads=width // 64, width=width, context=1024, vocab=50257, train_data=tokens, lr=1e-4)


def llama(name: str, scratch: Path) -> Recipe:
    model = named_recipe(name, lr=1e-4)
    return replace(model, train_data=write_tokens(scratch / f"tokens-{model.vocab}.bin", 1 << 21, model.vocab))


def cpu_case(name: str, scratch: Path) -> Case:
    if name == "scaling":
        return scaling(scratch)
    size = name.removesuffix("-1")
    if size in ("d12", "llama:135m"):
        model = gpt2(12, 768, scratch) if size == "d12" else llama(size, scratch)
        if name.endswith("-1"):
            recipe = replace(model, micro_batch=2, seq_len=512, batch_tokens=4 * 2 * 512, steps=2)
            return in_both_precisions(against_peers(name, recipe, ranks=1, untimed_steps=1))
        recipe = replace(model, micro_batch=2, seq_len=256, batch_tokens=2 * 2 * 256, steps=3)
        return against_peers(name, recipe, ranks=2, untimed_steps=1)
    if name == "tiny-8":
        return against_peers(name, Recipe(steps=8), ranks=8, untimed_steps=2)
    return against_peers(name, Recipe(steps=15), ranks=2, untimed_steps=3)


def cuda_case(name: str, scratch: Path, gpus: int) -> Case:
    """A rank for each GPU. llm.c's d12 run has one round a step too; its d48 run has eight, halved here for time."""
    if name == "d12":
        model, micro_batch, rounds, steps = gpt2(12, 768, scratch), 64, 1, 23
    elif name == "d48":
        model, micro_batch, rounds, steps = gpt2(48, 1600, scratch), 16, 4, 5
    else:
        model, micro_batch, rounds, steps = llama(name, scratch), 8, 4, 7
    tokens = gpus * rounds * micro_batch * model.context
    recipe = replace(model, micro_batch=micro_batch, seq_len=model.context, batch_tokens=tokens, steps=steps)
    return against_peers(name, recipe, ranks=gpus, untimed_steps=2)
