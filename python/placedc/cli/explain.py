"""Show a plan's layouts, boxing and memory, without running any of it."""

import argparse
from pathlib import Path

import placedc
from placedc.cli.loading import add_size_argument
from placedc.cli.tensor_files import require_output
from placedc.errors import InputError
from placedc.plan.atomic import saving
from placedc.report.page import page
from placedc.report.sized import at_sizes
from placedc.report.timeline import measured_tracks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", help="a file from `placedc compile`")
    parser.add_argument("--html", metavar="FILE", help="write a web page instead of printing text")
    parser.add_argument("--trace", metavar="FILE", help="from `placedc bench --trace`, for a measured timeline")
    parser.add_argument("--save-layout", metavar="TOML", help="also write the layout, for `placedc compile --layout`")
    add_size_argument(parser, "shown by name, with costs for its bound")


def main(arguments: argparse.Namespace) -> int:
    if arguments.trace and not arguments.html:
        raise InputError("--trace is only for --html")
    for output, other in ((arguments.html, arguments.save_layout), (arguments.save_layout, None)):
        if output:
            require_output(output, arguments.plan, arguments.trace, other)
    plan = placedc.Plan.open(arguments.plan, mmap=True)  # it may be larger than this machine's memory
    if arguments.save_layout:
        plan.save_layout(arguments.save_layout)
    if not arguments.html:
        print(plan.explain(dict(arguments.size)))
        return 0
    measured = measured_tracks(arguments.trace, plan.manifest) if arguments.trace else None
    text = page(at_sizes(plan.manifest, dict(arguments.size)), Path(arguments.plan).name, measured)
    with saving(arguments.html, InputError) as file:
        file.write(text.encode(errors="replace"))
    return 0
