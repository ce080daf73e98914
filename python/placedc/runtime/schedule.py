"""Turns the programs of this process's CPU workers into the executor's tables. A subclass links the exchanges."""

import ctypes
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from placedc.errors import InputError
from placedc.plan.program import Check, CpuKernel, Exchange, Place, Program, Run, Space, places_of
from placedc.runtime import native
from placedc.runtime.memory import Addressed
from placedc.runtime.timeline import Event


@dataclass
class Binding:
    """One worker's program, and the memory that its places stand for."""

    program: Program
    position: int  # of the worker in the program's class
    cells: Mapping[Space, Sequence[Addressed]]
    received: list[native.Operand] = field(default_factory=list)  # where each received piece lies

    def operand(self, place: Place) -> native.Operand:
        if place.space == "received":
            piece = self.received[place.number]
            return native.Operand(piece.base, piece.offset + place.offset)
        return native.Operand(self.cells[place.space][place.number].address, place.offset)


@dataclass(frozen=True)
class Processors:
    """What runs the programs."""

    teams: Sequence[range]  # each worker's threads; none if another process has the worker
    kernels: Sequence[CpuKernel]
    executor: native.Executor


def useful_threads(program: Program, kernels: Sequence[CpuKernel]) -> int:
    return max((kernels[step.kernel].threads for step in program.steps if isinstance(step, Run)), default=1)


def arrivals_of(program: Program) -> dict[int, list[Exchange]]:
    """By the number of a step, or of one past the last: the exchanges whose pieces must have arrived before it."""
    arrivals = defaultdict(list)
    for step in program.steps:
        if isinstance(step, Exchange) and step.received:
            arrivals[step.needed_at].append(step)
    return arrivals


class Schedule(ABC):
    def __init__(self, bindings: Mapping[int, Binding], processors: Processors) -> None:
        self._bindings, self._processors, self._executor = bindings, processors, processors.executor
        self._check_messages: list[str] = []
        programs = [self._program(worker, team) for worker, team in enumerate(processors.teams)]
        span = max((program.kernel_count for program in programs), default=0) + 1
        self._table = native.Schedule(native.array(native.Program, programs), len(programs), span, base=-span)
        self.address = ctypes.addressof(self._table)

    def run(self, may_cancel: bool = False) -> None:
        """Raises InputError if one of the program's checks fails."""
        status = self._executor.run(self, may_cancel)
        if status != native.DONE:
            self._report(status)

    def start(self, series: object) -> None:
        """A run in two halves, between which other schedules of the same programs can start."""
        self._executor.start(self, series)

    def finish(self) -> None:
        self._executor.settle(until=self)
        self._report(self._table.failed_check)

    def watch(self) -> None:  # noqa: B027
        """Threads cannot fail or go missing."""

    def _report(self, status: int) -> None:
        if status != native.DONE:
            raise InputError(self._check_messages[status])

    @contextmanager
    def recording(self) -> Iterator[list[Event]]:
        """The events get their times from a run that is made meanwhile."""
        events, steps = [], []
        for worker, binding in self._bindings.items():
            program = self._table.programs[worker]
            linked = (step for step in program.steps[: program.step_count] if step.action == native.RUN)
            for step, run in zip(linked, (x for x in binding.program.steps if isinstance(x, Run)), strict=True):
                if step.tasks:
                    events.append(Event(worker, run, np.zeros((min(step.threads, program.thread_count), 2), np.int64)))
                    step.times = events[-1].spans.ctypes.data
                    steps.append(step)
        try:
            yield events
        finally:
            for step in steps:
                step.times = None

    @abstractmethod
    def _steps(self, worker: int, binding: Binding) -> list[native.Step]: ...

    def _program(self, worker: int, team: range) -> native.Program:
        if worker not in self._bindings:
            return native.Program()
        binding = self._bindings[worker]
        steps = self._steps(worker, binding)
        counted = sum(step.action != native.WAIT for step in steps)
        threads = min(len(team), useful_threads(binding.program, self._processors.kernels))
        return native.Program(native.array(native.Step, steps), len(steps), counted, team.start, threads)

    def _computation(self, worker: int, binding: Binding, step: Run | Check, after: int) -> native.Step:
        operands = [binding.operand(place) for place in places_of(step)]
        linked = native.Step(worker=worker, after=after, operands=native.array(native.Operand, operands))
        linked.operand_count = len(operands)
        if isinstance(step, Run):
            kernel = self._processors.kernels[step.kernel]
            linked.action, linked.kernel = native.RUN, self._executor.kernels[step.kernel]
            linked.tasks, linked.threads = kernel.tasks, kernel.threads
        else:
            linked.action, linked.number = native.CHECK, len(self._check_messages)
            self._check_messages.append(step.message)
        return linked
