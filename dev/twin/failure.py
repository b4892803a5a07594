"""The one way in which the programs in this folder report bad input."""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


class Failure(Exception):
    """Something that the user can put right. The message says how."""


class Parser(argparse.ArgumentParser):
    """Reports a bad flag like any other bad input."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}. See --help.")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str) -> None:
    if not is_installed(package):
        raise Failure(f"{package} is missing. Install it: {sys.executable} -m pip install {package}")


def run_main(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
