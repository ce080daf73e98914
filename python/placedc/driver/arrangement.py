"""Picks the stages, the meshes and the microbatches, by searching under each arrangement and simulating each."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mlir import ir

from placedc.errors import CompileError
from placedc.frontend.importer import Imported
from placedc.ir.functions import functions
from placedc.passes.options import Options
from placedc.passes.phases import GLOBAL_PHASES
from placedc.passes.shard.layout_overrides import take_chosen
from placedc.search.limit import TooLittleMemory
from placedc.search.simulate import simulate

# A later arrangement has more stages, axes or microbatches, and has to be worth them.
MARGIN = 0.02


def best_arrangement(import_module: Callable[[Options], Imported], candidates: Sequence[Options]) -> Options:
    """With the layouts that were found for it."""
    best, least_seconds, failures = None, float("inf"), []
    for options in candidates:
        try:
            module = ir.Module.parse(import_module(options).module.operation.get_asm(enable_debug_info=True))
            for step in (step for phase in GLOBAL_PHASES for step in phase.passes):  # the winner is verified later
                step(module, options)
        except CompileError as error:
            failures.append(error)
            continue
        seconds = sum(simulate(function, options.hardware).seconds for function in functions(module))
        if seconds < least_seconds * (1 - MARGIN):
            best, least_seconds = replace(options, chosen=take_chosen(module)), seconds
    if best is None:
        too_large = (error for error in failures if isinstance(error, TooLittleMemory))
        raise min(too_large, key=lambda error: error.least, default=failures[0])
    return best
