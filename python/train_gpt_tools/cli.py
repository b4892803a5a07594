"""The command `train-gpt-tools VERB`. Only the chosen verb is imported, so a verb needs only its own libraries."""

import argparse
import importlib
import sys
from typing import NoReturn

from train_gpt_tools import command
from train_gpt_tools.verbs import COMMAND, VERBS


def run_verb(verb: str) -> NoReturn:
    """The verb takes its arguments from sys.argv, and its messages begin with the name in sys.argv[0]."""

    def load_and_run() -> int | None:
        with command.libraries():
            module = importlib.import_module(f"train_gpt_tools.{VERBS[verb].module}")
        status: int | None = module.main()
        return status

    command.run(load_and_run)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog=COMMAND,
        usage="%(prog)s VERB [ARGUMENT...]",
        description="The tools around train_gpt. VERB --help says more.\n\n"
        + "\n".join(f"  {name:<12} {verb.summary}" for name, verb in VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("verb", choices=VERBS, metavar="VERB", help=argparse.SUPPRESS)
    if len(sys.argv) == 1:
        parser.exit(2, parser.format_help())
    verb = parser.parse_args(sys.argv[1:2]).verb
    sys.argv[:2] = [f"{COMMAND} {verb}"]
    run_verb(verb)
