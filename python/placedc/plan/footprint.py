"""The memory that each worker of a plan needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from placedc.layout import Worker
from placedc.plan.manifest import Manifest
from placedc.plan.program import GEMM_WORKSPACE, Gemm, Program, Run, Slot
from placedc.plan.signature import RANDOM_STATE


@dataclass
class Footprint:
    weights: int = 0  # parameters and state
    folded: int = 0  # what is computed from them at load, and the padding of panels
    ports: int = 0  # inputs and outputs
    working: int = 0  # the arena, and one thread's scratch memory or cuBLASLt's
    received: int = 0  # where pieces arrive, if the ranks are processes; threads read them where they lie

    @property
    def total(self) -> int:
        return self.weights + self.folded + self.ports + self.working + self.received


def footprints(manifest: Manifest) -> dict[Worker, Footprint]:
    result = {worker: Footprint() for worker in manifest.workers}
    used: dict[Worker, set[int]] = {worker: set() for worker in manifest.workers}
    folded: dict[Worker, set[Slot]] = {worker: set() for worker in manifest.workers}  # entries share equal ones
    for program in (program for entry in manifest.entries for program in entry.programs):
        parts = program.parts
        working = max(part.arena for part in parts) + max(_scratch(manifest, part) for part in parts)
        received = sum(part.inbox for part in parts)
        for position, number in enumerate(program.workers):
            worker = manifest.workers[number]
            footprint = result[worker]
            footprint.working = max(footprint.working, working)
            footprint.received += received
            footprint.ports += sum(slot.size for slot in program.arguments + program.results if slot.role != "state")
            if init := program.init:
                folded[worker].update(slot for number, slot in enumerate(init.results) if number not in init.stacks)
            used[worker].update(shards[position] for part in parts for shards in part.parameters)
    for worker, numbers in used.items():
        result[worker].folded = sum(slot.size for slot in folded[worker])
        for shard in (manifest.shards[number] for number in numbers):
            size = shard.tensor.local_bytes(shard.rank)
            result[worker].weights += size
            result[worker].folded += shard.stored_bytes - size
    for key, state in manifest.states.items():
        for worker in state.layout.placement.workers if key != RANDOM_STATE else ():
            result[worker].weights += state.local_bytes(worker.rank)
    return result


def host_bytes(manifest: Manifest, shards: Iterable[int], rank: int | None) -> int:
    """What a process needs that holds these shards and runs one rank, or else all ranks as threads."""
    needed = sum(manifest.shards[number].stored_bytes for number in shards)  # its ranks share what they have in common
    varies = any(entry.symbols for entry in manifest.entries)  # then a call touches only as much as its sizes need
    for worker, used in footprints(manifest).items():
        if worker.device == "cpu" and rank in (None, worker.rank):
            needed += used.folded if varies else used.total - used.weights - (used.received if rank is None else 0)
    return needed


def _scratch(manifest: Manifest, program: Program) -> int:
    numbers = {step.kernel for step in program.steps if isinstance(step, Run)}
    if manifest.cuda and manifest.device_of(program) == "cuda":
        return GEMM_WORKSPACE * any(isinstance(manifest.cuda.kernels[number], Gemm) for number in numbers)
    return max((manifest.cpu.kernels[number].scratch for number in numbers), default=0) if manifest.cpu else 0
