"""The memory and the threads of a loaded plan, bound to its programs."""

import itertools
import os
from collections.abc import Mapping

import numpy as np

from placedc.errors import InputError, PlanError
from placedc.layout.layout import share
from placedc.plan.explain import size_text
from placedc.plan.footprint import footprints
from placedc.plan.manifest import Entry, Manifest
from placedc.plan.plan import Plan
from placedc.plan.program import Program, Role, Slot, Space
from placedc.plan.weights import Stored
from placedc.runtime.linker import Binding, Schedule, useful_threads
from placedc.runtime.memory import Cell
from placedc.runtime.native import Executor
from placedc.runtime.ports import Port

Ports = Mapping[tuple[Role, str], Port]


class Machine:
    def __init__(self, plan: Plan, threads: int) -> None:
        self.manifest = manifest = plan.manifest
        _require_memory(manifest)
        self._teams = _teams(manifest, threads)
        self.executor = Executor(plan.code, manifest.cpu, max([1, *(team.stop for team in self._teams)]))
        self._shards = [Cell() for _ in manifest.shards]
        # Calls take turns, so all entries share a worker's arena.
        sizes = [0] * len(manifest.workers)
        for program, worker, _ in _assignments(manifest.entries):
            sizes[worker] = max(sizes[worker], program.arena)
        self._arenas = [Cell.of_size(size) for size in sizes]
        self._folded: dict[tuple[str, int], list[Cell]] = {
            (entry.name, worker): [Cell.of_size(slot.size) for slot in program.init.results]
            for entry in manifest.entries
            for program, worker, _ in _assignments([entry])
            if program.init
        }

    def set_weights(self, stored: Stored) -> None:
        """Points the kernels at these shards, and folds the constants that come from them."""
        for cell, memory in zip(self._shards, stored, strict=True):
            assert memory is not None
            cell.point_at(memory)
        for entry in self.manifest.entries:
            bindings = {
                worker: self._bind(
                    init, position, arena=[Cell.of_size(init.arena)], result=self._folded[entry.name, worker]
                )
                for program, worker, position in _assignments([entry])
                if (init := program.init)
            }
            if bindings:
                self._link(bindings).run(InputError)

    def free(self) -> None:
        self._shards, self._arenas, self._folded = [], [], {}

    def link(self, entry: Entry, arguments: Ports, results: Ports) -> Schedule:
        def cells(ports: Ports, slots: list[Slot], worker: int) -> list[Cell]:
            return [ports[slot.role, slot.name].cells[self.manifest.workers[worker].rank] for slot in slots]

        bindings = {
            worker: self._bind(
                program,
                position,
                arena=[self._arenas[worker]],
                argument=cells(arguments, program.arguments, worker),
                result=cells(results, program.results, worker),
                folded=self._folded.get((entry.name, worker), []),
            )
            for program, worker, position in _assignments([entry])
        }
        return self._link(bindings)

    def _bind(self, program: Program, position: int, **given: list[Cell]) -> Binding:
        cells: dict[Space, list[Cell]] = {
            "parameter": [self._shards[numbers[position]] for numbers in program.parameters],
            "table": [Cell(np.array(values[position], np.int64)) for values in program.tables],
        }
        return Binding(program, position, cells | given)  # type: ignore[arg-type]

    def _link(self, bindings: Mapping[int, Binding]) -> Schedule:
        return Schedule(bindings, self._teams, self.manifest.cpu.kernels, self.executor)


def _assignments(entries: list[Entry]) -> list[tuple[Program, int, int]]:
    """Each program with each of its workers, and that worker's position in the class."""
    programs = [program for entry in entries for program in entry.programs]
    return [(program, worker, position) for program in programs for position, worker in enumerate(program.workers)]


def _teams(manifest: Manifest, threads: int) -> list[range]:
    """The threads of each worker: an even share, at least one, and no more than it can use."""
    useful = [1] * len(manifest.workers)
    for program, worker, _ in _assignments(manifest.entries):
        for part in filter(None, (program, program.init)):
            useful[worker] = max(useful[worker], useful_threads(part, manifest.cpu.kernels))
    sizes = (max(1, min(most, len(share(threads, len(useful), worker)))) for worker, most in enumerate(useful))
    return [range(*span) for span in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _require_memory(manifest: Manifest) -> None:
    # Ranks in one process share the weights that they have in common.
    needed = sum(shard.stored_bytes for shard in manifest.shards)
    needed += sum(used.total - used.weights for used in footprints(manifest).values())
    there_is = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > there_is:
        raise PlanError(f"the plan needs {size_text(needed)} of memory, and this machine has {size_text(there_is)}")
