"""What the Python commands have in common: how they speak, and how they fail."""

import io
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from train_gpt_tools.verbs import COMMAND, VERBS

_ABOVE = Path(__file__).resolve().parents[2]
CHECKOUT = _ABOVE if (_ABOVE / "train_gpt.cu").is_file() else None  # None when the package is installed.


class BadInput(Exception):
    """Something that the user can put right. The message names it and says what to do."""


# Control characters but tab and newline, those that turn the direction of writing, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' data, file names and a model's output must not drive the terminal."""
    return _UNSAFE.sub(lambda unsafe: ascii(unsafe[0])[1:-1], text)


class _PrintableStream:
    """Stands in for standard output, so that no verb can forget `printable`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(printable(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def shell_words(*words: object) -> str:
    """For a command that the user is to paste. bash and zsh read the escapes inside $'...'."""

    def spell(word: str) -> str:
        if printable(word) == word:
            return shlex.quote(word)
        return "$'" + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in os.fsencode(word)) + "'"

    return " ".join(spell(str(word)) for word in words)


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
    return script if Path.cwd() == CHECKOUT else shell_words(CHECKOUT / script)


def verb_command(verb: str) -> list[str]:
    """The words that run another verb as a process of its own."""
    if CHECKOUT:
        name = f"{COMMAND} {verb}" if sys.argv[0].startswith(COMMAND) else VERBS[verb].script
        return [sys.executable, str(CHECKOUT / "python" / "run_verb.py"), name, verb]
    return [sys.executable, "-m", "train_gpt_tools", verb]


def pip_install(*words: str) -> str:
    return shell_words(sys.executable, "-m", "pip", "install", *words)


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
    sys.stdout = _PrintableStream(sys.stdout)
    try:
        sys.exit(main() or 0)
    except BadInput as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else f"{gist(error)}.")
    except KeyboardInterrupt:
        fail("interrupted.", 130)
