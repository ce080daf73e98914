"""The `placedc` command, and what it shares with `placedc-opt`: a mistake ends in one message."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence

from placedc.cli import bench, calibrate, compile, doctor, explain, generate, run, verify
from placedc.errors import PlacedError, not_installed

# Each has `add_arguments` and `main`, and imports the compiler only if it runs it.
COMMANDS = {
    "compile": compile,
    "run": run,
    "generate": generate,
    "verify": verify,
    "explain": explain,
    "bench": bench,
    "calibrate": calibrate,
    "doctor": doctor,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("placedc", importlib.metadata.version("placedc"))
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="placedc", description="An ahead-of-time compiler for placed tensor programs."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    return _reported("placedc", lambda: COMMANDS[arguments.command].main(arguments))


def opt() -> int:
    return _reported("placedc-opt", lambda: importlib.import_module("placedc.cli.opt").main())


def _reported(program: str, command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except (PlacedError, ModuleNotFoundError) as error:
        message = error if isinstance(error, PlacedError) else not_installed("this command", error)
        print(f"{program}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk behind the standard output
        print(f"{program}: error: {error}", file=sys.stderr)
        return 1
    return status
