"""`run.stream`: several calls at once, so that each stage of a pipeline can be on a batch of its own."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from placedc.errors import InputError
from placedc.plan.manifest import Entry, Manifest
from placedc.plan.signature import RANDOM_STATE
from placedc.runtime.entry import LoadedEntry, Value
from placedc.runtime.machine import Machine
from placedc.runtime.native import QUEUE
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Schedule

Admit = Callable[[Sequence[Any]], tuple[LoadedEntry, list[Any], list[Value]]]


def calls_in_flight(manifest: Manifest) -> int:
    """One for each stage, and one that is ready for the first.

    A stream reads ahead, so calls that change a state or an input go one at a time: whoever stops early, or meets a bad
    batch, would find the changes of batches whose results they never saw.
    """
    changed = (x for entry in manifest.entries for role, x in entry.results if role != "output")
    stages = max(len(entry.stages) for entry in manifest.entries)
    if stages < 2 or manifest.cuda or any(tensor.name != RANDOM_STATE for tensor in changed):
        return 1
    return min(stages + 1, QUEUE)


def as_arguments(batch: object) -> Sequence[Any]:
    return batch if isinstance(batch, tuple | list) else (batch,)


class Lane(LoadedEntry):
    """The memory of one call in flight. Weights, state and threads are the runner's."""

    _schedule: Schedule

    def __init__(self, entry: Entry, machine: Machine, states: Mapping[str, Port]) -> None:
        super().__init__(entry, machine, states, own_arenas=True)
        self._leaves: list[Any] = []

    def start(self, leaves: list[Any], values: list[Value], series: object) -> None:
        """Inputs are copied, however large, because the caller may fill the same arrays with the next batch."""
        for port, value in zip(self.inputs, values, strict=True):
            port.write(value)
        self._leaves = leaves
        self._schedule.start(series)

    def finish(self) -> Any:
        self._schedule.finish()
        return self._returned(self._leaves, [port.read() for port in self._outputs], sharded=False)


class Stream:
    """`turn` locks the runner, which is free while the caller's code runs. `admit` checks a batch, in all processes."""

    def __init__(
        self,
        machine: Machine,
        states: Mapping[str, Port],
        turn: Callable[[], AbstractContextManager[None]],
        admit: Admit,
    ) -> None:
        self._machine, self._states, self._turn, self._admit = machine, states, turn, admit
        self._entries = {entry.name: entry for entry in machine.manifest.entries}
        self._depth = calls_in_flight(machine.manifest)
        self._idle: dict[str, list[Lane]] = defaultdict(list)  # by entry
        self._in_flight: deque[Lane] = deque()
        self.series = object()  # of the latest calls, which are all of one entry

    def results(self, batches: Iterable[object]) -> Iterator[Any]:
        """As from a loop of calls, a batch that cannot be made or taken raises after the results before it."""
        source, failure = iter(batches), None
        try:
            while True:
                if len(self._in_flight) == self._depth:
                    yield self._finish_oldest()
                if failure := self._start_next(source):
                    break
            while self._in_flight:
                self._agree("takes the last results of a stream")
                yield self._finish_oldest()
            if not isinstance(failure, StopIteration):
                raise failure
        finally:
            failure = None  # its traceback refers to this frame, and with it to the lanes

    def _start_next(self, source: Iterator[object]) -> Exception | None:
        """Gives what ended the stream, if anything did."""
        try:
            batch = next(source)
        except Exception as failure:
            try:
                self._agree("ends a stream")
            except InputError as disagreement:
                if isinstance(failure, StopIteration):
                    return disagreement
            return failure
        with self._turn():
            try:
                entry, leaves, values = self._admit(as_arguments(batch))
            except InputError as refusal:
                return refusal
            if self._in_flight and self._in_flight[-1].name != entry.name:
                self.series = object()
            idle = self._idle[entry.name]
            self._in_flight.append(idle.pop() if idle else Lane(self._entries[entry.name], self._machine, self._states))
            self._in_flight[-1].start(leaves, values, self.series)
        return None

    def _finish_oldest(self) -> Any:
        with self._turn():
            lane = self._in_flight.popleft()
            self._idle[lane.name].append(lane)
            return lane.finish()

    def _agree(self, purpose: str) -> None:
        with self._turn():
            self._machine.world.together(purpose, lambda: None)
