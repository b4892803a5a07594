"""What the Python commands have in common: how they speak, and how they fail."""

import io
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from train_gpt_tools.verbs import COMMAND, VERBS

_ABOVE = Path(__file__).resolve().parents[2]
CHECKOUT = _ABOVE if (_ABOVE / "train_gpt.cu").is_file() else None  # None when the package is installed.


class BadInput(Exception):
    """Something that the user can put right. The message names it and says what to do."""


def printable(text: str) -> str:
    """Control characters in the user's data or file names must not reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(f"{Path(sys.argv[0]).name}: {printable(message)}", file=sys.stderr)


def fail(message: str, status: int = 2) -> NoReturn:
    say(message)
    sys.exit(status)


def gist(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def spelled(verb: str) -> str:
    """How to name a verb in advice: as a script if the user ran a script, and otherwise as the installed command."""
    if not CHECKOUT or sys.argv[0].startswith(COMMAND):
        return f"{COMMAND} {verb}"
    script = VERBS[verb].script
    return script if Path.cwd() == CHECKOUT else shlex.quote(str(CHECKOUT / script))


def verb_command(verb: str) -> list[str]:
    """The words that run another verb as a process of its own."""
    if CHECKOUT:
        name = f"{COMMAND} {verb}" if sys.argv[0].startswith(COMMAND) else VERBS[verb].script
        return [sys.executable, str(CHECKOUT / "python" / "run_verb.py"), name, verb]
    return [sys.executable, "-m", "train_gpt_tools", verb]


def pip_install(*words: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *words])


@contextmanager
def libraries() -> Iterator[None]:
    """Goes around imports from outside the standard library."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"Run: {pip_install(str(CHECKOUT))}" if CHECKOUT else f"Install {COMMAND} with its dependencies."
        fail(f"the Python package {error.name} is missing. {remedy}")


def run(main: Callable[[], int | None]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a scheduler's stop also cleans up.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack some characters of a user's text.
    try:
        sys.exit(main() or 0)
    except BadInput as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else f"{gist(error)}.")
    except KeyboardInterrupt:
        fail("interrupted.", 130)
