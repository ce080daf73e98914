"""The programs of this process's cpu workers, as the tables that lib/Runtime/executor.c declares."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure
from typing import Protocol

from placedc.native import c_array, words
from placedc.plan.program import Check, Command, Run, places_of
from placedc.runtime.buffers import Binding, Buffer
from placedc.runtime.executor import Executor

RUN, WAIT, CHECK, START, COMPLETE = range(5)


class Operand(Structure):
    _fields_ = words("base", "offset")


class Step(Structure):
    _fields_ = (
        *words("action", "worker", "after", "kernel", "tasks", "threads"),
        ("operands", POINTER(Operand)),
        *words("count", "number", "times"),
    )


class Program(Structure):
    _fields_ = (("steps", POINTER(Step)), *words("step_count", "counted_steps", "first_thread", "thread_count"))


class Table(Structure):
    _fields_ = (
        ("programs", POINTER(Program)),
        *words("worker_count", "span", "transport", "messages"),
        *words("started", "oldest", "base", "failed_check", "flags"),  # the executor's own
    )


def operand(buffer: Buffer, offset: int) -> Operand:
    return Operand(ctypes.addressof(buffer.pointer), offset)


class Transport(Protocol):
    def steps(self, binding: Binding, command: Command) -> list[Step]:
        """What the executor does for the command. It is asked about each worker's commands in their order."""

    def mailbox(self) -> tuple[int, int]:
        """The addresses of MPI's functions and of the messages that the steps name, or zeros."""
        return 0, 0

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Has pieces follow the sizes of the next call."""
        return None


class Schedule:
    """`teams` has the threads of each worker."""

    def __init__(
        self, bindings: Sequence[Binding], transport: Transport, executor: Executor, teams: Mapping[int, range]
    ) -> None:
        self.bindings, self._transport, self._executor = bindings, transport, executor
        self._failures: list[str | None] = [None]  # by the number of a check
        programs = [Program()] * (max(teams, default=0) + 1)
        for binding in bindings:
            programs[binding.worker] = self._program(binding, teams[binding.worker])
        span = max(program.counted_steps for program in programs) + 1
        self.table = Table(c_array(Program, programs), len(programs), span, *transport.mailbox())
        self._address, self._run = ctypes.byref(self.table), executor.library.placed_run

    def run(self, may_cancel: bool) -> str | None:
        """Gives the message of the check that failed, if one did. With `may_cancel`, Ctrl-C cuts the run short."""
        executor = self._executor
        if executor.series:
            executor.settle()
        try:
            return self.finish() if self._run(executor.pool, self._address) else None
        except BaseException:
            executor.library.placed_wind_up(executor.pool, may_cancel)  # it uses memory that may be about to go
            raise

    def resize(self, sizes: Mapping[str, int]) -> None:
        """For the runs from now on."""
        for binding in self.bindings:
            for table in binding.buffers.get("size", ()):
                table.array.view("i8")[:] = [sizes[name] for name in binding.program.sizes]
        self._transport.resize(sizes)

    def start(self, series: object) -> None:
        """The first half of a run. The runs of one series, which must have the same programs, overlap."""
        if series is not self._executor.series:
            self._executor.settle()
        self._executor.series = series
        self._executor.library.placed_start(self._executor.pool, self._address)

    def finish(self) -> str | None:
        return self._failures[self._executor.finish(self._address)]

    def _program(self, binding: Binding, team: range) -> Program:
        steps: list[Step] = []
        counted = 0
        for step in binding.program.steps:
            new = [self._work(binding, step)] if isinstance(step, Run | Check) else self._transport.steps(binding, step)
            for linked in new:
                if linked.action != WAIT:  # it follows its own team's step before it
                    linked.worker, linked.after = binding.worker, counted
                    counted += 1
                steps.append(linked)
        while steps and steps[-1].action == WAIT:  # they protect nothing, and would hold up a stream's next call
            steps.pop()
        threads = min(len(team), max([1, *(step.threads for step in steps)]))
        return Program(c_array(Step, steps), len(steps), counted, team.start, threads)

    def _work(self, binding: Binding, step: Run | Check) -> Step:
        operands = c_array(Operand, [operand(*binding.locate(place)) for place in places_of(step)])
        if isinstance(step, Check):
            self._failures.append(step.message)
            return Step(CHECK, operands=operands, number=len(self._failures) - 1)
        kernel, address = self._executor.needs.kernels[step.kernel], self._executor.kernels[step.kernel]
        return Step(RUN, 0, 0, address, kernel.tasks, kernel.threads, operands, len(operands))
