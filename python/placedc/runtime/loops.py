"""Runs an entry block by block. Each is a schedule of its own, which ends before the next one starts."""

from collections.abc import Mapping, Sequence

from placedc.plan.manifest import Control, Entry, Loop, ReadSize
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
        self._sizes: Mapping[str, int] = {}
        self._checked = {program.block for program in entry.programs if program.has_checks}

    def run(self, may_cancel: bool) -> None:
        """Raises InputError as soon as a block has failed a check, since a loop might otherwise never end."""
        self._run(self._control, may_cancel)

    def resize(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        for schedule in self.schedules.values():
            schedule.resize(sizes)

    def _run(self, steps: Sequence[Control], may_cancel: bool) -> None:
        for step in steps:
            if isinstance(step, Loop):
                while self._read(step.predicate):
                    self._run(step.body, may_cancel)
            elif isinstance(step, ReadSize):
                self.resize({**self._sizes, step.symbol: self._read(step.variable)})
            elif step in self.schedules:
                failure = self.schedules[step].run(may_cancel or step != 0)
                if step in self._checked:
                    self._world.share_failure(failure)

    def _read(self, name: str) -> int:
        scalar = self._variables[name]
        return int(scalar.read() if scalar.whole is None else scalar.whole)
