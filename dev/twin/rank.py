"""One rank of the twin: its model, its share of each step, and the update."""

import argparse
import contextlib
import json
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from batches import Batches
from exported import read_config, read_weights
from failure import Failure
from plain_gpt2 import PlainGPT2
from plain_llama import PlainLlama
from recipe import Recipe


def pick_device(options: argparse.Namespace, rank: int) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() < options.ranks:
        raise Failure(f"--device cuda needs a GPU for each rank, and PyTorch sees {torch.cuda.device_count()}.")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def build_model(recipe: Recipe, options: argparse.Namespace, device: torch.device) -> Any:
    config = read_config(options.weights, recipe) if options.weights else {}
    # Random weights are only for timing, where a vocabulary padded as in nanoGPT makes the head's matmuls aligned.
    vocab = recipe.vocab if options.weights else recipe.padded_vocab
    torch.manual_seed(42)
    if options.implementation == "transformers":
        from transformers_gpt2 import TransformersGPT2
        from transformers_llama import TransformersLlama

        return (TransformersLlama if recipe.is_llama else TransformersGPT2)(recipe, vocab, options.weights).to(device)
    with device:
        model = PlainLlama(recipe, vocab, config) if recipe.is_llama else PlainGPT2(recipe, vocab)
    if options.weights:
        model.load_state_dict(model.swap_layout(read_weights(options.weights)))
    return model


def compile_parts(model: Any) -> None:
    """Block by block, as torchtitan does: all share one compilation, and FSDP's hooks stay outside it."""
    for block in model.blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    if isinstance(model, PlainGPT2 | PlainLlama):
        model.compile_head()


def distribute(model: Any, options: argparse.Namespace, device: torch.device) -> Any:
    """Returns the module to call."""
    if options.mode == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if options.mode == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if options.hosts > 1:
            shape = (options.hosts, options.ranks // options.hosts)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(device.type, (options.ranks,))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if options.precision == "bf16" else None)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


class Trainer:
    def __init__(self, recipe: Recipe, options: argparse.Namespace, rank: int, device: torch.device) -> None:
        self.recipe, self.options, self.rank, self.device = recipe, options, rank, device
        self.sharded = options.mode == "fsdp2"
        self.batches = Batches(recipe, device)
        self.model = build_model(recipe, options, device)
        if options.compile:
            compile_parts(self.model)
        self.loss_of = distribute(self.model, options, device)
        self.parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in self.parameters if p.ndim == 2], "weight_decay": recipe.weight_decay},
            {"params": [p for p in self.parameters if p.ndim != 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(recipe.beta1, recipe.beta2), eps=1e-8, fused=True)

    def step(self, step: int) -> dict[str, float]:
        """Steps count from 0."""
        loss = self.accumulate_gradients(step)
        norm = self.clip_gradients()
        rate = self.recipe.learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.item(), "grad_norm": norm.item(), "lr": rate}

    def accumulate_gradients(self, step: int) -> torch.Tensor:
        count, ranks = self.recipe.micro_batches, self.options.ranks
        mine = range(step * count + self.rank, (step + 1) * count, ranks)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        # FSDP2 has gathered bf16 weights already.
        autocast = self.options.precision == "bf16" and not self.sharded
        for j in mine:
            # DDP communicates once a step. FSDP2 does in every round, as stage 3 does: else it holds whole gradients.
            local = self.options.mode == "ddp" and j != mine[-1]
            if self.sharded:
                self.model.set_requires_all_reduce(j == mine[-1])  # With HSDP, hosts then exchange once a step.
            with self.loss_of.no_sync() if local else contextlib.nullcontext():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=autocast):
                    loss = self.loss_of(*self.batches[j])
                (loss / len(mine)).backward()  # PyTorch then averages over the ranks.
            total += loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        return total / count

    @torch.no_grad()
    def clip_gradients(self) -> torch.Tensor:
        """Returns the norm. clip_grad_norm_ would add an epsilon to it, which llm.c's recipe does not."""
        gradients = [p.grad.to_local() if self.sharded else p.grad for p in self.parameters]
        squares = torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        if self.sharded:
            dist.all_reduce(squares)
            squares /= self.options.hosts  # Each has all of the gradient.
        norm = squares.sqrt()
        if self.recipe.clip > 0:
            torch._foreach_mul_(gradients, (self.recipe.clip / norm).clamp(max=1).float())
        return norm

    @torch.no_grad()
    def whole_weights(self) -> Any:
        """Collective. The names and layout are those of train_gpt --export."""
        named = self.model.exported_parameters().items()
        return self.model.swap_layout(
            {name: (p.full_tensor() if self.sharded else p).detach().cpu() for name, p in named}
        )


def train(recipe: Recipe, options: argparse.Namespace, rank: int, rendezvous: Path) -> None:
    torch.set_num_threads(options.threads)
    device = pick_device(options, rank)
    if options.mode != "single":
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous.as_uri(), timedelta(minutes=10), options.ranks, rank)
    trainer = Trainer(recipe, options, rank, device)

    with (options.out / "metrics.jsonl" if rank == 0 else Path(os.devnull)).open("w") as metrics:

        def log(event: str, **values: object) -> None:
            print(json.dumps({"event": event, **values}), file=metrics, flush=True)

        described = {
            name: getattr(options, name) for name in ("ranks", "mode", "device", "precision", "implementation")
        }
        log("start", parameters=sum(p.numel() for p in trainer.parameters), **described, settings=vars(recipe))
        for step in range(recipe.steps):
            start = time.perf_counter()
            result = trainer.step(step)  # It reads the loss last, and so waits for a GPU's update too.
            seconds = time.perf_counter() - start
            finite = {name: value if abs(value) < float("inf") else None for name, value in result.items()}
            log("step", step=step + 1, **finite, seconds=seconds, tokens_per_second=recipe.batch_tokens / seconds)
        log("end", step=recipe.steps)

    if options.weights:
        weights = trainer.whole_weights()
        if rank == 0:
            torch.save(weights, options.out / "weights.pt")
    if options.mode != "single":
        dist.barrier()  # A rank that left early would break the others' last collective.
        dist.destroy_process_group()
