"""When each thread ran each kernel in one call, and how fast the machine could have been."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from placedc.errors import InputError, PlanError
from placedc.plan.program import Run
from placedc.report.roofline import Roofline, measure_roofline
from placedc.runtime.call import Call
from placedc.runtime.loops import Blocks
from placedc.runtime.machine import Machine
from placedc.runtime.schedule import RUN, Schedule


class Event(NamedTuple):
    worker: int
    step: Run
    spans: np.ndarray  # the start and the end on each thread that took part, in nanoseconds

    @property
    def duration(self) -> int:
        """That of the slowest thread."""
        return int(np.ptp(self.spans, axis=1).max(initial=0))


@contextmanager
def recording(calls: Mapping[str | None, list[Call]], entry: str) -> Iterator[list[Event]]:
    """The events get their times from a call of the entry that is made meanwhile; in a loop, from its last round."""
    if not isinstance(entry, str) or entry not in calls:
        raise InputError(f"the plan has no entry {entry!r}, only {', '.join(filter(None, calls))}")
    whole = calls[entry][0].schedule
    blocks = whole.schedules.values() if isinstance(whole, Blocks) else [whole]
    if not (schedules := [schedule for schedule in blocks if isinstance(schedule, Schedule)]):
        raise PlanError("only a plan whose workers are all cpus can be profiled: for GPUs, use Nsight Systems")
    events, timed = [], []
    try:
        for schedule, binding in ((each, binding) for each in schedules for binding in each.bindings):
            program = schedule.table.programs[binding.worker]
            linked = (step for step in program.steps[: program.step_count] if step.action == RUN)
            for step, run in zip(linked, (x for x in binding.program.steps if isinstance(x, Run)), strict=True):
                if step.tasks:
                    spans = np.zeros((min(step.threads, program.thread_count), 2), np.int64)
                    events.append(Event(binding.worker, run, spans))
                    timed.append(step)
                    step.times = spans.ctypes.data
        yield events
        events[:] = [event for event in events if event.spans.any()]  # a loop may not have run at all
    finally:
        for step in timed:
            step.times = 0


def roofline(machine: Machine, threads: int) -> Roofline:
    if machine.executor is None:
        raise PlanError("the plan has no cpu workers, so it cannot measure the cpu")
    if not isinstance(threads, numbers.Integral) or threads < 1:
        raise InputError(f"`threads` must be a whole number of 1 or more, not {threads!r}")
    weights = sum(shard.nbytes for shard in machine.shards.values())
    return measure_roofline(machine.executor.code, threads, weights)
