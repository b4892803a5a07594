"""The processes that finetune starts. None of them outlives it, and a request to stop reaches them."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from train_gpt_tools import command
from train_gpt_tools.runs import launch

PR_SET_PDEATHSIG = 1  # From Linux's headers.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def _when_we_die(number: int) -> Callable[[], None]:
    """Returns what a new child calls so that it gets this signal if we are killed outright. Only Linux offers that."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)

    def ask_the_kernel() -> None:
        if prctl:
            prctl(PR_SET_PDEATHSIG, int(number))

    return ask_the_kernel


def run_verb(verb: str, words: Sequence[object]) -> str:
    """Returns what the verb prints. A process of its own gives its libraries' memory back before training begins."""
    with subprocess.Popen(
        [*command.verb_command(verb), *map(str, words)],
        stdout=subprocess.PIPE,
        close_fds=False,  # The data may be a pipe that our shell has opened.
        preexec_fn=_when_we_die(signal.SIGTERM),
        text=True,
        errors="replace",
    ) as child:
        try:
            output = child.communicate()[0]
        except KeyboardInterrupt:
            child.terminate()
            child.wait()
            raise
    if child.returncode != 0:
        sys.exit(child.returncode if child.returncode > 0 else 128 - child.returncode)
    return output


@dataclass
class Trainer:
    """Runs train_gpt, one job at a time."""

    ranks: int
    is_stopped: bool = False
    _launcher: "subprocess.Popen[bytes] | None" = None

    def _stop(self, number: int, _frame: FrameType | None) -> None:
        """SIGUSR1 is the one signal that every launcher hands to the ranks, which then save. A second Ctrl-C kills."""
        if self._launcher:
            is_impatient = self.is_stopped and number == signal.SIGINT
            self._launcher.send_signal(signal.SIGKILL if is_impatient else signal.SIGUSR1)
        self.is_stopped = True

    @contextmanager
    def passing_on_stops(self) -> Iterator[None]:
        heeded = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]  # As nohup ignores SIGHUP.
        earlier = {number: signal.signal(number, self._stop) for number in heeded}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def run(self, flags: Sequence[object], watch: Callable[[], None] | None = None, log: launch.Output = None) -> int:
        """Returns the job's exit status. `watch` is called every second until then."""
        sys.stdout.flush()
        # In a session of its own, the launcher does not see the terminal's Ctrl-C, on which Open MPI kills the ranks.
        self._launcher = subprocess.Popen(
            launch.command_line(self.ranks, flags),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_when_we_die(signal.SIGUSR1),
        )
        if self.is_stopped:
            self._launcher.send_signal(signal.SIGUSR1)
        while True:
            try:
                status = self._launcher.wait(timeout=1)
            except subprocess.TimeoutExpired:
                if watch:
                    watch()
            else:
                return status if status >= 0 else 128 - status
