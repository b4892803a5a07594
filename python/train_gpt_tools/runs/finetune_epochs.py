"""Trains a fine-tuning run to its end, and exports the epoch with the best validation loss.

Each epoch ends in a validation and a milestone, which is a checkpoint that train_gpt does not remove. train_gpt exports
the last epoch. If an earlier one was better, a second job then exports that one in its place.
"""

import math
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from train_gpt_tools.command import printable
from train_gpt_tools.runs import finetune_folder as folder
from train_gpt_tools.runs.finetune_arguments import Arguments
from train_gpt_tools.runs.finetune_jobs import Trainer
from train_gpt_tools.runs.metrics import Event, events_of

# A job needs room on the disk for all of its milestones, so a longer run is cut into several jobs, and the beaten
# milestones are removed between them. A resume changes no bit.
JOB_EPOCHS = 3
TIMED_STEPS = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_words(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(math.ceil(seconds), "second")


@dataclass
class Run:
    arguments: Arguments
    trainer: Trainer
    record: folder.Record | None
    steps: int
    is_lora: bool
    base_flags: list[object]  # For every job. They say where a LoRA run's base is, and what it is called.
    has_said_time: bool = False

    def exports(self) -> dict[str, str]:
        """The folders that get the result, by their flags."""
        adapter = self.arguments.given.export_adapter or str(self.arguments.out / "adapter")
        return {"--export": self.arguments.export} | ({"--export-adapter": adapter} if self.is_lora else {})

    def job_flags(self) -> list[object]:
        return [*self.base_flags, *chain.from_iterable(self.exports().items())]

    def newest_checkpoint(self) -> int:
        return max(folder.checkpoints(self.arguments.out), default=0)

    def name_of(self, step: int) -> str:
        if self.record and step % self.record.epoch_steps == 0:
            return f"epoch {step // self.record.epoch_steps}"
        return f"step {step}"

    def settings(self) -> Event:
        """Those of the latest job."""
        return dict(events_of(self.arguments.out, "start")[-1]["settings"])

    def losses(self) -> dict[int, float]:
        """The validation losses by step. One that was not finite is null in the metrics."""
        events = events_of(self.arguments.out, "val")
        return {event["step"]: math.inf if event["loss"] is None else event["loss"] for event in events}

    def lacks_validation(self, step: int) -> bool:
        """Whether a signal has cut short the validation after this step. A resume makes up for it."""
        losses = self.losses()
        return self.settings()["val_every"] > 0 and 0 in losses and step not in losses

    def best_step(self, last: int) -> int | None:
        """Of the steps that were validated and whose weights we still have. Of equals, the later one is best."""
        losses = self.losses()
        at_hand = (losses.keys() & {*folder.checkpoints(self.arguments.out), last}) - {0}
        return min(at_hand, key=lambda step: (losses[step], -step), default=None)

    def say_time_once(self, first: int) -> None:
        if self.has_said_time:
            return
        steps = [event for event in events_of(self.arguments.out, "step") if event["step"] > first]
        if len(steps) >= TIMED_STEPS:
            self.has_said_time = True
            seconds = statistics.mean(event["seconds"] for event in steps[1:])  # The first step also warms up.
            left = self.steps - steps[-1]["step"]
            print(f"At this speed, the {counted(left, 'step')} to go will take {in_words(left * seconds)}.", flush=True)

    def prune(self, last: int) -> None:
        if not self.record or not self.record.prunes:
            return
        saved, keep = folder.checkpoints(self.arguments.out), self.settings()["keep"]
        newest = sorted(saved)[-keep:] if keep > 0 else list(saved)
        kept = {self.best_step(last), *newest}
        for step, path in saved.items():
            if step not in kept and step % self.record.epoch_steps == 0:
                folder.remove_checkpoint(path)

    def end_of_job(self, start: int) -> int:
        end = self.steps if self.arguments.stop_after is None else min(self.steps, self.arguments.stop_after)
        if not self.record or not self.record.prunes:
            return end
        return min(end, (start // self.record.epoch_steps + JOB_EPOCHS) * self.record.epoch_steps)

    def train(self, flags: list[object]) -> int:
        """`flags` start or resume the run. Returns the exit status."""
        arguments, first = self.arguments, self.newest_checkpoint()
        flags = [*flags, *arguments.trace_flags]
        while True:
            end = self.end_of_job(self.newest_checkpoint())
            flags = [*self.job_flags(), *flags, "--out", arguments.out]
            flags += ["--stop-after", end] if end < self.steps else []
            if status := self.trainer.run(flags, watch=lambda: self.say_time_once(first)):
                return status
            last = events_of(arguments.out, "end")[-1]["step"]
            is_stopped = self.trainer.is_stopped or self.lacks_validation(last)
            if last >= self.steps and not is_stopped:
                return self.finish(last)
            if is_stopped or last != end or last == arguments.stop_after:
                out = shlex.quote(str(arguments.out))
                print(
                    printable(f"To finish, and export the best epoch, repeat this command with --out {out} --resume.")
                )
                return 0
            self.prune(last)
            print("That pause was to make room on the disk. The run goes on by itself.\n")
            flags = ["--resume", *arguments.train_flags]

    def export(self, step: int) -> int:
        """The run is finished, and this step is its result. So it is exported as a branch that ends there."""
        checkpoint = folder.checkpoints(self.arguments.out)[step]
        with tempfile.TemporaryDirectory(dir=self.arguments.out, prefix=".export-") as scratch:
            flags = [*self.arguments.train_flags, "--resume-from", checkpoint, "--steps", step, "--out", scratch]
            flags += ["--checkpoint-every", 0, "--keep-every", 0, "--val-every", 0, "--generate", 0]
            with (Path(scratch) / "log").open("w+", errors="replace") as log:
                status = self.trainer.run([*self.job_flags(), *flags], log=log)
                log.seek(0)
                if status:
                    sys.stderr.write(log.read())
        return status

    def finish(self, last: int) -> int:
        losses, best = self.losses(), self.best_step(last)
        if best is None:
            self.prune(last)
            print("There was no validation after training, so nothing shows whether the model has become better.")
            return 0
        if best != last and self.export(best) != 0:
            print(printable(f"{self.name_of(best).capitalize()} is the best, but its export failed. Try --resume."))
            return 1
        self.prune(last)

        start = f"The validation loss was {losses[0]:.4f} at the start. " if 0 in losses else ""
        holders = " and ".join(self.exports().values()) + (" hold" if self.is_lora else " holds")
        print(printable(f"\n{start}{holders} {self.name_of(best)}, where it was {losses[best]:.4f}."))
        lowest = min((step for step in losses if step > 0), key=lambda step: losses[step])
        if losses[lowest] < losses[best]:
            print(f"At {self.name_of(lowest)} it was {losses[lowest]:.4f}, but there is no checkpoint of that.")
        if 0 in losses and losses[lowest] >= losses[0]:
            print(
                "No epoch beat the model that the run started from: on the validation data, fine-tuning has not "
                "helped. Keep that model, or try a lower --lr or more data."
            )
        return 0
