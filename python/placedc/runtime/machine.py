"""The memory and the threads of a loaded plan, bound to the programs of the workers that this process runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from placedc.arrays import reserve
from placedc.compiled import Plan
from placedc.plan.footprint import host_bytes
from placedc.plan.lazy_array import LazyArray
from placedc.plan.manifest import PlacedTensor
from placedc.plan.program import Program, Role, Run, Slot
from placedc.runtime.affinity import Threads
from placedc.runtime.buffers import HOST, Binding, Buffer, Memory
from placedc.runtime.executor import Executor
from placedc.runtime.io_buffers import IoBuffers
from placedc.runtime.node_memory import node_memories, place_weights
from placedc.runtime.schedule import Schedule
from placedc.runtime.world import World

Tensors = Mapping[tuple[Role, str], IoBuffers]


class Runnable(Protocol):
    def run(self, may_cancel: bool) -> str | None: ...

    def resize(self, sizes: Mapping[str, int]) -> None: ...


class Machine:
    """For cpu workers; `transports.cuda` adds GPUs. `shards` has the bytes of those that this process holds."""

    def __init__(self, plan: Plan, shards: dict[int, np.ndarray], threads: Threads, world: World) -> None:
        self.manifest, self.shards, self.world = plan.manifest, shards, world
        self.initial: Mapping[str, LazyArray] = {}  # by key, the first values of states that are not in `shards`
        self._programs: dict[int, list[Program]] = {}  # of each worker that is here
        for program in self.manifest.programs:
            for worker in (x for x in program.workers if world.holds(self.manifest.workers[x].rank)):
                self._programs.setdefault(worker, []).append(program)
        self._nodes = node_memories(threads.affinities)  # by rank
        self._teams, self.executor = self._share_out(threads), None
        if self.manifest.cpu:
            count = max([1, *(team.stop for team in self._teams.values())])
            self.executor = Executor(plan.code, self.manifest.cpu, count)
            for worker, team in self._teams.items() if threads.affinities else ():
                self.executor.bind(team, threads.affinities[self.manifest.workers[worker].rank].cores)
            if world.job:
                world.job.adopt(self.executor, count)
        # Calls take turns, so all entries share a worker's arena.
        sizes = {worker: max(program.arena for program in own) for worker, own in self._programs.items()}
        self._arenas = {worker: self._memory(worker).allocate(size) for worker, size in sizes.items()}
        # Each shard or stack of shards, in each memory whose workers read it.
        self._weights: dict[tuple[Memory, tuple[int, ...]], Buffer] = {}
        self._folded: dict[tuple[int, Slot], Buffer] = {}  # by worker: entries share the equal ones
        self.states = {key: self.io_buffers(state, is_written=True) for key, state in self.manifest.states.items()}
        for state in (x for x in self.states.values() if x.layout.placement.device == "cpu"):
            for rank in self._nodes.keys() & state.of_rank.keys():
                self._nodes[rank].claim(state.of_rank[rank].memory)
        blocks = (programs for entry in self.manifest.entries for programs in entry.blocks.values())
        inits = ([program.init for program in programs if program.init] for programs in blocks)
        self._inits = [self._link_init(programs) for programs in inits if programs]

    def place_weights(self) -> None:
        """On the NUMA nodes of the ranks that read them, once all entries are linked."""
        if self._nodes:
            needed = host_bytes(self.manifest, self.shards, self.world.job.rank if self.world.job else None)
            place_weights(self._weights, self.shards, needed)

    def fold_constants(self) -> None:
        """Computes what depends on the weights alone. Processes do this together."""
        for init in self._inits:
            self.world.share_failure(init.run(may_cancel=True))
        for worker in self._teams if self._inits else ():  # calls may need far fewer of an arena's pages
            self._arenas[worker].hold(reserve(self._arenas[worker].array.size))

    def use_shards(self, shards: dict[int, np.ndarray]) -> None:
        self.shards = shards
        for (_, numbers), buffer in self._weights.items():
            buffer.hold(self._stacked(numbers))
        self.place_weights()
        self.fold_constants()

    def io_buffers(self, tensor: PlacedTensor, is_written: bool, may_borrow: bool = False) -> IoBuffers:
        return IoBuffers(tensor, is_written, may_borrow, self.world)

    def link(self, programs: Sequence[Program], arguments: Tensors, results: Tensors, own_arenas: bool) -> Runnable:
        for binding in (bindings := self._bind(programs)):
            program, rank = binding.program, self.manifest.workers[binding.worker].rank
            binding.buffers["argument"] = [arguments[x.role, x.name].of_rank[rank].buffer for x in program.arguments]
            binding.buffers["result"] = [results[x.role, x.name].of_rank[rank].buffer for x in program.results]
            binding.buffers["folded"] = self._folded_by(program.init, binding.worker) if program.init else []
            if program.sizes:
                binding.buffers["size"] = [self._memory(binding.worker).allocate(8 * len(program.sizes))]
            if own_arenas:
                binding.buffers["arena"] = [self._memory(binding.worker).allocate(program.arena)]
        return self._schedule(programs, bindings, arguments, results)

    def close(self) -> None:
        if self.executor:
            self.executor.close()
        self.executor, self._inits = None, []
        self.shards, self._weights, self.states, self._arenas, self._folded = {}, {}, {}, {}, {}

    def _memory(self, worker: int) -> Memory:
        return self._nodes.get(self.manifest.workers[worker].rank, HOST)

    def _schedule(
        self, programs: Sequence[Program], bindings: Sequence[Binding], arguments: Tensors, results: Tensors
    ) -> Runnable:
        """`programs` are those of all workers, and `bindings` of those that are here."""
        assert self.executor
        return Schedule(bindings, self.world.transport(bindings), self.executor, self._teams)

    def _link_init(self, programs: Sequence[Program]) -> Runnable:
        for binding in (bindings := self._bind(programs)):
            binding.buffers["result"] = self._folded_by(binding.program, binding.worker)
        return self._schedule(programs, bindings, {}, {})

    def _bind(self, programs: Iterable[Program]) -> list[Binding]:
        """For each of their workers that is here, with the memory that no call brings."""
        everyone = (Binding(worker, x, position) for x in programs for position, worker in enumerate(x.workers))
        for binding in (bindings := [binding for binding in everyone if binding.worker in self._programs]):
            memory, program, position = self._memory(binding.worker), binding.program, binding.position
            binding.buffers["arena"] = [self._arenas[binding.worker]]
            own = [shards[position] for shards in program.parameters]
            stacks = {slot: tuple(own[number] for number in numbers) for slot, numbers in program.stacks.items()}
            for slot, stack in stacks.items():
                self._folded[binding.worker, program.results[slot]] = self._weight(memory, stack)
            homes = {number: stacks[slot] for slot, numbers in program.stacks.items() for number in numbers}
            binding.buffers["parameter"] = [self._weight(memory, homes.get(n, (x,))) for n, x in enumerate(own)]
            binding.buffers["table"] = [memory.constant(np.array(x[position], np.int64)) for x in program.tables]
        return bindings

    def _weight(self, memory: Memory, numbers: tuple[int, ...]) -> Buffer:
        if (memory, numbers) not in self._weights:
            self._weights[memory, numbers] = memory.constant(self._stacked(numbers))
        return self._weights[memory, numbers]

    def _stacked(self, numbers: tuple[int, ...]) -> np.ndarray:
        return np.concatenate([self.shards[x] for x in numbers]) if len(numbers) > 1 else self.shards[numbers[0]]

    def _folded_by(self, init: Program, worker: int) -> list[Buffer]:
        for slot in init.results:
            if (worker, slot) not in self._folded:
                self._folded[worker, slot] = self._memory(worker).allocate(slot.size)
        return [self._folded[worker, slot] for slot in init.results]

    def _share_out(self, threads: Threads) -> dict[int, range]:
        """The threads of each cpu worker: its share, at least one, and no more than its kernels can use."""
        teams, first, kernels = {}, 0, self.manifest.cpu.kernels if self.manifest.cpu else []
        workers = self.manifest.workers
        cpus = sorted(worker for worker in self._programs if workers[worker].device == "cpu")
        for worker, share in zip(cpus, threads.by_rank([workers[worker].rank for worker in cpus]), strict=True):
            steps = (step for program in self._programs[worker] for step in program.steps)
            useful = max((kernels[step.kernel].threads for step in steps if isinstance(step, Run)), default=1)
            teams[worker] = range(first, first + max(1, min(useful, share)))
            first = teams[worker].stop
        return teams
