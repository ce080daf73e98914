"""Run a plan on the tensors in a file."""

import argparse

import placedc
from placedc.cli.loading import add_load_arguments, entry_for_file, load
from placedc.cli.tensor_files import require_output, write_tensors
from placedc.plan.explain import tensor_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan")
    parser.add_argument("inputs", help="an .npz, .npy or .safetensors file, with the inputs under forward's names")
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file for the outputs (default: print them)")
    add_load_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.output:
        require_output(arguments.output, arguments.plan, arguments.inputs, arguments.weights)
    plan = placedc.Plan.open(arguments.plan)
    entry, inputs = entry_for_file(plan, arguments.entry, arguments.inputs)
    with load(plan, arguments) as run:
        outputs = entry.call(run, inputs)
    if arguments.output:
        write_tensors(arguments.output, outputs)
    else:
        for name, array in outputs.items():
            print(f"{name}: {tensor_text(array.shape, array.dtype.name)}\n{array}")
    return 0
