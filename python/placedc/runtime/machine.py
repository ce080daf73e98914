"""The memory and the threads of a loaded plan, bound to the programs of the workers that this process runs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from placedc.compiled import Plan
from placedc.errors import PlanError
from placedc.formatting import size_text
from placedc.layout.layout import share
from placedc.plan.footprint import footprints
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.program import CpuKernel, Program, Role, Slot, Space
from placedc.plan.weights import Stored
from placedc.runtime import forks
from placedc.runtime.capacity import memory_capacity
from placedc.runtime.ceilings import PAST_ANY_CACHE, Ceilings, measure_ceilings
from placedc.runtime.memory import Addressed, Cell
from placedc.runtime.native import Executor
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Binding, Processors, useful_threads
from placedc.runtime.world import World

Ports = Mapping[tuple[Role, str], Port]


class Runnable(Protocol):
    def run(self, may_cancel: bool = False) -> None: ...


class Machine:
    """For cpu workers. `cuda.machine` adds GPUs, by saying where else a worker's memory can be."""

    def __init__(self, plan: Plan, threads: int, world: World) -> None:
        self.manifest = manifest = plan.manifest
        self.world, self.held_shards, self.generation = world, world.held_shards(manifest), forks.generation
        self._workers = [number for number, worker in enumerate(manifest.workers) if world.holds(worker.rank)]
        self._require_memory()
        self._shards = [Cell() for _ in manifest.shards]
        # Calls take turns, so all entries share a worker's arena.
        sizes: dict[int, int] = defaultdict(int)
        for program, worker, _ in self._assignments(manifest.entries):
            sizes[worker] = max(sizes[worker], program.arena, program.init.arena if program.init else 0)
        self._arenas = {worker: self._allocate(worker, size) for worker, size in sizes.items()}
        allocate_once = functools.cache(lambda worker, slot: self._allocate(worker, slot.size))
        self._folded = {
            (entry.name, worker): [allocate_once(worker, slot) for slot in program.init.results]
            for entry in manifest.entries
            for program, worker, _ in self._assignments([entry])
            if program.init
        }
        self._processors: Processors | None = None
        if manifest.cpu:
            teams = self._teams(threads, manifest.cpu.kernels)
            executor = Executor(plan.code, manifest.cpu, max([1, *(team.stop for team in teams)]))
            self._processors = Processors(teams, manifest.cpu.kernels, executor)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the threads."""
        return forks.generation != self.generation

    def ceilings(self, threads: int) -> Ceilings:
        if self._processors is None:
            raise PlanError("the plan has no cpu workers, so it cannot measure the cpu")
        weights = sum(self.manifest.shards[number].stored_bytes for number in self.held_shards)
        return measure_ceilings(self._processors.executor, threads, min(weights, PAST_ANY_CACHE))

    def port(self, tensor: PlacedTensor, is_written: bool) -> Port:
        return self.world.port(tensor, is_written)

    def read_state(self, port: Port) -> np.ndarray:
        return port.read()

    def write_state(self, port: Port, value: np.ndarray) -> None:
        port.write(value)

    def set_weights(self, stored: Stored) -> None:
        """Points the kernels at these shards, and folds the constants that come from them."""
        for number in self.held_shards:
            memory = stored[number]
            assert memory is not None
            self._set_shard(number, memory)
        for entry in self.manifest.entries:
            if any(program.init for program in entry.programs):
                self._link_init(entry).run()

    def settle(self) -> None:
        """Finishes the calls that a stream has started."""
        if self._processors:
            self._processors.executor.settle()

    def cancel(self, stream: object) -> None:
        if self._processors:
            self._processors.executor.cancel(stream)

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        if self._processors:
            self._processors.executor.close()
        self._shards, self._arenas, self._folded = [], {}, {}

    def link(self, entry: Entry, arguments: Ports, results: Ports, own_arenas: bool = False) -> Runnable:
        """With `own_arenas`, a call of it can overlap others."""

        def cells(ports: Ports, slots: list[Slot], worker: int) -> list[Addressed]:
            return [self._port_cell(worker, ports[slot.role, slot.name]) for slot in slots]

        bindings = {
            worker: self._bind(
                program,
                position,
                arena=[self._allocate(worker, program.arena) if own_arenas else self._arenas[worker]],
                argument=cells(arguments, program.arguments, worker),
                result=cells(results, program.results, worker),
                folded=self._folded.get((entry.name, worker), []),
            )
            for program, worker, position in self._assignments([entry])
        }
        return self._link(entry.programs, bindings)

    def _link_init(self, entry: Entry) -> Runnable:
        bindings = {
            worker: self._bind(
                init, position, arena=[self._init_arena(worker, init)], result=self._folded[entry.name, worker]
            )
            for program, worker, position in self._assignments([entry])
            if (init := program.init)
        }
        return self._link([program.init for program in entry.programs if program.init], bindings)

    def _bind(self, program: Program, position: int, **given: list[Addressed]) -> Binding:
        worker = program.workers[position]
        cells: dict[Space, list[Addressed]] = {
            "parameter": [self._shard_cell(worker, numbers[position]) for numbers in program.parameters],
            "table": [self._constant(worker, np.array(values[position], np.int64)) for values in program.tables],
        }
        return Binding(program, position, cells | given)  # type: ignore[arg-type]

    def _link(self, programs: Sequence[Program], bindings: Mapping[int, Binding]) -> Runnable:
        assert self._processors is not None
        return self.world.link(programs, bindings, self._processors)

    def _allocate(self, worker: int, size: int) -> Addressed:
        return Cell.of_size(size)

    def _init_arena(self, worker: int, init: Program) -> Addressed:
        """One of its own, whose pages are given back."""
        return Cell.of_size(init.arena)

    def _constant(self, worker: int, value: np.ndarray) -> Addressed:
        return Cell(value)

    def _shard_cell(self, worker: int, number: int) -> Addressed:
        return self._shards[number]

    def _set_shard(self, number: int, memory: np.ndarray) -> None:
        self._shards[number].point_at(memory)

    def _port_cell(self, worker: int, port: Port) -> Addressed:
        return port.cells[self.manifest.workers[worker].rank]

    def _is_cpu(self, worker: int) -> bool:
        return self.manifest.workers[worker].device == "cpu"

    def _assignments(self, entries: Sequence[Entry]) -> list[tuple[Program, int, int]]:
        """Each program with each of its workers that is here, and that worker's position in the class."""
        return [
            (program, worker, position)
            for entry in entries
            for program in entry.programs
            for position, worker in enumerate(program.workers)
            if worker in self._workers
        ]

    def _teams(self, threads: int, kernels: Sequence[CpuKernel]) -> list[range]:
        """The threads of each cpu worker that is here: an even share, at least one, and no more than it can use."""
        useful = dict.fromkeys(filter(self._is_cpu, self._workers), 1)
        for program, worker, _ in self._assignments(self.manifest.entries):
            for part in filter(None, (program, program.init) if worker in useful else ()):
                useful[worker] = max(useful[worker], useful_threads(part, kernels))
        sizes = [0] * len(self.manifest.workers)
        for position, (worker, most) in enumerate(useful.items()):
            sizes[worker] = max(1, min(most, len(share(threads, len(useful), position))))
        return [range(*span) for span in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

    def _require_memory(self) -> None:
        # Ranks in one process share the weights that they have in common.
        needed = sum(self.manifest.shards[number].stored_bytes for number in self.held_shards)
        used = footprints(self.manifest)
        cpus = [self.manifest.workers[number] for number in filter(self._is_cpu, self._workers)]
        needed += sum(used[worker].total - used[worker].weights for worker in cpus)
        if not self.world.has_peers:
            needed -= sum(used[worker].received for worker in cpus)
        there_is = memory_capacity()
        if needed > there_is.size:
            limit = f"{there_is.source} is {size_text(there_is.size)}"
            raise PlanError(f"the plan needs {size_text(needed)} of memory, and {limit}")
