"""Run a plan on the tensors in a file."""

import argparse
from typing import Any

from placedc.cli.loading import add_load_arguments, entry_for_file, load
from placedc.cli.tensor_files import require_output, write_tensors
from placedc.errors import PlacedError
from placedc.formatting import tensor_text
from placedc.runtime.transports.mpi import TIMEOUT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", help="a file from `placedc compile`")
    parser.add_argument("inputs", help="an .npz, .npy or .safetensors file, with the inputs under forward's names")
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file for the outputs (default: print them)")
    parser.add_argument("--mpi", action="store_true", help="run one rank in each process that mpiexec has started")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", default=TIMEOUT, help="how long a rank may wait")
    add_load_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    comm = world_communicator() if arguments.mpi else None
    writes = comm is None or comm.rank == 0
    # Once the plan is loaded, a process that fails takes the others with it.
    with load(arguments.plan, arguments, comm=comm, timeout=arguments.timeout) as run:
        if arguments.output and writes:
            require_output(arguments.output, arguments.plan, arguments.inputs, arguments.weights)
        entry, inputs = entry_for_file(run.manifest, arguments.entry, arguments.inputs)
        outputs = entry.call(run, inputs)
    if not writes:
        return 0
    if arguments.output:
        write_tensors(arguments.output, outputs)
    else:
        for name, array in outputs.items():
            print(f"{name}: {tensor_text(array.shape, array.dtype.name)}\n{array}")
    return 0


def world_communicator() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise PlacedError(f"--mpi needs the extra placedc[mpi] and an MPI library: {error}") from None
    return MPI.COMM_WORLD
