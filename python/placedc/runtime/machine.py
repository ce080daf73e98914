"""The memory and the threads of a loaded plan, bound to the programs of the workers that this process runs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from placedc.arrays import reserve
from placedc.compiled import Plan
from placedc.layout.layout import share
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.program import Program, Role, Run, Slot
from placedc.plan.signature import RANDOM_STATE
from placedc.plan.weights import Stored, restore_weight
from placedc.runtime.buffers import Binding, Buffer, Memory
from placedc.runtime.executor import Executor
from placedc.runtime.io_buffers import IoBuffers
from placedc.runtime.schedule import Schedule
from placedc.runtime.world import World

HOST = Memory()
Tensors = Mapping[tuple[Role, str], IoBuffers]


class Runnable(Protocol):
    def run(self, may_cancel: bool) -> str | None: ...


class Machine:
    """For cpu workers. `transports.cuda` adds GPUs."""

    def __init__(self, plan: Plan, stored: Stored, threads: int, world: World) -> None:
        self.manifest, self.stored, self.world = plan.manifest, stored, world
        self._programs_of: dict[int, list[Program]] = {}  # of each worker that is here
        for program, _, worker in self._held(self.manifest.programs):
            self._programs_of.setdefault(worker, []).append(program)
        self._teams, self.executor = self._share_out(threads), None
        if self.manifest.cpu:
            count = max([1, *(team.stop for team in self._teams.values())])
            self.executor = Executor(plan.code, self.manifest.cpu, count, world.watch)
            if world.job:
                world.job.adopt(self.executor, count)
        # Calls take turns, so all entries share a worker's arena.
        sizes = {worker: max(program.arena for program in own) for worker, own in self._programs_of.items()}
        self._arenas = {worker: self._memory(worker).allocate(size) for worker, size in sizes.items()}
        self._shards: dict[tuple[Memory, int], Buffer] = {}
        self._folded: dict[tuple[int, Slot], Buffer] = {}
        self.states = {
            key: self._io_buffers(x, is_written=True, may_borrow=False) for key, x in self.manifest.states.items()
        }
        self._inits = [self._link_init(entry) for entry in self.manifest.entries if any(x.init for x in entry.programs)]

    def start(self, seed: int | None) -> None:
        """The first thing that processes do together."""
        self.fold_constants()
        self.restore_states(self.states)
        if RANDOM_STATE in self.states:
            start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)
            self.states[RANDOM_STATE].write(np.array(self.world.first(start.item()), np.int64))

    def set_weights(self, stored: Stored) -> None:
        self.stored = stored
        for (_, number), buffer in self._shards.items():
            buffer.hold(self._stored_shard(number))
        self.fold_constants()

    def fold_constants(self) -> None:
        for init in self._inits:
            self.world.share_failure(init.run(may_cancel=True))
        for worker, arena in self._arenas.items() if self._inits else ():
            if self._memory(worker) is HOST:  # calls may need far fewer of its pages
                arena.hold(reserve(arena.array.size))

    def restore_states(self, keys: Iterable[str]) -> None:
        """Gives them the values that the weights have for them."""
        for key in keys:
            if (state := self.states[key]).of_rank and key in self.manifest.zeroed:
                state.write(np.broadcast_to(np.zeros((), state.dtype), state.shape))
            elif state.of_rank:
                state.write(restore_weight(key, self.manifest, self.stored))

    def io_buffers(self, role: Role, tensor: PlacedTensor, is_written: bool, overlaps: bool) -> IoBuffers:
        if role == "state":
            return self.states[tensor.name]
        return self._io_buffers(tensor, is_written, may_borrow=not overlaps and is_written == (role == "output"))

    def link(self, entry: Entry, arguments: Tensors, results: Tensors, own_arenas: bool) -> Runnable:
        bindings = list(itertools.starmap(self._bind, self._held(entry.programs)))
        for binding in bindings:
            program, rank = binding.program, self.manifest.workers[binding.worker].rank
            binding.buffers["argument"] = [arguments[x.role, x.name].of_rank[rank].buffer for x in program.arguments]
            binding.buffers["result"] = [results[x.role, x.name].of_rank[rank].buffer for x in program.results]
            binding.buffers["folded"] = self._folded_by(program.init, binding.worker) if program.init else []
            if own_arenas:
                binding.buffers["arena"] = [self._memory(binding.worker).allocate(program.arena)]
        return self._schedule(bindings, [buffers for (role, _), buffers in results.items() if role == "output"])

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        if self.executor:
            self.executor.close()
        self.executor, self.stored, self.states, self._inits = None, [], {}, []
        self._arenas, self._shards, self._folded = {}, {}, {}

    def _memory(self, worker: int) -> Memory:
        return HOST

    def _io_buffers(self, tensor: PlacedTensor, is_written: bool, may_borrow: bool) -> IoBuffers:
        return IoBuffers(tensor, is_written, may_borrow, self.world)

    def _schedule(self, bindings: Sequence[Binding], outputs: Sequence[IoBuffers]) -> Runnable:
        assert self.executor
        return Schedule(bindings, self.world.transport(bindings), self.executor, self._teams)

    def _link_init(self, entry: Entry) -> Runnable:
        bindings = list(itertools.starmap(self._bind, self._held(x.init for x in entry.programs if x.init)))
        for binding in bindings:
            binding.buffers["result"] = self._folded_by(binding.program, binding.worker)
        return self._schedule(bindings, [])

    def _bind(self, program: Program, position: int, worker: int) -> Binding:
        memory, numbers = self._memory(worker), [shards[position] for shards in program.parameters]
        for number in numbers:
            if (memory, number) not in self._shards:
                self._shards[memory, number] = memory.constant(self._stored_shard(number))
        weights = [self._shards[memory, number] for number in numbers]
        tables = [memory.constant(np.array(values[position], np.int64)) for values in program.tables]
        return Binding(
            worker, program, position, {"arena": [self._arenas[worker]], "parameter": weights, "table": tables}
        )

    def _stored_shard(self, number: int) -> np.ndarray:
        shard = self.stored[number]
        assert shard is not None
        return shard

    def _folded_by(self, init: Program, worker: int) -> list[Buffer]:
        """Entries share the constants that they have in common."""
        for slot in init.results:
            if (worker, slot) not in self._folded:
                self._folded[worker, slot] = self._memory(worker).allocate(slot.size)
        return [self._folded[worker, slot] for slot in init.results]

    def _held(self, programs: Iterable[Program]) -> Iterator[tuple[Program, int, int]]:
        """Each program with each of its workers that is here, after that worker's position in the class."""
        for program in programs:
            for position, worker in enumerate(program.workers):
                if self.world.holds(self.manifest.workers[worker].rank):
                    yield program, position, worker

    def _share_out(self, threads: int) -> dict[int, range]:
        """The threads of each cpu worker: an even share, at least one, and no more than its kernels can use."""
        teams, first, kernels = {}, 0, self.manifest.cpu.kernels if self.manifest.cpu else []
        cpus = sorted(worker for worker in self._programs_of if self._memory(worker) is HOST)
        for position, worker in enumerate(cpus):
            steps = (step for program in self._programs_of[worker] for step in program.steps)
            useful = max((kernels[step.kernel].threads for step in steps if isinstance(step, Run)), default=1)
            teams[worker] = range(first, first + max(1, min(useful, len(share(threads, len(cpus), position)))))
            first = teams[worker].stop
        return teams
