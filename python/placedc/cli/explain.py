"""Show a plan's layouts, boxing and memory, without running any of it."""

import argparse

import placedc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan")


def main(arguments: argparse.Namespace) -> int:
    print(placedc.Plan.open(arguments.plan).explain())
    return 0
