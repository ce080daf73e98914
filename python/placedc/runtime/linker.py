"""Turns the programs of all workers into the executor's tables, for ranks that are threads of one process.

No piece is copied. A received piece resolves to its address in the sender's memory, and an exchange to waits: for the
senders to have made the pieces, and for earlier receivers to be done with memory that is about to be used again.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from placedc.errors import PlacedError
from placedc.plan.program import Check, CpuKernel, Exchange, Place, Program, Run, Space
from placedc.runtime import native
from placedc.runtime.memory import Cell


@dataclass
class Binding:
    """One worker's program, and the memory that its places stand for."""

    program: Program
    position: int  # of the worker in the program's class
    cells: Mapping[Space, Sequence[Cell]]
    # For each received piece: where it lies, its exchange's id, and who sent it.
    received: list[tuple[native.Operand, int, int]] = field(default_factory=list)

    def operand(self, place: Place) -> native.Operand:
        if place.space == "received":
            piece = self.received[place.number][0]
            return native.Operand(piece.base, piece.offset + place.offset)
        return native.Operand(self.cells[place.space][place.number].address, place.offset)


def useful_threads(program: Program, kernels: Sequence[CpuKernel]) -> int:
    return max((kernels[step.kernel].threads for step in program.steps if isinstance(step, Run)), default=1)


class Schedule:
    """`teams` has each worker's threads."""

    def __init__(
        self,
        bindings: Mapping[int, Binding],
        teams: Sequence[range],
        kernels: Sequence[CpuKernel],
        executor: native.Executor,
    ) -> None:
        self._bindings, self._kernels, self._executor = bindings, kernels, executor
        self._messages: list[str] = []
        # By exchange and worker: its kernels before the exchange; and by exchange and sender: what each receiver needs.
        self._ready: dict[tuple[int, int], int] = {}
        self._done: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        self._match_pieces()
        programs = [self._program(worker, team) for worker, team in enumerate(teams)]
        span = max((program.kernel_count for program in programs), default=0) + 1
        self._table = native.Schedule(_array(native.Program, programs), len(programs), span)
        self._address = ctypes.addressof(self._table)

    def run(self, error: type[PlacedError], may_cancel: bool = False) -> None:
        """Raises `error` if one of the program's checks fails."""
        status = self._executor.run(self._address, may_cancel)
        if status != native.DONE:
            raise error(self._messages[status])

    def _match_pieces(self) -> None:
        queues: dict[tuple[int, int, int], deque[native.Operand]] = defaultdict(deque)
        for worker, binding in self._bindings.items():
            for count, step in _counted(binding.program):
                if isinstance(step, Exchange):
                    self._ready[step.id, worker] = count
                    for piece in step.sent:
                        queues[step.id, worker, piece.targets[binding.position]].append(binding.operand(piece.place))
        for worker, binding in self._bindings.items():
            for count, step in _counted(binding.program):
                if isinstance(step, Exchange):
                    sources = (piece.sources[binding.position] for piece in step.received)
                    binding.received += [
                        (queues[step.id, source, worker].popleft(), step.id, source) for source in sources
                    ]
                    continue
                for place in _places(step):
                    if place.space == "received":
                        _, exchange, source = binding.received[place.number]
                        self._done[exchange, source][worker] = count + 1

    def _program(self, worker: int, team: range) -> native.Program:
        if worker not in self._bindings:
            return native.Program()
        binding, steps, finished = self._bindings[worker], [], 0
        for count, step in _counted(binding.program):
            if isinstance(step, Exchange):
                steps += [native.Step(native.WAIT, *wait) for wait in self._waits(worker, binding, step).items()]
                continue
            operands = [binding.operand(place) for place in _places(step)]
            linked = native.Step(worker=worker, after=count, operands=_array(native.Operand, operands))
            linked.operand_count, finished = len(operands), count + 1
            if isinstance(step, Run):
                kernel = self._kernels[step.kernel]
                linked.action, linked.kernel = native.RUN, self._executor.kernels[step.kernel]
                linked.tasks, linked.threads = kernel.tasks, kernel.threads
            else:
                linked.action, linked.check = native.CHECK, len(self._messages)
                self._messages.append(step.message)
            steps.append(linked)
        threads = min(len(team), useful_threads(binding.program, self._kernels))
        return native.Program(_array(native.Step, steps), len(steps), finished, team.start, threads)

    def _waits(self, worker: int, binding: Binding, exchange: Exchange) -> dict[int, int]:
        """How many kernels each peer must have finished."""
        sources = {piece.sources[binding.position] for piece in exchange.received}
        waits = {source: self._ready[exchange.id, source] for source in sources}
        for earlier in exchange.reclaims:
            for receiver, count in self._done[earlier, worker].items():
                waits[receiver] = max(waits.get(receiver, 0), count)
        return {peer: count for peer, count in waits.items() if peer != worker}


def _counted(program: Program) -> Iterable[tuple[int, Run | Exchange | Check]]:
    """Each step, with the number of kernels and checks before it."""
    count = 0
    for step in program.steps:
        yield count, step
        count += not isinstance(step, Exchange)


def _places(step: Run | Check) -> list[Place]:
    return step.operands if isinstance(step, Run) else [step.condition]


def _array(element: Any, items: Sequence[Any]) -> Any:
    """ctypes keeps alive whatever a structure that it has built points to."""
    return (element * len(items))(*items)
