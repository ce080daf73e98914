"""The part of `schedule-training` that says when each stage runs each microbatch's forward and backward pass."""

import heapq
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
Kind = Literal["forward", "backward", "weights"]


class Task(NamedTuple):
    """Under zero_bubble, `backward` gives only the gradient that earlier stages wait for, and `weights` the rest."""

    kind: Kind
    stage: int
    microbatch: int


class Span(NamedTuple):
    start: int
    end: int


def task_times(schedule: str, homes: Sequence[Hashable], microbatches: int) -> dict[Task, Span]:
    """`homes` has each stage's placement. One that is idle starts the most urgent of the tasks that it may start."""
    simulation = _Simulation(schedule, homes, microbatches)
    free_at, times = dict.fromkeys(homes, 0), [0]
    while times:
        now = heapq.heappop(times)
        for home, free in free_at.items():
            if free <= now and (task := simulation.most_urgent(home, now)):
                free_at[home] = simulation.start(task, now)
                heapq.heappush(times, free_at[home])
    return simulation.spans


class _Simulation:
    def __init__(self, schedule: str, homes: Sequence[Hashable], microbatches: int) -> None:
        self.schedule, self.homes, self.microbatches = schedule, homes, microbatches
        self.stages, self.group = len(homes), len(set(homes))
        # A backward pass has two matmuls for each of the forward pass's.
        self.durations: dict[Kind, int] = (
            {"forward": 1, "backward": 1, "weights": 1} if schedule == "zero_bubble" else {"forward": 1, "backward": 2}
        )
        self.started = {(kind, stage): 0 for kind in self.durations for stage in range(self.stages)}
        self.spans: dict[Task, Span] = {}

    def most_urgent(self, home: Hashable, now: int) -> Task | None:
        tasks = (Task(kind, stage, count) for (kind, stage), count in self.started.items() if self.homes[stage] == home)
        return min((task for task in tasks if self._may_start(task, now)), key=self._urgency, default=None)

    def start(self, task: Task, now: int) -> int:
        self.started[task.kind, task.stage] += 1
        self.spans[task] = Span(now, now + self.durations[task.kind])
        return self.spans[task].end

    def _may_start(self, task: Task, now: int) -> bool:
        kind, stage, microbatch = task
        if kind == "forward":
            needed = task._replace(stage=stage - 1) if stage else None
        elif kind == "weights":
            needed = task._replace(kind="backward")
        elif stage + 1 < self.stages:
            needed = task._replace(stage=stage + 1)
        else:
            needed = Task("forward", stage, self.microbatches - 1 if self.schedule == "gpipe" else microbatch)
        is_ready = needed is None or (needed in self.spans and self.spans[needed].end <= now)
        return microbatch < self.microbatches and is_ready and (kind != "forward" or self._has_room(stage, microbatch))

    def _has_room(self, stage: int, microbatch: int) -> bool:
        """Bounds the microbatches whose activations a stage holds."""
        if self.schedule == "gpipe":
            return True
        if self.schedule == "zero_bubble" and microbatch - self.started["weights", stage] >= self.stages:
            return False
        # An interleaved stage takes a whole group of microbatches before its placement turns to the next stage.
        room = self.stages - stage + (self.group - 1 if self.schedule == "interleaved" else 0)
        return microbatch - self.started["backward", stage] < room

    def _urgency(self, task: Task) -> tuple[int, ...]:
        kind, stage, microbatch = task
        if self.schedule == "interleaved":
            return kind != "forward", microbatch // self.group, stage if kind == "forward" else -stage
        return ("backward", "forward", "weights").index(kind), microbatch
