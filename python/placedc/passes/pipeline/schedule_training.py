"""Order a training step's microbatches by its schedule.

Before:  forward 0, forward 1, backward 0, backward 1, update                (op by op, on one stage)
After:   forward 0;  backward 0;  forward 1;  backward 1;  update           (under 1f1b)

Ops take the start time of their task, and a move between placements the time at which its operand's task ends. Sums
over microbatches follow their terms at once. What depends on no task is computed when it is first needed, and whatever
an op needs is brought forward to it, so the order is right even where the loss couples the microbatches.
"""

import math
import statistics
from collections import defaultdict

from mlir import ir
from mlir.dialects import func

from placedc.ir.build import anchor_of, changes_placement
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, terminator
from placedc.ir.stages import take_microbatch
from placedc.ir.symbols import prerequisites
from placedc.ir.training import settings_of, take_task_mark
from placedc.ir.types import where_of
from placedc.passes.options import Options
from placedc.passes.pipeline.microbatch_order import Kind, Span, Task, task_times


def schedule_training(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        if settings := settings_of(function):
            _Scheduler(function).run(settings.schedule)


class _Scheduler:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.ops = function, body_ops(function)
        self.marks = [take_task_mark(op) for op in self.ops]
        self.microbatches = [take_microbatch(op) for op in self.ops]
        self.sources = prerequisites(self.ops)

    def run(self, schedule: str) -> None:
        tasks, homes = self._tasks(schedule)
        if tasks:
            spans = task_times(schedule, homes, 1 + max(task.microbatch for task in tasks.values()))
            keys = self._keys({op: spans[task] for op, task in tasks.items()})
            self._emit([*sorted(keys, key=lambda op: (keys[op], op)), *range(len(self.ops))])

    def _tasks(self, schedule: str) -> tuple[dict[int, Task], list[object]]:
        """The task of each op that has one, and each stage's placement."""
        found = {
            op: (mark, microbatch)
            for op, (mark, microbatch) in enumerate(zip(self.marks, self.microbatches, strict=True))
            if mark and microbatch is not None and mark.kind != "update"
        }
        homes: dict[int, list[object]] = defaultdict(list)
        for op, (mark, _) in found.items():
            homes[mark.stage].append(where_of(anchor_of(self.ops[op])))
        stages = sorted(homes)
        # What an earlier stage's backward pass waits for.
        urgent: set[int] = set()
        earliest = [math.inf] * len(self.ops)
        for op in reversed(range(len(self.ops))):
            if op in found and found[op][0].kind == "backward":
                urgent.update([op] if earliest[op] < found[op][0].stage else [])
                earliest[op] = min(earliest[op], found[op][0].stage)
            for source in self.sources[op]:
                earliest[source] = min(earliest[source], earliest[op])
        tasks = {}
        for op, (mark, microbatch) in found.items():
            kind: Kind = "forward" if mark.kind == "forward" else "backward"
            can_wait = schedule == "zero_bubble" and kind == "backward" and op not in urgent and mark.stage > stages[0]
            tasks[op] = Task("weights" if can_wait else kind, stages.index(mark.stage), microbatch)
        return tasks, [statistics.mode(homes[stage]) for stage in stages]

    def _keys(self, spans: dict[int, Span]) -> dict[int, tuple[float, int]]:
        """A time, then a position within it. Moves come first. An op that has no key waits until it is needed."""
        keys: dict[int, tuple[float, int]] = {}
        ends: dict[int, float] = {}
        for number, (op, mark) in enumerate(zip(self.ops, self.marks, strict=True)):
            timed = [source for source in self.sources[number] if source in keys]
            is_move = changes_placement(op)
            if mark and mark.kind == "update":
                keys[number], ends[number] = (math.inf, number), math.inf
            elif number in spans and not (is_move and timed):
                keys[number], ends[number] = (spans[number].start, number), spans[number].end
            elif timed:
                ends[number] = max(ends[source] for source in timed)
                keys[number] = (ends[number], -1) if is_move else max(keys[source] for source in timed)
            elif isinstance(op, placed.CheckOp):  # the update waits for its verdict
                keys[number] = (math.inf, -1)
            elif is_move and self.microbatches[number] is None:  # a weight that two stages use
                keys[number], ends[number] = (0, -1), 0
        return keys

    def _emit(self, order: list[int]) -> None:
        end, done = terminator(self.function).operation, set[int]()
        for wanted in order:
            pending = [wanted]
            while pending:
                if missing := [source for source in self.sources[pending[-1]] if source not in done]:
                    pending += reversed(missing)
                elif (op := pending.pop()) not in done:
                    done.add(op)
                    self.ops[op].operation.move_before(end)
