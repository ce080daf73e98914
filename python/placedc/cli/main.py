"""The `placedc` command."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from placedc.cli import bench, calibrate, compile, explain, generate, run, verify
from placedc.errors import PlacedError

# Each has `add_arguments` and `main`, and imports the compiler only if it runs it.
COMMANDS = {
    "compile": compile,
    "run": run,
    "generate": generate,
    "verify": verify,
    "explain": explain,
    "bench": bench,
    "calibrate": calibrate,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("placedc", importlib.metadata.version("placedc"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="placedc", description="An ahead-of-time compiler for placed tensor programs."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status = COMMANDS[arguments.command].main(arguments)
        sys.stdout.flush()
    except PlacedError as error:
        print(f"placedc: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
