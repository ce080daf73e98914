"""Runs the blocks of an entry that has loops. Each is a schedule of its own, which ends before the next one starts."""

from collections.abc import Mapping, Sequence

from placedc.plan.manifest import Entry, Loop
from placedc.runtime.io_buffers import IoBuffers
from placedc.runtime.machine import Machine, Runnable, Tensors


class Blocks:
    def __init__(self, entry: Entry, machine: Machine, arguments: Tensors, results: Tensors) -> None:
        self._control, self._world = entry.control, machine.world
        self._variables = {x.name: machine.io_buffers(x, is_written=True) for x in entry.variables}
        variables: Tensors = {("state", name): buffers for name, buffers in self._variables.items()}
        self.schedules: dict[int, Runnable] = {}
        for block, programs in entry.blocks.items():
            written = variables if block else {**results, **variables}
            self.schedules[block] = machine.link(programs, {**arguments, **variables}, written, False)
        self._checked = {program.block for program in entry.programs if program.has_checks}

    def run(self, may_cancel: bool) -> None:
        """Raises InputError as soon as a block has failed a check, since a loop might otherwise never end."""
        self._run(self._control, may_cancel)

    def resize(self, sizes: Mapping[str, int]) -> None:
        for schedule in self.schedules.values():
            schedule.resize(sizes)

    def _run(self, steps: Sequence[int | Loop], may_cancel: bool) -> None:
        for step in steps:
            if isinstance(step, Loop):
                while self._is_true(self._variables[step.predicate]):
                    self._run(step.body, may_cancel)
            elif step in self.schedules:
                failure = self.schedules[step].run(may_cancel or step != 0)
                if step in self._checked:
                    self._world.share_failure(failure)

    def _is_true(self, predicate: IoBuffers) -> bool:
        return bool(predicate.read() if predicate.whole is None else predicate.whole)
