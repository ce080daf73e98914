"""The memory and the threads of a loaded plan, bound to the programs of the workers that this process runs."""

import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from placedc.errors import PlanError
from placedc.layout.layout import share
from placedc.plan.explain import size_text
from placedc.plan.footprint import footprints
from placedc.plan.manifest import Entry
from placedc.plan.plan import Plan
from placedc.plan.program import Program, Role, Slot, Space
from placedc.plan.weights import Stored
from placedc.runtime.memory import Cell
from placedc.runtime.native import Executor
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Binding, Processors, Schedule, useful_threads
from placedc.runtime.world import World

Ports = Mapping[tuple[Role, str], Port]


class Machine:
    def __init__(self, plan: Plan, threads: int, world: World) -> None:
        self.manifest = manifest = plan.manifest
        self.world, self.held_shards = world, world.held_shards(manifest)
        self._workers = [number for number, worker in enumerate(manifest.workers) if world.holds(worker.rank)]
        self._require_memory()
        teams = self._teams(threads)
        self.executor = Executor(plan.code, manifest.cpu, max([1, *(team.stop for team in teams)]))
        self._processors = Processors(teams, manifest.cpu.kernels, self.executor)
        self._shards = [Cell() for _ in manifest.shards]
        # Calls take turns, so all entries share a worker's arena.
        sizes = [0] * len(manifest.workers)
        for program, worker, _ in self._assignments(manifest.entries):
            sizes[worker] = max(sizes[worker], program.arena)
        self._arenas = [Cell.of_size(size) for size in sizes]
        self._folded: dict[tuple[str, int], list[Cell]] = {
            (entry.name, worker): [Cell.of_size(slot.size) for slot in program.init.results]
            for entry in manifest.entries
            for program, worker, _ in self._assignments([entry])
            if program.init
        }

    def set_weights(self, stored: Stored) -> None:
        """Points the kernels at these shards, and folds the constants that come from them."""
        for number in self.held_shards:
            memory = stored[number]
            assert memory is not None
            self._shards[number].point_at(memory)
        for entry in self.manifest.entries:
            if inits := [program.init for program in entry.programs if program.init]:
                bindings = {
                    worker: self._bind(
                        init, position, arena=[Cell.of_size(init.arena)], result=self._folded[entry.name, worker]
                    )
                    for program, worker, position in self._assignments([entry])
                    if (init := program.init)
                }
                self.world.link(inits, bindings, self._processors).run()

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
            for program, worker, position in self._assignments([entry])
        }
        return self.world.link(entry.programs, bindings, self._processors)

    def _bind(self, program: Program, position: int, **given: list[Cell]) -> Binding:
        cells: dict[Space, list[Cell]] = {
            "parameter": [self._shards[numbers[position]] for numbers in program.parameters],
            "table": [Cell(np.array(values[position], np.int64)) for values in program.tables],
        }
        return Binding(program, position, cells | given)  # type: ignore[arg-type]

    def _assignments(self, entries: Sequence[Entry]) -> list[tuple[Program, int, int]]:
        """Each program with each of its workers that is here, and that worker's position in the class."""
        return [
            (program, worker, position)
            for entry in entries
            for program in entry.programs
            for position, worker in enumerate(program.workers)
            if worker in self._workers
        ]

    def _teams(self, threads: int) -> list[range]:
        """The threads of each worker that is here: an even share, at least one, and no more than it can use."""
        useful = dict.fromkeys(self._workers, 1)
        for program, worker, _ in self._assignments(self.manifest.entries):
            for part in filter(None, (program, program.init)):
                useful[worker] = max(useful[worker], useful_threads(part, self.manifest.cpu.kernels))
        sizes = [0] * len(self.manifest.workers)
        for position, (worker, most) in enumerate(useful.items()):
            sizes[worker] = max(1, min(most, len(share(threads, len(useful), position))))
        return [range(*span) for span in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

    def _require_memory(self) -> None:
        # Ranks in one process share the weights that they have in common.
        needed = sum(self.manifest.shards[number].stored_bytes for number in self.held_shards)
        used = footprints(self.manifest)
        needed += sum(used[worker].total - used[worker].weights for worker in used if self.world.holds(worker.rank))
        there_is = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > there_is:
            raise PlanError(f"the plan needs {size_text(needed)} of memory, and this machine has {size_text(there_is)}")
