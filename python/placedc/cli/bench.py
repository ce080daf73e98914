"""Time a plan's calls, and profile its kernels."""

import argparse
import time
from collections.abc import Callable

import numpy as np

import placedc
from placedc import dtypes
from placedc.cli.loading import FlatEntry, add_load_arguments, add_size_argument, entries_named, entry_for_file, load
from placedc.cli.profile import profile_lines, write_trace
from placedc.cli.tensor_files import require_output
from placedc.errors import InputError
from placedc.formatting import duration_text
from placedc.plan.call_sizes import sizes_text
from placedc.plan.manifest import PlacedTensor
from placedc.report.sized import at_sizes, require_sizes
from placedc.runtime.capacity import available_cores, default_threads

MIN_CALLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", help="a file from `placedc compile`")
    parser.add_argument("inputs", nargs="?", help="a file of inputs (default: random floats, and ones for the rest)")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each entry (default: 2)")
    parser.add_argument("--trace", metavar="FILE", help="write one call as a timeline for ui.perfetto.dev")
    add_size_argument(parser, "its bound")
    add_load_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.seconds < float("inf"):
        raise InputError(f"--seconds must be a positive number, not {arguments.seconds}")
    if arguments.trace:
        require_output(arguments.trace, arguments.plan, arguments.inputs, arguments.weights)
    plan, traced = placedc.Plan.open(arguments.plan), []
    threads = min(arguments.threads or default_threads(available_cores()), available_cores())
    require_sizes(plan.manifest, given := dict(arguments.size))
    if arguments.inputs and given:
        raise InputError("--size is for inputs that are made up: those in a file have their own")
    if arguments.inputs:
        calls = [entry_for_file(plan.manifest, arguments.entry, arguments.inputs)]
    else:
        calls = [(entry, _made_up_inputs(entry, given)) for entry in entries_named(plan.manifest, arguments.entry)]
    with load(plan, arguments) as run:
        for entry, inputs in calls:
            (args, kwargs), sizes = entry.signature.nest(inputs), entry.sizes_of(inputs)
            title = f"{entry.name} with {sizes_text(sizes)}" if sizes else entry.name
            try:
                times = _time(run.entries[entry.name], args, kwargs, arguments.seconds)
            except InputError as error:
                if arguments.inputs:
                    raise
                raise InputError(f"{error}\nThe inputs were made up: give a file of real ones.") from None
            least, median, slow = (duration_text(seconds) for seconds in np.percentile(times, (0, 50, 95)))
            print(f"{title}: median {median}, fastest {least}, 95th percentile {slow}, over {len(times)} calls")
            if arguments.trace or not plan.manifest.cuda:
                recorded = [run.record(entry.name, *args, **kwargs) for _ in range(MIN_CALLS)]
                traced.append(recorded[-1])
                if recorded[0]:
                    sized = at_sizes(plan.manifest, sizes)
                    print(*profile_lines(sized, recorded, run.ceilings(threads), threads), sep="\n")
    if arguments.trace:
        write_trace(arguments.trace, plan.manifest, traced)
    return 0


def _made_up_inputs(entry: FlatEntry, given: dict[str, int]) -> list[np.ndarray]:
    sizes = {symbol.name: symbol.high for symbol in entry.entry.symbols} | given
    return [_made_up(tensor.sized(sizes)) for tensor in entry.inputs]


def _made_up(tensor: PlacedTensor) -> np.ndarray:
    """Ones leave masks open, so no work is skipped."""
    if dtypes.is_float(tensor.dtype):
        return np.random.default_rng(0).standard_normal(tensor.shape).astype(tensor.dtype)
    return np.ones(tensor.shape, tensor.dtype)


def _time(
    call: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], seconds: float
) -> list[float]:
    call(*args, **kwargs)  # the first call brings the memory in
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < MIN_CALLS:
        call(*args, **kwargs)
        times.append(time.perf_counter() - start)
    return times
