"""Measure this machine's processors for the cost model."""

import argparse

from placedc.cli.tensor_files import require_output
from placedc.plan.toml_file import write_toml
from placedc.runtime.capacity import available_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="TOML", help="the file to write")
    parser.add_argument("--ranks", type=int, metavar="N", help="how many will share the machine (default: one a core)")
    parser.add_argument("--threads", type=int, metavar="N", help="for all ranks together (default: one a core)")


def main(arguments: argparse.Namespace) -> int:
    from placedc.driver.calibration import calibrate

    require_output(arguments.output)
    ranks = available_cores() if arguments.ranks is None else arguments.ranks
    heading = (
        f"For `placedc compile --hardware`: the figures of one of {ranks} CPU ranks that share this machine.\n"
        "Times are seconds, and rates are per second. What is left out keeps its built-in figure."
    )
    write_toml(arguments.output, calibrate(ranks, arguments.threads), heading)
    return 0
